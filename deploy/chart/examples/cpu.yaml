# A small model on CPUs. Its KV cache takes what the weights leave of the memory limit.
model:
  id: HuggingFaceTB/SmolLM2-360M-Instruct
gpus: 0
resources:
  requests: {cpu: 4}
  limits: {cpu: 4, memory: 4Gi}
