{{- if .Values.alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "plimsoll.metadata" . | nindent 2 }}
    {{- with .Values.alerts.labels }}{{ toYaml . | nindent 4 }}{{ end }}
{{- /* Narrowed to this release, so that several releases do not each report the same trouble. */}}
{{- $rules := .Files.Get "files/alerts.yaml" | replace `job=~".*plimsoll.*"` (include "plimsoll.series" .) }}
spec: {{- fromYaml $rules | toYaml | nindent 2 }}
{{- end }}
