# opserve as a KServe runtime, and a model on it. Put in your own `image` and `storageUri`.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: opserve
spec:
  supportedModelFormats:
    - { name: mxnet, version: "1", autoSelect: true }
    - { name: onnx, version: "1" }
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: opserve:0.1.0
      # KServe's ingress decides who may call. The store is the pod's own.
      args: [serve, --port=8080, --no-auth, "--model={{.Name}}=/mnt/models"]
      ports:
        - { containerPort: 8080, protocol: TCP }
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
      resources:
        requests: { cpu: "2", memory: 8Gi } # the server sizes itself by the limit
        limits: { cpu: "2", memory: 8Gi }
      volumeMounts:
        - { name: data, mountPath: /data }
  volumes:
    - name: data
      emptyDir: {}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: example
spec:
  predictor:
    model:
      runtime: opserve
      protocolVersion: v2 # KServe assumes v1, which this runtime doesn't speak
      modelFormat: { name: onnx }
      storageUri: pvc://models/example # a folder with one model: an ONNX file, or MXNet's two
