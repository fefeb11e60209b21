apiVersion: v1
kind: Service
metadata:
  name: opserve
spec:
  ports:
    - { name: http, port: 80, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
# A session lives in one pod, so clients that have sessions call this address. Behind an ingress, where all
# calls come from one address, hash the header opserve-affinity instead.
apiVersion: v1
kind: Service
metadata:
  name: opserve-sessions
spec:
  sessionAffinity: ClientIP
  ports:
    - { name: http, port: 80, targetPort: http }
