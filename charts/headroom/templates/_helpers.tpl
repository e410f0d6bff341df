{{/* Names do not depend on the release: the driver's name is fixed, so a cluster has one release. */}}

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

{{/* What all sidecars have in common. Takes the root and the key of the image. */}}
{{- define "headroom.sidecar" -}}
{{- $values := (first .).Values -}}
image: {{ get $values.sidecars.images (last .) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
resources: {{ toJson $values.sidecars.resources }}
securityContext: {{ toJson $values.sidecars.securityContext }}
{{- end }}

{{/* Where a pod runs. Takes the root and `node` or `scheduler` of the values. */}}
{{- define "headroom.placement" -}}
{{- $settings := last . -}}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
priorityClassName: {{ $settings.priorityClassName | quote }}
nodeSelector: {{ toJson $settings.nodeSelector }}
affinity: {{ toJson $settings.affinity }}
tolerations: {{ toJson $settings.tolerations }}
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

{{/* Refuses the shares that would stop every node's driver from starting. Takes the classes. */}}
{{- define "headroom.checkShares" -}}
{{- $classes := . -}}
{{- range $name, $class := $classes -}}
  {{- $layout := $class.layout | default dict -}}
  {{- if and $class.share $layout.size -}}
    {{- fail (printf "classes.%s: share and layout.size exclude each other" $name) -}}
  {{- end -}}
  {{- if and $layout.backing (not $class.share) (not $layout.size) -}}
    {{- fail (printf "classes.%s.layout.backing needs a share or a size" $name) -}}
  {{- end -}}
  {{- if $class.share -}}
    {{- if eq (regexFind "[0-9.]+" $class.share | float64) 0.0 -}}
      {{- fail (printf "classes.%s.share must be above 0%%" $name) -}}
    {{- end -}}
    {{- $sum := 0.0 -}}
    {{- range $other, $it := $classes -}}
      {{- if eq (toString $it.volumeGroup) (toString $class.volumeGroup) -}}
        {{- if and $it.share (has ($it.diskTag | default "") (list "" ($class.diskTag | default ""))) -}}
          {{- $sum = addf $sum (regexFind "[0-9.]+" $it.share) -}}
        {{- end -}}
        {{- if and (ne $other $name) $layout.pool (eq (toString ($it.layout).pool) (toString $layout.pool)) -}}
          {{- fail (printf "classes.%s.layout.pool is made of the share of class %s" $other $name) -}}
        {{- end -}}
      {{- end -}}
    {{- end -}}
    {{- if gt $sum 100.0 -}}
      {{- fail (printf "classes.%s.share: the shares of group %s add up to %v%%" $name $class.volumeGroup $sum) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Refuses the amounts that would stop every node's driver from starting. Takes a group's name and settings. */}}
{{- define "headroom.checkGroup" -}}
{{- $name := first . -}}
{{- $group := last . -}}
{{- if and $group.ephemeral (not $group.disks) -}}
  {{- fail (printf "volumeGroups.%s.ephemeral needs disks, of which the group is made anew" $name) -}}
{{- end -}}
{{- range $key, $given := pick $group "repairAfter" "scrubEvery" -}}
  {{- $unit := get (dict "s" 1 "m" 60 "h" 3600 "d" 86400) (regexFind "[smhd]" $given) -}}
  {{- if lt (mulf (regexFind "[0-9.]+" $given) $unit) 1.0 -}}
    {{- fail (printf "volumeGroups.%s.%s is less than a second; leave the key out for never" $name $key) -}}
  {{- end -}}
{{- end -}}
{{- if hasKey $group "backgroundRate" -}}
  {{- $given := toString $group.backgroundRate | lower -}}
  {{- $number := regexFind "[0-9.]+(e[+]?[0-9]+)?" $given -}}
  {{- $unit := regexFind "[kmgtpe]i?" (replace $number "" $given) -}}
  {{- /* Any larger unit is taken for a tebibyte, which is enough to compare. */ -}}
  {{- $bytes := get (dict "" 1 "k" 1e3 "ki" 1024 "m" 1e6 "mi" 1048576 "g" 1e9 "gi" 1073741824) $unit | default 1099511627776 -}}
  {{- if lt (mulf $number $bytes) 1048576.0 -}}
    {{- fail (printf "volumeGroups.%s.backgroundRate is in bytes a second, and at least 1Mi. Is a unit missing?" $name) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* The driver's configuration, as JSON. */}}
{{- define "headroom.config" -}}
{{- $classes := deepCopy .Values.classes -}}
{{- with .Values.volumeGroup -}}
  {{- $base := dict "volumeGroup" . "layout" (dict "type" "linear") -}}
  {{- $_ := set $classes "default" (mergeOverwrite $base (get $classes "default" | default dict)) -}}
{{- end -}}
{{- if not $classes -}}
  {{- fail "name a volume group of the nodes with --set volumeGroup=NAME, or set classes" -}}
{{- end -}}
{{- range $name, $class := $classes -}}
  {{- if not (and $class.volumeGroup $class.layout) -}}
    {{- fail (printf "classes.%s needs a volumeGroup and a layout" $name) -}}
  {{- end -}}
{{- end -}}
{{- $names := keys $classes | sortAlpha -}}
{{- $default := .Values.defaultClass | default (ternary "default" (first $names | default "") (hasKey $classes "default")) -}}
{{- /* Under `helm lint`, `fail` only warns, and the rest is rendered without a class. */ -}}
{{- if and $classes (not (hasKey $classes $default)) -}}
  {{- fail (printf "defaultClass: there is no class %q, only %s" $default (join ", " $names)) -}}
{{- end -}}
{{- include "headroom.checkShares" $classes -}}
{{- $config := dict "defaultClass" $default "classes" $classes -}}
{{- $used := dict -}}
{{- range $classes -}}
  {{- $_ := set $used (toString .volumeGroup) true -}}
{{- end -}}
{{- range $group, $settings := .Values.volumeGroups -}}
  {{- if not (hasKey $used $group) -}}
    {{- fail (printf "volumeGroups.%s: no class has it as its volumeGroup" $group) -}}
  {{- end -}}
  {{- include "headroom.checkGroup" (list $group $settings) -}}
  {{- $_ := set $config "volumeGroups" $.Values.volumeGroups -}}
{{- end -}}
{{- toPrettyJson $config -}}
{{- end }}

{{/* The settings of every StorageClass by its name, as JSON. */}}
{{- define "headroom.storageClasses" -}}
{{- $classes := (include "headroom.config" . | fromJson).classes -}}
{{- $all := dict -}}
{{- range $class, $_ := $classes -}}
  {{- $name := ternary "headroom" (regexReplaceAll "[^a-z0-9]+" (printf "headroom-%s" $class | lower) "-" | trimSuffix "-") (eq $class "default") -}}
  {{- if hasKey $all $name -}}
    {{- fail (printf "classes %s and %s would both have the StorageClass %s" (get $all $name).class $class $name) -}}
  {{- end -}}
  {{- $_ := set $all $name (dict "class" $class) -}}
{{- end -}}
{{- range $name, $given := .Values.storageClasses -}}
  {{- $settings := mergeOverwrite (get $all $name | default dict) $given -}}
  {{- if not (hasKey $classes ($settings.class | default "")) -}}
    {{- fail (printf "storageClasses.%s.class must be one of %s" $name (keys $classes | sortAlpha | join ", ")) -}}
  {{- end -}}
  {{- $_ := set $all $name $settings -}}
  {{- if eq (toString $settings.enabled) "false" -}}
    {{- $_ := unset $all $name -}}
  {{- end -}}
{{- end -}}
{{- toJson $all -}}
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
