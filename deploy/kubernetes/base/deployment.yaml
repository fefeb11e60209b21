apiVersion: apps/v1
kind: Deployment
metadata:
  name: opserve
spec:
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata: {}
    spec:
      enableServiceLinks: false # or the Service would set OPSERVE_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 100 # the pause below, --timeout and --client-timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: opserve
          image: opserve
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          env:
            - { name: TMPDIR, value: /tmp } # so that a killed pod leaves nothing on the shared volume
            - { name: OPSERVE_GRPC_PORT, value: "8001" }
            - name: OPSERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: opserve, key: api-key }
          resources:
            # The server sizes itself by the memory limit, so the node must really have that much for it.
            requests: { cpu: "2", memory: 8Gi }
            limits: { cpu: "2", memory: 8Gi }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: { seconds: 5 } # until the Service has stopped sending here
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: opserve }
        - name: tmp
          emptyDir: {}
