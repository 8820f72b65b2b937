apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: plimsoll
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  multiModel: false
  supportedModelFormats:
    - name: huggingface
      autoSelect: false
  containers:
    - name: kserve-container
      # No image is published. Build deploy/Containerfile, push it, and name it here.
      image: localhost/plimsoll:0.1.0-cuda
      # Flags, because KServe and Knative overwrite PORT and HOSTNAME. An InferenceService's
      # args come after these, and override them.
      command:
        - plimsoll
        - serve
        - --model-id=/mnt/models
        - --served-model-name={{.Name}}
        - --hostname=0.0.0.0
        - --port=8080
        - --grpc-port=8033
      env:
        - {name: HF_HUB_OFFLINE, value: "1"}
        - {name: HF_HOME, value: /tmp/.cache/huggingface}
        - {name: JSON_OUTPUT, value: "true"}
        # This fits the default grace period of 30 seconds, which a runtime cannot change.
        - {name: GRACEFUL_TERMINATION_TIMEOUT, value: "20"}
      # A probe cannot tell a slow start from a stuck one. The launcher can, and exits after
      # STARTUP_TIMEOUT seconds without progress.
      startupProbe:
        httpGet: {path: /health/live, port: 8080}
        periodSeconds: 10
        failureThreshold: 60
      readinessProbe:
        httpGet: {path: /health, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 3
      livenessProbe:
        httpGet: {path: /health/live, port: 8080}
        periodSeconds: 10
        timeoutSeconds: 5
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: scratch, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: scratch
      emptyDir: {}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 1Gi}
