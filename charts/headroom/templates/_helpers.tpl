{{/* Names do not depend on the release: the driver's name is fixed, so a cluster has one release. */}}
{{/* `helm upgrade --reuse-values` brings no value that the installed chart lacked, so any newer one may be missing. */}}

{{- define "headroom.selector" -}}
app.kubernetes.io/name: headroom
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "headroom.labels" -}}
app.kubernetes.io/name: headroom
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The metadata of a namespaced object. Takes the root and the name. */}}
{{- define "headroom.metadata" -}}
{{- $root := first . -}}
name: {{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "headroom.labels" $root | nindent 2 }}
{{- end }}

{{- define "headroom.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What all sidecars have in common. Takes the root, the key of the image, and perhaps its own resources. */}}
{{- define "headroom.sidecar" -}}
{{- $values := (first .).Values -}}
image: {{ get $values.sidecars.images (index . 1) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
resources: {{ toJson (slice . 2 | first | default $values.sidecars.resources) }}
securityContext: {{ toJson $values.sidecars.securityContext }}
{{- end }}

{{/* For a container that serves CSI at /csi/csi.sock, with the sidecar that turns its Probe into HTTP. */}}
{{- define "headroom.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: health}
  periodSeconds: 2
  timeoutSeconds: 10
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: health}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 5
{{- end }}

{{- define "headroom.livenessSidecar" -}}
- name: liveness-probe
  {{- include "headroom.sidecar" (list . "livenessProbe") | nindent 2 }}
  args:
    - --csi-address=/csi/csi.sock
    - --http-endpoint=:9808
    - --probe-timeout=9s
  volumeMounts:
    - {name: socket, mountPath: /csi}
{{- end }}

{{/* Where a driver listens for the controller, in its pod's own network. */}}
{{- define "headroom.peerPort" -}}
{{ ternary 9812 9811 (eq (int .Values.metrics.port) 9811) }}
{{- end }}

{{- define "headroom.confined" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "headroom.kubeletDir" -}}
{{ clean .Values.host.kubeletDir }}
{{- end }}

{{- define "headroom.socketDir" -}}
{{ include "headroom.kubeletDir" . }}/plugins/lvm.headroom.csi
{{- end }}

{{/* Not empty if snapshots are on. */}}
{{- define "headroom.snapshots" -}}
{{- $wanted := toString .Values.snapshots.enabled -}}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1")) -}}
true
{{- end -}}
{{- end }}

{{/* A ServiceAccount with a ClusterRole and a Role of its name. Takes root, name, clusterRules and rules. */}}
{{- define "headroom.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "headroom.metadata" (list .root .name) | nindent 2 }}
{{- range $kind, $rules := dict "ClusterRole" .clusterRules "Role" .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $.name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.root.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- include "headroom.labels" $.root | nindent 4 }}
rules:
{{- $rules | trim | nindent 2 }}
---
{{ include "headroom.binding" (dict "root" $.root "name" $.name "account" $.name "kind" $kind "role" $.name) }}
{{- end }}
{{- end }}

{{/* Takes root, name, account, and the kind and name of the role. */}}
{{- define "headroom.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  name: {{ .name }}
  {{- if eq .kind "Role" }}
  namespace: {{ .root.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- include "headroom.labels" .root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ .role | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ .account }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end }}
