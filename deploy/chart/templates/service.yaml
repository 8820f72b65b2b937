apiVersion: v1
kind: Service
metadata:
  {{- include "plimsoll.metadata" (list $ (include "plimsoll.servers" . | fromYaml)) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "plimsoll.servers" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
      appProtocol: {{ include "plimsoll.scheme" . }}
    - name: grpc
      port: {{ .Values.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ if .Values.grpcTls.secretName }}tls{{ else }}kubernetes.io/h2c{{ end }}
    {{- with .Values.service.extraPorts }}{{ toYaml . | nindent 4 }}{{ end }}
