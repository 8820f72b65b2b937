{{/* "true" if every pod is sure to get an API key. One from an optional Secret may be missing. */}}
{{- define "plimsoll.hasApiKey" -}}
{{- $hasKey := not (empty (.Values.secrets | default dict).apiKey) -}}
{{- $variable := get (.Values.env | default dict) "API_KEY" -}}
{{- if kindIs "map" $variable -}}
{{- range $source := $variable.valueFrom -}}
{{- if and $source (not $source.optional) }}{{ $hasKey = true }}{{ end -}}
{{- end -}}
{{- end -}}
{{- if $hasKey }}true{{ end -}}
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
