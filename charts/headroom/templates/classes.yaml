{{- if .Release.IsUpgrade }}
{{- include "headroom.checkUnchanged" . }}
{{- end }}
{{- range $name, $settings := include "headroom.storageClasses" . | fromJson }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "headroom.labels" $ | nindent 4 }}
  {{- $default := ternary (dict "storageclass.kubernetes.io/is-default-class" "true") dict (eq (toString .default) "true") }}
  {{- with merge $default (.annotations | default dict) }}
  annotations: {{ toJson . }}
  {{- end }}
provisioner: lvm.headroom.csi
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
reclaimPolicy: {{ .reclaimPolicy | default "Delete" }}
{{- with .mountOptions }}
mountOptions: {{ toJson . }}
{{- end }}
{{- with .allowedTopologies }}
allowedTopologies: {{ toJson . }}
{{- end }}
parameters:
  {{- include "headroom.parameters" . | nindent 2 }}
{{- end }}
{{- if include "headroom.snapshots" . }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: headroom
  labels:
    {{- include "headroom.labels" . | nindent 4 }}
  annotations:
    # Among the classes of this driver only.
    snapshot.storage.kubernetes.io/is-default-class: "true"
driver: lvm.headroom.csi
deletionPolicy: {{ .Values.snapshots.deletionPolicy }}
{{- end }}
