{{- if ne (toString (.Values.resourceQuota).enabled) "false" }}
# GKE admits pods of these priorities outside kube-system only where a quota covers them. It is not meant to limit anything.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "headroom.metadata" (list . "headroom-critical-pods") | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
