{{/* At most 40 characters, which leaves room for the suffixes of a group's pods and revisions. */}}
{{- define "plimsoll.name" -}}
{{- $name := .Release.Name -}}
{{- if not (contains "plimsoll" $name) }}{{ $name = printf "%s-plimsoll" $name }}{{ end -}}
{{- if .Values.fullnameOverride -}}
{{ .Values.fullnameOverride }}
{{- else if regexMatch "^[a-z][-a-z0-9]{0,39}$" $name -}}
{{ $name }}
{{- else -}}
plimsoll-{{ .Release.Name | replace "." "-" | trunc 24 }}-{{ sha256sum .Release.Name | trunc 6 }}
{{- end -}}
{{- end }}

{{/* A LeaderWorkerSet creates a headless Service with its own name, which must differ from ours. */}}
{{- define "plimsoll.groupName" -}}
{{ include "plimsoll.name" . }}-group
{{- end }}

{{/* Every pod of the release. */}}
{{- define "plimsoll.pods" -}}
app.kubernetes.io/name: plimsoll
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The pods that take requests: all but a group's workers. */}}
{{- define "plimsoll.servers" -}}
{{ include "plimsoll.pods" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "plimsoll.labels" -}}
{{ include "plimsoll.pods" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* It ends with the labels, so that more can follow. */}}
{{- define "plimsoll.metadata" -}}
name: {{ include "plimsoll.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "plimsoll.labels" . | nindent 2 }}
{{- end }}

{{/* The release's series, as its ServiceMonitor labels them. */}}
{{- define "plimsoll.series" -}}
namespace="{{ .Release.Namespace }}", job="{{ include "plimsoll.name" . }}"
{{- end }}
