{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "plimsoll.metadata" (list $ .Values.dashboard.labels) | nindent 2 }}
data:
  plimsoll.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
