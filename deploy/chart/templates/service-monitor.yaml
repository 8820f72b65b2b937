{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "plimsoll.metadata" (list $ .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "plimsoll.servers" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      {{- if include "plimsoll.hasHttpTls" . }}
      scheme: https
      {{- /* Prometheus calls each pod by its address, which no certificate names. */}}
      {{- $service := dict "serverName" (printf "%s.%s.svc" (include "plimsoll.name" .) .Release.Namespace) }}
      tlsConfig: {{- merge (deepCopy (.Values.serviceMonitor.tlsConfig | default dict)) $service | toYaml | nindent 8 }}
      {{- end }}
{{- end }}
