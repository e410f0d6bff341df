# RBAC cannot tell one node's pod from another's. The token can: it names the node that its pod runs on.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: headroom-node
  labels:
    {{- include "headroom.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE, UPDATE]}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
  matchConditions:
    - name: is-a-driver
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:headroom-node"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
  validations:
    - expression: variables.node != ""
      message: the token is not bound to a pod on a node
      reason: Forbidden
    - expression: >-
        object.spec.?holderIdentity.orValue("") == variables.node
        && (request.operation == "CREATE" ? object.metadata.name == variables.node
          : oldObject.spec.?holderIdentity.orValue("") == variables.node
            && "lvm.headroom.csi/report" in oldObject.metadata.?labels.orValue({}))
      message: a node may write only its own Lease
      reason: Forbidden
    - expression: '!("lvm.headroom.csi/controller" in object.metadata.?labels.orValue({}))'
      message: a node may not pass for the controller
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: headroom-node
  labels:
    {{- include "headroom.labels" . | nindent 4 }}
spec:
  policyName: headroom-node
  validationActions: [Deny]
{{- if ne (toString (.Values.networkPolicy).enabled) "false" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "headroom.metadata" (list . "headroom-node") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: node}
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [headroom, headroom-pool]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "headroom.selector" "controller" | nindent 14 }}
      ports: [{port: {{ include "headroom.peerPort" . }}}]
    - ports:
        - {port: 9808}
        {{- if .Values.metrics.enabled }}
        - {port: {{ .Values.metrics.port }}}
        {{- end }}
{{- end }}
