# Two to eight replicas on four GPUs each, behind an inference gateway, monitored and scaled.
model:
  id: /models/Llama-3.3-70B-Instruct
  name: llama-3.3-70b
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}
gpus: 4
resources:
  requests: {cpu: 8}
  limits: {memory: 64Gi}
startupSeconds: 1800
env:
  OTLP_ENDPOINT: http://collector.observability:4317
secrets:
  apiKey: {name: plimsoll-keys, key: api-key}
inferencePool:
  enabled: true
  endpointPicker: {name: llama-picker}
serviceMonitor: {enabled: true}
alerts: {enabled: true}
dashboard: {enabled: true}
autoscaling:
  enabled: true
  minReplicas: 2
  maxReplicas: 8
  prometheusUrl: http://prometheus-operated.monitoring:9090
