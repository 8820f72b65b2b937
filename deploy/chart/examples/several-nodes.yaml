# One model across two nodes of eight GPUs. It needs the LeaderWorkerSet controller.
model:
  id: /models/Llama-3.1-405B-Instruct
  name: llama-3.1-405b
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}
nodes: 2
gpus: 8
resources:
  requests: {cpu: 16}
  limits: {memory: 128Gi}
sharedMemory: 8Gi
startupSeconds: 3600
secrets:
  group: {name: plimsoll-group, key: secret}
rollout: {maxSurge: 0, maxUnavailable: 1}
serviceMonitor: {enabled: true}
alerts: {enabled: true}
