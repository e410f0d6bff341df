{{- $classes := (include "headroom.config" . | fromJson).classes }}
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
parameters:
  class: {{ .class | quote }}
  {{- with .fsType }}
  csi.storage.k8s.io/fstype: {{ . }}
  {{- end }}
  {{- with .hints }}
  hints: {{ toJson . }}
  {{- end }}
  {{- if .infoFile }}
  infoFile: "true"
  {{- end }}
  {{- range $key, $value := pick . "readIOPS" "writeIOPS" "readBPS" "writeBPS" "mkfsOptions" "rootMode" }}
  {{- /* Helm would print a large number with an exponent. */}}
  {{ $key }}: {{ if kindIs "string" $value }}{{ toJson $value }}{{ else }}{{ int64 $value | quote }}{{ end }}
  {{- end }}
  {{- if (get $classes .class).encrypted }}
  # A node whose driver does not have this configuration yet then refuses the claim.
  encrypted: "true"
  csi.storage.k8s.io/node-stage-secret-name: {{ (.secret).name | default $name | toJson }}
  csi.storage.k8s.io/node-stage-secret-namespace: {{ (.secret).namespace | default $.Release.Namespace | toJson }}
  {{- else if .secret }}
  {{- fail (printf "storageClasses.%s has a secret, but class %s is not encrypted" $name .class) }}
  {{- end }}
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
