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
{{- range (include "headroom.pools" . | fromJson).all }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headroom.metadata" (list $ (include "headroom.poolName" (list .pool "headroom"))) | nindent 2 }}
data:
  headroom.json: |
    {{- toPrettyJson .config | nindent 4 }}
{{- end }}
