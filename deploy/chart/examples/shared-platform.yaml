# Several teams on OpenShift: a key for each, TLS all the way to the pods, and a model from S3.
commonLabels:
  app.kubernetes.io/part-of: ml-platform
model:
  id: /models/llama
  name: llama-3.1-8b
  volume:
    emptyDir: {sizeLimit: 40Gi}
initContainers:
  - name: fetch-model
    image: public.ecr.aws/aws-cli/aws-cli:latest
    args: [s3, sync, "s3://models/Llama-3.1-8B-Instruct", /models/llama]
    envFrom:
      - secretRef: {name: s3-credentials}
    volumeMounts:
      - {name: models, mountPath: /models}
sidecars:
  - name: collector
    image: docker.io/otel/opentelemetry-collector:latest
    args: [--config=/etc/collector/config.yaml]
    volumeMounts:
      - {name: collector, mountPath: /etc/collector}
volumes:
  - {name: collector, configMap: {name: collector}}
env:
  OTLP_ENDPOINT: http://localhost:4317
envFrom:
  - configMapRef: {name: plimsoll-settings}
secrets:
  apiKeysFile: {name: plimsoll-callers, key: keys}
# OpenShift makes this Secret, with a certificate that its router trusts.
service:
  annotations:
    service.beta.openshift.io/serving-cert-secret-name: plimsoll-tls
grpcTls: {secretName: plimsoll-tls}
httpTls: {enabled: true}
route:
  enabled: true
  labels: {router: internal}
  tls: {termination: reencrypt}
serviceMonitor:
  enabled: true
  tlsConfig:
    ca:
      configMap: {name: openshift-service-ca.crt, key: service-ca.crt}
alerts:
  enabled: true
  additionalRuleLabels: {team: ml-platform}
  customRules:
    PlimsollQueueSlow: {threshold: 30, for: 5m}
    PlimsollRequestsAbandoned: {severity: critical}
dashboard: {enabled: true}
