{{- define "headroom.node.clusterRules" }}
# To find the claim that an event is for.
- {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [get]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list]}
{{- end }}

{{- define "headroom.node.rules" }}
# It reads the controller's. The admission policy lets it write only its own.
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, create, patch]}
{{- end }}

{{- define "headroom.ledger.clusterRules" }}
- {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots, volumesnapshotcontents], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- end }}

{{- define "headroom.controller.clusterRules" }}
{{- include "headroom.ledger.clusterRules" . }}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, update, patch]}
- {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, create, patch, delete]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
- {apiGroups: [storage.k8s.io], resources: [csinodes, storageclasses], verbs: [get, list, watch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [patch]}
{{- if include "headroom.snapshots" . }}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots, volumesnapshotcontents], verbs: [get, update]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [list, watch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch]}
{{- end }}
{{- end }}

{{- define "headroom.controller.rules" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, patch]}
- {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, patch, delete]}
- {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [list, watch, create, update, delete]}
# The provisioner finds its Deployment by these.
- {apiGroups: [""], resources: [pods], verbs: [get]}
- {apiGroups: [apps], resources: [replicasets], verbs: [get]}
{{- end }}

{{- define "headroom.scheduler.clusterRules" }}
{{- include "headroom.ledger.clusterRules" . }}
- {apiGroups: [""], resources: [pods], verbs: [watch]}
{{- end }}

{{- define "headroom.scheduler.rules" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [headroom-scheduler]}
{{- end }}

{{- range $part := concat (list "node" "controller") (ternary (list "scheduler") list .Values.scheduler.enabled) }}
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
