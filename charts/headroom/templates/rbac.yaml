{{- define "headroom.node.clusterRules" }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get, list, watch]}
# The provisioner watches these wherever they exist.
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [list, watch]}
{{- if include "headroom.snapshots" . }}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, update]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [list, watch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, update, patch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch]}
{{- end }}
{{- end }}

{{- define "headroom.node.rules" }}
- {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [list, watch, create, update, delete]}
- {apiGroups: [""], resources: [pods], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
{{- end }}

{{- define "headroom.resizer.clusterRules" }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- end }}

{{- define "headroom.resizer.rules" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [external-resizer-lvm-headroom-csi]}
{{- end }}

{{- define "headroom.ledger.clusterRules" }}
- {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots, volumesnapshotcontents], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- end }}

{{- define "headroom.controller.clusterRules" }}
{{- include "headroom.ledger.clusterRules" . }}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, patch]}
# It replaces the PersistentVolumes of imported volumes, whose node cannot be changed.
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, create, patch, delete]}
- {apiGroups: [""], resources: [nodes], verbs: [get]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [patch]}
{{- end }}

{{- define "headroom.controller.rules" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, patch, delete]}
{{- end }}

{{- define "headroom.scheduler.clusterRules" }}
{{- include "headroom.ledger.clusterRules" . }}
- {apiGroups: [""], resources: [pods], verbs: [watch]}
{{- end }}

{{- define "headroom.scheduler.rules" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [headroom-scheduler]}
{{- end }}

{{- range $part := concat (list "node" "resizer" "controller") (ternary (list "scheduler") list .Values.scheduler.enabled) }}
---
{{ include "headroom.account" (dict
  "root" $
  "name" (print "headroom-" $part)
  "clusterRules" (include (printf "headroom.%s.clusterRules" $part) $)
  "rules" (include (printf "headroom.%s.rules" $part) $)
) }}
{{- end }}

{{- if .Values.scheduler.enabled }}
{{- range $role := list "kube-scheduler" "volume-scheduler" }}
---
{{ include "headroom.binding" (dict
  "root" $
  "name" (print "headroom-" $role)
  "account" "headroom-scheduler"
  "kind" "ClusterRole"
  "role" (print "system:" $role)
) }}
{{- end }}
{{- end }}
