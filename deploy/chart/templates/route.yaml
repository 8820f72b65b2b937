{{- if .Values.route.enabled }}
apiVersion: route.openshift.io/v1
kind: Route
metadata:
  {{- include "plimsoll.metadata" (list $ .Values.route.labels) | nindent 2 }}
  {{- with .Values.route.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .Values.route.host }}
  host: {{ quote . }}
  {{- end }}
  to:
    kind: Service
    name: {{ include "plimsoll.name" . | quote }}
    weight: 100
  port:
    targetPort: http
  {{- $tls := .Values.route.tls | default dict }}
  tls:
    termination: {{ include "plimsoll.termination" . }}
    insecureEdgeTerminationPolicy: {{ $tls.insecureEdgeTerminationPolicy | default "Redirect" }}
    {{- with $tls.destinationCACertificate }}
    destinationCACertificate: {{ quote . }}
    {{- end }}
{{- end }}
