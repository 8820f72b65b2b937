{{- if .Values.inferencePool.enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "plimsoll.metadata" (list $) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "plimsoll.servers" . | nindent 6 }}
  targetPorts:
    - number: 8080
  {{- with .Values.inferencePool.endpointPicker }}
  endpointPickerRef:
    kind: Service
    name: {{ quote .name }}
    port:
      number: {{ .port }}
    failureMode: {{ .failureMode }}
  {{- end }}
{{- end }}
