{{/* The pod of a Deployment, and the leader and workers of a group. Takes (list $ component). */}}
{{- define "plimsoll.pod" -}}
{{- $component := index . 1 -}}
{{- with index . 0 -}}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) -}}
{{- with include "plimsoll.secretData" (omit .Values.secrets "apiKeysFile") -}}
{{- /* Variables are read once, so a new secret needs new pods. The keys file is read again. */ -}}
{{- $_ := set $annotations "checksum/secrets" (sha256sum .) -}}
{{- end -}}
metadata:
  labels: {{- include "plimsoll.labels" (list . .Values.podLabels (dict "app.kubernetes.io/component" $component)) | nindent 4 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- /* A group's worker waits up to 10 seconds longer than its leader drains. */}}
  terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
  {{- with .Values.podSecurityContext }}
  securityContext: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $key, $value := pick .Values "imagePullSecrets" "serviceAccountName" "priorityClassName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
  {{- if $value }}{{ dict $key $value | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  {{- with .Values.initContainers }}
  initContainers: {{- include "plimsoll.otherContainers" . | trim | nindent 4 }}
  {{- end }}
  containers:
    - {{ include "plimsoll.container" (list . $component) | indent 6 | trim }}
    {{- with .Values.sidecars }}{{ include "plimsoll.otherContainers" . | trim | nindent 4 }}{{ end }}
  volumes:
    - name: scratch
      emptyDir: {}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory }}}
    - name: cache
      {{- .Values.model.cache | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
    {{- with .Values.model.volume }}
    - name: models
      {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- with .Values.grpcTls.secretName }}
    - name: grpc-tls
      secret: {secretName: {{ quote . }}}
    {{- end }}
    {{- if .Values.secrets.apiKeysFile }}
    {{- $source := include "plimsoll.secretSource" (list . "apiKeysFile") | fromJson }}
    - name: api-keys
      secret:
        secretName: {{ quote $source.name }}
        items: [{key: {{ quote $source.key }}, path: keys}]
    {{- end }}
    {{- with .Values.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}

{{/* Without a securityContext, Pod Security `restricted` would refuse the whole pod. */}}
{{- define "plimsoll.otherContainers" -}}
{{- $restricted := dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) -}}
{{- range . }}
- {{ set (deepCopy .) "securityContext" (.securityContext | default $restricted) | toYaml | indent 2 | trim }}
{{- end }}
{{- end }}
