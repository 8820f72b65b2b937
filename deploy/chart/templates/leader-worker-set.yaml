{{- if gt (int .Values.nodes) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ include "plimsoll.groupName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "plimsoll.objectLabels" (list $) | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- /* A leader is not ready until its workers are, so they cannot wait for it. */}}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{- toYaml .Values.rollout | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ .Values.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "plimsoll.pod" (list . "server") | nindent 6 }}
    workerTemplate: {{- include "plimsoll.pod" (list . "worker") | nindent 6 }}
{{- end }}
