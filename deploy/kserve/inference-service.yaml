# An example of using the runtime.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: llama
  annotations:
    serving.kserve.io/deploymentMode: RawDeployment
spec:
  predictor:
    terminationGracePeriodSeconds: 105
    model:
      runtime: plimsoll
      modelFormat: {name: huggingface}
      storageUri: pvc://models/Llama-3.1-8B-Instruct
      args: [--graceful-termination-timeout=90]
      # KServe publishes the service outside the cluster by default, so it needs a key.
      env:
        - name: API_KEY
          valueFrom:
            secretKeyRef: {name: plimsoll-keys, key: api-key}
      # To publish gRPC in place of HTTP:
      # ports: [{name: h2c, containerPort: 8033, protocol: TCP}]
      resources:
        requests: {cpu: 2, memory: 16Gi, nvidia.com/gpu: 1}
        limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
