# For an InferenceService with the model format `mxnet`, whose storage holds model-symbol.json and its .params.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: opserve
spec:
  supportedModelFormats:
    - { name: mxnet, version: "1", autoSelect: true }
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: opserve:0.1.0
      # KServe's ingress decides who may call. The store is the pod's own.
      args: [serve, --port=8080, --no-auth, "--model={{.Name}}=/mnt/models/model"]
      ports:
        - { containerPort: 8080, protocol: TCP }
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
      resources:
        requests: { cpu: "2", memory: 2Gi }
        limits: { cpu: "2", memory: 8Gi }
      volumeMounts:
        - { name: data, mountPath: /data }
  volumes:
    - name: data
      emptyDir: {}
