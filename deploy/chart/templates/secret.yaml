{{- with include "plimsoll.secretData" . }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "plimsoll.metadata" $ | nindent 2 }}
data: {{- trim . | nindent 2 }}
{{- end }}
