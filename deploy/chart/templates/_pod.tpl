{{/* The pod of a Deployment, and the leader and workers of a group. Takes (list $ component). */}}
{{- define "plimsoll.pod" -}}
{{- $component := index . 1 -}}
{{- with index . 0 -}}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) -}}
{{- with include "plimsoll.secretData" . -}}
{{- /* Variables are read once, so a new secret needs new pods. */ -}}
{{- $_ := set $annotations "checksum/secrets" (sha256sum .) -}}
{{- end -}}
metadata:
  labels:
    {{- include "plimsoll.pods" . | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
    {{- with .Values.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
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
  containers:
    - {{ include "plimsoll.container" . | indent 6 | trim }}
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
    {{- with .Values.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}

{{- define "plimsoll.device" -}}
{{ if .Values.gpus }}cuda{{ else }}cpu{{ end }}
{{- end }}

{{- define "plimsoll.container" -}}
{{- $tag := .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion (include "plimsoll.device" .)) -}}
{{- $resources := deepCopy .Values.resources -}}
{{- if .Values.gpus -}}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpuResource (int .Values.gpus))) -}}
{{- end -}}
name: plimsoll
image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [plimsoll, serve]
env:
  {{- include "plimsoll.env" . | trim | nindent 2 }}
ports:
  - {name: http, containerPort: 8080}
  - {name: grpc, containerPort: 8033}
{{- /* A probe cannot tell a slow start from a stuck one. The launcher can, and exits if it is stuck. */}}
startupProbe:
  httpGet: {path: /health/live, port: http}
  periodSeconds: 10
  failureThreshold: {{ div (add .Values.startupSeconds 9) 10 }}
readinessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 5
  timeoutSeconds: 3
livenessProbe:
  httpGet: {path: /health/live, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
resources: {{- toYaml $resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- /* The launcher's last line is the root cause of a failure. */}}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: scratch, mountPath: /tmp}
  - {name: shared-memory, mountPath: /dev/shm}
  - {name: cache, mountPath: /data}
  {{- if .Values.model.volume }}
  - {name: models, mountPath: /models, readOnly: true}
  {{- end }}
  {{- if .Values.grpcTls.secretName }}
  - {name: grpc-tls, mountPath: /tls, readOnly: true}
  {{- end }}
  {{- with .Values.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
