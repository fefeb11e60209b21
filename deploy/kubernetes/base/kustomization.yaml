apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: { app.kubernetes.io/name: opserve }
    includeSelectors: true
resources: [deployment.yaml, service.yaml, scaling.yaml, store.yaml]
# Before the first `kubectl apply -k`, put a key in the file api-key. An empty one stops the server's start.
secretGenerator:
  - name: opserve
    files: [api-key]
images:
  - { name: opserve, newName: opserve, newTag: 0.1.0 }
