# Every replica mounts this. Its file system must have flock and atomic rename, as NFS 4 and CephFS do.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: opserve
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 20Gi }
