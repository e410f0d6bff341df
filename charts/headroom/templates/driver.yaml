apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: lvm.headroom.csi
  labels:
    {{- include "headroom.labels" . | nindent 4 }}
spec:
  attachRequired: false
  storageCapacity: true
  fsGroupPolicy: File
  seLinuxMount: true
  volumeLifecycleModes: [Persistent]
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headroom.metadata" (list . "headroom") | nindent 2 }}
data:
  headroom.json: |
    {{- include "headroom.config" . | nindent 4 }}
