# A gated model from the Hub on one GPU, behind an Ingress, with its download kept on a volume.
model:
  id: meta-llama/Llama-3.1-8B-Instruct
  cache:
    persistentVolumeClaim: {claimName: model-cache}
secrets:
  hubToken: {name: plimsoll-keys, key: hub-token}
  apiKey: {name: plimsoll-keys, key: api-key}
# Makes the volume writable. Leave it out on OpenShift, which chooses its own.
podSecurityContext:
  fsGroup: 1001
  fsGroupChangePolicy: OnRootMismatch
# The old pod stops first, so an upgrade needs no second GPU, nor a volume that two nodes can share.
rollout: {maxSurge: 0, maxUnavailable: 1}
ingress:
  enabled: true
  className: nginx
  host: llm.example.com
  tlsSecretName: llm-tls
  annotations:
    nginx.ingress.kubernetes.io/proxy-read-timeout: "600"
    nginx.ingress.kubernetes.io/proxy-body-size: 2m
