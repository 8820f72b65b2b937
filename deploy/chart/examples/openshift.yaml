# OpenShift with no access to the Hub: a Route, user workload monitoring, and gRPC with TLS.
model:
  id: /models/Llama-3.1-8B-Instruct
  name: llama-3.1-8b
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}
secrets:
  apiKey: {name: plimsoll-keys, key: api-key}
route: {enabled: true}
# OpenShift makes this Secret, with a certificate for the Service.
service:
  annotations:
    service.beta.openshift.io/serving-cert-secret-name: plimsoll-grpc-tls
grpcTls:
  secretName: plimsoll-grpc-tls
networkPolicy:
  from:
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {policy-group.network.openshift.io/ingress: ""}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: openshift-user-workload-monitoring}
serviceMonitor: {enabled: true}
alerts: {enabled: true}
autoscaling:
  enabled: true
  prometheusUrl: https://thanos-querier.openshift-monitoring.svc.cluster.local:9092
  triggerAuthentication: thanos-reader
