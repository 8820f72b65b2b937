{{- with include "plimsoll.secretData" .Values.secrets }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "plimsoll.metadata" (list $) | nindent 2 }}
data: {{- trim . | nindent 2 }}
{{- end }}
