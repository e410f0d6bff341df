{{/* Whether each class is encrypted, by its name and over all pools, as JSON. */}}
{{- define "headroom.classes" -}}
{{- $encrypted := dict -}}
{{- $seenIn := dict -}}
{{- range (include "headroom.pools" . | fromJson).all -}}
  {{- $here := ternary "the top level" (print "pool " .pool) (empty .pool) -}}
  {{- range $name, $class := .config.classes -}}
    {{- $is := not (empty $class.encrypted) -}}
    {{- if and (hasKey $encrypted $name) (ne (get $encrypted $name) $is) -}}
      {{- fail (printf "%s and %s disagree on whether class %s is encrypted, and it has one StorageClass. Give the two different names" (get $seenIn $name) $here $name) -}}
    {{- end -}}
    {{- $_ := set $encrypted $name $is -}}
    {{- $_ := set $seenIn $name $here -}}
  {{- end -}}
{{- end -}}
{{- toJson $encrypted -}}
{{- end }}

{{/* The settings of every StorageClass by its name, as JSON. Those of encrypted classes have a whole `secret`. */}}
{{- define "headroom.storageClasses" -}}
{{- $encrypted := include "headroom.classes" . | fromJson -}}
{{- $all := dict -}}
{{- range $class, $_ := $encrypted -}}
  {{- $name := ternary "headroom" (regexReplaceAll "[^a-z0-9]+" (printf "headroom-%s" $class | lower) "-" | trimSuffix "-") (eq $class "default") -}}
  {{- if hasKey $all $name -}}
    {{- fail (printf "classes %s and %s would both have the StorageClass %s" (get $all $name).class $class $name) -}}
  {{- end -}}
  {{- $_ := set $all $name (dict "class" $class) -}}
{{- end -}}
{{- range $name, $given := .Values.storageClasses -}}
  {{- $settings := mergeOverwrite (get $all $name | default dict) (deepCopy $given) -}}
  {{- if not (hasKey $encrypted ($settings.class | default "")) -}}
    {{- fail (printf "storageClasses.%s.class must be one of %s" $name (keys $encrypted | sortAlpha | join ", ")) -}}
  {{- end -}}
  {{- $_ := set $all $name $settings -}}
  {{- if eq (toString $settings.enabled) "false" -}}
    {{- $_ := unset $all $name -}}
  {{- end -}}
{{- end -}}
{{- range $name, $settings := $all -}}
  {{- if get $encrypted (toString .class) -}}
    {{- $_ := set . "secret" (merge (.secret | default dict) (dict "name" $name "namespace" $.Release.Namespace)) -}}
  {{- else if .secret -}}
    {{- fail (printf "storageClasses.%s has a secret, but class %s is not encrypted" $name .class) -}}
  {{- end -}}
  {{- range $key, $given := pick . "readBPS" "writeBPS" -}}
    {{- $bytes := include "headroom.bytes" $given | float64 -}}
    {{- if or (lt $bytes 4096.0) (gt $bytes 1125899906842624.0) -}}
      {{- fail (printf "storageClasses.%s.%s is in bytes a second, from 4Ki to 1Pi. Is a unit missing?" $name $key) -}}
    {{- end -}}
  {{- end -}}
  {{- range .allowedTopologies -}}
    {{- range .matchLabelExpressions -}}
      {{- if ne .key "lvm.headroom.csi/node" -}}
        {{- fail (printf "storageClasses.%s.allowedTopologies can only use the key lvm.headroom.csi/node, since the provisioner makes no volume for another. To choose nodes by %s, give the class to a node pool" $name .key) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson $all -}}
{{- end }}

{{/* Takes a StorageClass's settings. */}}
{{- define "headroom.parameters" -}}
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
{{- with .secret }}
# A node whose driver does not have this configuration yet then refuses the claim.
encrypted: "true"
csi.storage.k8s.io/node-stage-secret-name: {{ toJson .name }}
csi.storage.k8s.io/node-stage-secret-namespace: {{ toJson .namespace }}
{{- end }}
{{- end }}

{{/* The API server would refuse such a change only when half of the upgrade is done. Takes the root. */}}
{{- define "headroom.checkUnchanged" -}}
{{- $changes := list -}}
{{- $names := list -}}
{{- range $name, $settings := include "headroom.storageClasses" . | fromJson -}}
  {{- $live := lookup "storage.k8s.io/v1" "StorageClass" "" $name -}}
  {{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live) $.Release.Name -}}
    {{- $old := set ($live.parameters | default dict) "reclaimPolicy" $live.reclaimPolicy -}}
    {{- $new := set (include "headroom.parameters" . | fromYaml) "reclaimPolicy" (.reclaimPolicy | default "Delete") -}}
    {{- range $key := keys $old $new | uniq | sortAlpha -}}
      {{- if or (ne (hasKey $old $key) (hasKey $new $key)) (ne (get $old $key) (get $new $key)) -}}
        {{- $changes = append $changes (printf "%s of %s from %q to %q" $key $name (get $old $key) (get $new $key)) -}}
        {{- $names = append $names $name -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if $changes -}}
  {{- fail (printf "Kubernetes cannot change %s. Nothing was changed. Run `kubectl delete storageclass %s` and upgrade again, or add a StorageClass of another name. Existing volumes keep their data and their old settings" (join ", " $changes) (uniq $names | join " ")) -}}
{{- end -}}
{{- end }}
