{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "plimsoll.metadata" (list $) | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  {{- /* So that a pod that cannot start does not hold up the draining of its node. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- /* Workers too, since evicting one ends its group. */}}
  selector:
    matchLabels: {{- include "plimsoll.pods" . | nindent 6 }}
{{- end }}
