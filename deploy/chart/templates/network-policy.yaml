{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "plimsoll.metadata" (list $) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "plimsoll.pods" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 8080}
        - {protocol: TCP, port: 8033}
        {{- range .Values.service.extraPorts }}
        - {{ dict "protocol" (.protocol | default "TCP") "port" (.targetPort | default .port) | toJson }}
        {{- end }}
      {{- with .Values.networkPolicy.from }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if gt (int .Values.nodes) 1 }}
    {{- /* Shards, torch and NCCL use random ports, and the last two have no authentication. */}}
    - from:
        - podSelector:
            matchLabels: {{- include "plimsoll.pods" . | nindent 14 }}
    {{- end }}
{{- end }}
