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

{{/* Takes (list $ labels...), where later labels win. Never for a selector, which cannot change. */}}
{{- define "plimsoll.labels" -}}
{{- $root := first . -}}
{{- $labels := include "plimsoll.pods" $root | fromYaml -}}
{{- range prepend (rest .) $root.Values.commonLabels -}}
{{- range $name, $value := . }}{{ $_ := set $labels $name $value }}{{ end -}}
{{- end -}}
{{ toYaml $labels }}
{{- end }}

{{/* Takes (list $), or (list $ labels) for an object with labels of its own. */}}
{{- define "plimsoll.metadata" -}}
{{- $root := first . -}}
name: {{ include "plimsoll.name" $root | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- include "plimsoll.objectLabels" . | nindent 2 }}
{{- end }}

{{/* Pods lack these two, so that a new chart alone does not replace them. */}}
{{- define "plimsoll.objectLabels" -}}
{{- $root := first . -}}
{{- $release := dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{ merge (include "plimsoll.labels" . | fromYaml) $release | toYaml }}
{{- end }}

{{/* The release's series, as its ServiceMonitor labels them. */}}
{{- define "plimsoll.series" -}}
namespace="{{ .Release.Namespace }}", job="{{ include "plimsoll.name" . }}"
{{- end }}
