{{- if eq (int .Values.nodes) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "plimsoll.metadata" (list $) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if include "plimsoll.downloadsNothing" . }}
  {{- /* startupSeconds, plus time to pull the image. */}}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  {{- else }}
  {{- /* To Kubernetes this means no deadline. With one, Helm or Flux would roll back a slow download. */}}
  progressDeadlineSeconds: 2147483647
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml .Values.rollout | nindent 6 }}
  selector:
    matchLabels: {{- include "plimsoll.servers" . | nindent 6 }}
  template: {{- include "plimsoll.pod" (list . "server") | nindent 4 }}
{{- end }}
