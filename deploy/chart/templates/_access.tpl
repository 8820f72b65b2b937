{{/* "true" if a value of `env` is sure to be set. One from an optional Secret may be missing. */}}
{{- define "plimsoll.isCertain" -}}
{{- if kindIs "map" . -}}
{{- range .valueFrom }}{{ if and . (not .optional) }}true{{ end }}{{ end -}}
{{- else if . -}}
true
{{- end -}}
{{- end }}

{{/* "true" if every pod is sure to get an API key. */}}
{{- define "plimsoll.hasApiKey" -}}
{{- $key := include "plimsoll.isCertain" (.Values.env).API_KEY -}}
{{- $file := include "plimsoll.isCertain" (.Values.env).API_KEYS_FILE -}}
{{- if or .Values.secrets.apiKey .Values.secrets.apiKeysFile $key $file }}true{{ end -}}
{{- end }}

{{- define "plimsoll.hasHttpTls" -}}
{{- if (.Values.httpTls).enabled }}true{{ end -}}
{{- end }}

{{- define "plimsoll.scheme" -}}
{{ if include "plimsoll.hasHttpTls" . }}https{{ else }}http{{ end }}
{{- end }}

{{/* "true" if the ports that have TLS demand a client certificate. */}}
{{- define "plimsoll.verifiesClients" -}}
{{- if or .Values.grpcTls.verifyClients (.Values.env).TLS_CLIENT_CA_CERT_PATH }}true{{ end -}}
{{- end }}

{{- define "plimsoll.verifiesHttpClients" -}}
{{- and (include "plimsoll.hasHttpTls" .) (include "plimsoll.verifiesClients" .) -}}
{{- end }}

{{/* "true" if a caller needs a key or a certificate on every port. */}}
{{- define "plimsoll.isGuarded" -}}
{{- $hasCa := or .Values.grpcTls.verifyClients (include "plimsoll.isCertain" (.Values.env).TLS_CLIENT_CA_CERT_PATH) -}}
{{- if or (include "plimsoll.hasApiKey" .) (and $hasCa (include "plimsoll.hasHttpTls" .)) }}true{{ end -}}
{{- end }}

{{/* The Route's TLS termination. By default, the router does as much as the server lets it. */}}
{{- define "plimsoll.termination" -}}
{{- if (.Values.route.tls).termination -}}
{{ .Values.route.tls.termination }}
{{- else if include "plimsoll.verifiesHttpClients" . -}}
passthrough
{{- else if include "plimsoll.hasHttpTls" . -}}
reencrypt
{{- else -}}
edge
{{- end -}}
{{- end }}

{{/* The value that lets callers in from outside the cluster, or nothing. */}}
{{- define "plimsoll.publishedBy" -}}
{{- if .Values.ingress.enabled -}}
ingress.enabled
{{- else if .Values.route.enabled -}}
route.enabled
{{- else if ne .Values.service.type "ClusterIP" -}}
service.type {{ .Values.service.type }}
{{- else if .Values.inferencePool.enabled -}}
inferencePool.enabled
{{- end -}}
{{- end }}
