{{/* Refuses keys and TLS that would leave the server open, or that nobody could get through. */}}
{{- define "plimsoll.checkAccess" -}}
{{- with .Values -}}

{{- with $path := (.env).API_KEYS_FILE -}}
{{- if $.Values.secrets.apiKeysFile -}}
{{- fail "env has API_KEYS_FILE, which secrets.apiKeysFile sets. Use one or the other." -}}
{{- end -}}
{{- range $.Values.volumeMounts -}}
{{- if and (or .subPath .subPathExpr) (eq .mountPath (toString $path)) -}}
{{- fail "volumeMounts has the keys file with a subPath, which Kubernetes never updates, so a revoked key would keep working. Mount its folder, or use secrets.apiKeysFile." -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- $hasHttpTls := include "plimsoll.hasHttpTls" $ -}}
{{- $needsCertificate := include "plimsoll.verifiesHttpClients" $ -}}
{{- if and .grpcTls.verifyClients (not .grpcTls.secretName) -}}
{{- fail "grpcTls.verifyClients needs grpcTls.secretName." -}}
{{- end -}}
{{- if and $hasHttpTls (not (or .grpcTls.secretName (.env).TLS_CERT_PATH)) -}}
{{- fail "httpTls.enabled needs grpcTls.secretName, since both ports use one certificate." -}}
{{- end -}}

{{- if .route.enabled -}}
{{- $termination := include "plimsoll.termination" $ -}}
{{- if and $needsCertificate (ne $termination "passthrough") -}}
{{- fail (printf "route.tls.termination is %s, so the server would never see the client certificates that it demands. Use passthrough." $termination) -}}
{{- end -}}
{{- if and $hasHttpTls (eq $termination "edge") -}}
{{- fail "route.tls.termination is edge, which sends plain HTTP to the pods, but httpTls.enabled is true. Use reencrypt or passthrough." -}}
{{- end -}}
{{- if and (not $hasHttpTls) (ne $termination "edge") -}}
{{- fail (printf "route.tls.termination %s needs httpTls.enabled." $termination) -}}
{{- end -}}
{{- if and (.route.tls).destinationCACertificate (ne $termination "reencrypt") -}}
{{- fail (printf "route.tls.destinationCACertificate is for reencrypt, but the termination is %s." $termination) -}}
{{- end -}}
{{- if and (eq $termination "passthrough") (eq (toString (.route.tls).insecureEdgeTerminationPolicy) "Allow") -}}
{{- fail "A passthrough Route cannot allow plain HTTP. Set route.tls.insecureEdgeTerminationPolicy to Redirect or None." -}}
{{- end -}}
{{- end -}}
{{- if and .ingress.enabled $needsCertificate (not (regexMatch "passthrough|proxy-ssl-secret" (toJson .ingress.annotations))) -}}
{{- fail "The Ingress would end TLS, so the server would never see the client certificates that it demands. Put your controller's passthrough annotation in ingress.annotations, such as nginx.ingress.kubernetes.io/ssl-passthrough." -}}
{{- end -}}
{{- if and .inferencePool.enabled $hasHttpTls -}}
{{- fail "An InferencePool calls its pods without TLS. Enable inferencePool or httpTls, not both." -}}
{{- end -}}
{{- if .serviceMonitor.enabled -}}
{{- if and $hasHttpTls (not .serviceMonitor.tlsConfig) -}}
{{- fail "With httpTls, Prometheus needs serviceMonitor.tlsConfig to trust the certificate, such as {ca: {secret: {name: my-certificate, key: ca.crt}}}." -}}
{{- end -}}
{{- if and .serviceMonitor.tlsConfig (not $hasHttpTls) -}}
{{- fail "serviceMonitor.tlsConfig needs httpTls.enabled." -}}
{{- end -}}
{{- end -}}

{{- if not (or (include "plimsoll.isGuarded" $) .allowAnonymous) -}}
{{- $remedy := "Set secrets.apiKey or secrets.apiKeysFile. If callers need no key, or something in front checks them, set allowAnonymous: true." -}}
{{- if .envFrom }}{{ $remedy = printf "The chart cannot see a key in envFrom. %s" $remedy }}{{ end -}}
{{- with include "plimsoll.publishedBy" $ -}}
{{- fail (printf "%s publishes the server, and it has no API key. %s" . $remedy) -}}
{{- end -}}
{{- if include "plimsoll.verifiesClients" $ -}}
{{- fail (printf "gRPC demands client certificates, but the same model is open over HTTP, with no API key. %s To demand certificates over HTTP too, set httpTls.enabled." $remedy) -}}
{{- end -}}
{{- end -}}

{{- end -}}
{{- end }}
