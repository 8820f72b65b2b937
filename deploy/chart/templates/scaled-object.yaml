{{- if .Values.autoscaling.enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "plimsoll.metadata" (list $) | nindent 2 }}
spec:
  scaleTargetRef:
    {{- if gt (int .Values.nodes) 1 }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "plimsoll.groupName" . }}
    {{- else }}
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "plimsoll.name" . | quote }}
    {{- end }}
  {{- with .Values.autoscaling }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- /* A replica takes minutes to start, so scale up and down slowly. */}}
      behavior:
        scaleUp:
          policies: [{type: Pods, value: 1, periodSeconds: 60}]
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  {{- /* Scaling on the queue alone would shrink a busy fleet that is keeping up. */}}
  triggers:
    {{- range $target, $metric := dict "waiting" "tgi_queue_size" "running" "tgi_batch_current_size" "poolUse" "vllm:kv_cache_usage_perc" }}
    - type: prometheus
      name: {{ kebabcase $target }}
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.autoscaling.prometheusUrl }}
        namespace: {{ quote $.Release.Namespace }}
        query: {{ printf "sum(avg_over_time(%s{%s}[1m]))" $metric (include "plimsoll.series" $) | squote }}
        threshold: {{ get $.Values.autoscaling.targets $target | toJson | quote }}
        ignoreNullValues: "false"
      {{- with $.Values.autoscaling.triggerAuthentication }}
        authModes: bearer
      authenticationRef:
        name: {{ quote . }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
