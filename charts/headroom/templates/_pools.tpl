{{/*
Each kind of node, as JSON under `all`: the pools in order, and then the top level if it has classes. Each has
`pool`, which is empty for the top level, and `config`, `nodeSelector`, `terms`, `tolerations`, `location` and `resources`.
*/}}
{{- define "headroom.pools" -}}
{{- $node := .Values.node -}}
{{- $classes := deepCopy (.Values.classes | default dict) -}}
{{- with .Values.volumeGroup -}}
  {{- $base := dict "volumeGroup" . "layout" (dict "type" "linear") -}}
  {{- $_ := set $classes "default" (mergeOverwrite $base (get $classes "default" | default dict)) -}}
{{- end -}}
{{- $top := dict "classes" $classes "volumeGroups" .Values.volumeGroups "defaultClass" .Values.defaultClass -}}
{{- $pools := .Values.nodePools | default list -}}
{{- if gt (len $pools) 32 -}}
  {{- fail (printf "nodePools has %d pools, and may have 32" (len $pools)) -}}
{{- end -}}
{{- if $classes -}}
  {{- $pools = append $pools (set (pick $top "volumeGroups" "defaultClass") "name" "") -}}
{{- else if not $pools -}}
  {{- fail "name a volume group of the nodes with --set volumeGroup=NAME, or set classes or nodePools" -}}
{{- end -}}
{{- $all := list -}}
{{- $earlier := list -}}
{{- $inherited := dict -}}
{{- $named := list "" -}}
{{- range $pool := $pools -}}
  {{- $where := ternary "" (printf "nodePools.%s." $pool.name) (empty $pool.name) -}}
  {{- range $earlier -}}
    {{- if eq .name $pool.name -}}
      {{- fail (printf "nodePools has two pools named %s" .name) -}}
    {{- end -}}
  {{- end -}}
  {{- $config := include "headroom.config" (dict "top" $top "pool" $pool "where" $where) | fromJson -}}
  {{- if not (and $pool.name (hasKey $pool "volumeGroups")) -}}
    {{- $inherited = merge $inherited ($config.volumeGroups | default dict | deepCopy) -}}
  {{- end -}}
  {{- $named = concat $named (keys $config.classes) -}}
  {{- $selector := deepCopy ($node.nodeSelector | default dict) -}}
  {{- range $key, $value := $pool.nodeSelector -}}
    {{- if and (hasKey $selector $key) (ne (get $selector $key) $value) -}}
      {{- fail (printf "%snodeSelector matches no node, since node.nodeSelector asks for %s=%s" $where $key (get $selector $key)) -}}
    {{- end -}}
    {{- $_ := set $selector $key $value -}}
  {{- end -}}
  {{- $terms := include "headroom.outside" (dict "name" $pool.name "selector" $selector "earlier" $earlier) | fromJsonArray -}}
  {{- $entry := dict "pool" $pool.name "config" $config "nodeSelector" $selector "terms" $terms -}}
  {{- range $key := list "tolerations" "location" "resources" -}}
    {{- $_ := set $entry $key (get (ternary $pool $node (hasKey $pool $key)) $key) -}}
  {{- end -}}
  {{- include "headroom.checkLocation" (list (print (ternary $where "node." (hasKey $pool "location")) "location") $entry.location) -}}
  {{- $all = append $all $entry -}}
  {{- $earlier = append $earlier $pool -}}
{{- end -}}
{{- range $group, $_ := .Values.volumeGroups -}}
  {{- if not (hasKey $inherited $group) -}}
    {{- fail (printf "volumeGroups.%s: no class has it as its volumeGroup" $group) -}}
  {{- end -}}
{{- end -}}
{{- if not (has (.Values.defaultClass | default "") $named) -}}
  {{- fail (printf "defaultClass: there is no class %q in any pool" .Values.defaultClass) -}}
{{- end -}}
{{- toJson (dict "all" $all) -}}
{{- end }}

{{/* The driver's configuration, as JSON. Takes top, pool and where. Of what the pool inherits, only what suits its classes is kept. */}}
{{- define "headroom.config" -}}
{{- $pool := .pool -}}
{{- $classes := ternary $pool.classes .top.classes (hasKey $pool "classes") | default dict -}}
{{- if not $classes -}}
  {{- fail (printf "%sclasses: name at least one class" .where) -}}
{{- end -}}
{{- $where := print (ternary .where "" (hasKey $pool "classes")) "classes" -}}
{{- $used := dict -}}
{{- range $name, $class := $classes -}}
  {{- include "headroom.checkClass" (list (print $where "." $name) $class) -}}
  {{- $_ := set $used (toString $class.volumeGroup) true -}}
{{- end -}}
{{- include "headroom.checkShares" (list $where $classes) -}}
{{- $names := keys $classes | sortAlpha -}}
{{- $default := $pool.defaultClass -}}
{{- if and (not (hasKey $pool "defaultClass")) (hasKey $classes (.top.defaultClass | default "")) -}}
  {{- $default = .top.defaultClass -}}
{{- end -}}
{{- $default = $default | default (ternary "default" (first $names | default "") (hasKey $classes "default")) -}}
{{- /* Under `helm lint`, `fail` only warns, and the rest is rendered without a class. */ -}}
{{- if and $classes (not (hasKey $classes $default)) -}}
  {{- fail (printf "%sdefaultClass: there is no class %q, only %s" .where $default (join ", " $names)) -}}
{{- end -}}
{{- $own := and (not (empty $pool.name)) (hasKey $pool "volumeGroups") -}}
{{- $groups := dict -}}
{{- range $name, $group := ternary $pool.volumeGroups .top.volumeGroups $own -}}
  {{- if hasKey $used $name -}}
    {{- $_ := set $groups $name $group -}}
  {{- else if $own -}}
    {{- fail (printf "%svolumeGroups.%s: no class has it as its volumeGroup" $.where $name) -}}
  {{- end -}}
{{- end -}}
{{- include "headroom.checkGroups" (list (print (ternary .where "" $own) "volumeGroups") $groups) -}}
{{- $config := dict "defaultClass" $default "classes" $classes -}}
{{- with $groups -}}
  {{- $_ := set $config "volumeGroups" . -}}
{{- end -}}
{{- if gt (len (toPrettyJson $config)) 1000000 -}}
  {{- fail (printf "%sclasses and volumeGroups come to more than the megabyte that a ConfigMap holds" .where) -}}
{{- end -}}
{{- toJson $config -}}
{{- end }}

{{/*
The nodes of `selector` that no `earlier` pool has, as a JSON list of alternatives, each a list of expressions.
A node is outside a pool if any one label differs, so each pool multiplies the alternatives by its labels.
*/}}
{{- define "headroom.outside" -}}
{{- $who := ternary "the top-level classes" (print "nodePools." .name) (empty .name) -}}
{{- $terms := list dict -}}
{{- range $pool := .earlier -}}
  {{- $open := dict -}}
  {{- $disjoint := false -}}
  {{- range $key, $value := $pool.nodeSelector -}}
    {{- if not (hasKey $.selector $key) -}}
      {{- $_ := set $open $key $value -}}
    {{- else if ne (get $.selector $key) $value -}}
      {{- $disjoint = true -}}
    {{- end -}}
  {{- end -}}
  {{- if not $disjoint -}}
    {{- if not $open -}}
      {{- fail (printf "no node is left for %s: pool %s comes earlier, and takes them all" $who $pool.name) -}}
    {{- end -}}
    {{- $next := dict -}}
    {{- range $term := $terms -}}
      {{- $ways := list -}}
      {{- range $key, $value := $open -}}
        {{- $values := append (get $term $key | default list) $value | uniq | sortAlpha -}}
        {{- $ways = append $ways (set (deepCopy $term) $key $values) -}}
      {{- end -}}
      {{- /* A term that shuts the pool out already needs nothing more. */ -}}
      {{- range ternary (list $term) $ways (has $term $ways) -}}
        {{- $_ := set $next (toJson .) . -}}
      {{- end -}}
    {{- end -}}
    {{- if gt (len $next) 64 -}}
      {{- fail (printf "%s would need more than 64 terms of node affinity to keep out of the earlier pools. Select the pools by fewer labels, best by one" $who) -}}
    {{- end -}}
    {{- $terms = list -}}
    {{- range $next -}}
      {{- $terms = append $terms . -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $expressed := list -}}
{{- range $terms -}}
  {{- $expressions := list -}}
  {{- range $key, $values := . -}}
    {{- $expressions = append $expressions (dict "key" $key "operator" "NotIn" "values" $values) -}}
  {{- end -}}
  {{- $expressed = append $expressed $expressions -}}
{{- end -}}
{{- toJson $expressed -}}
{{- end }}

{{/* The name of a pool's DaemonSet and ConfigMap. Takes its name, and the object's name for the top level. */}}
{{- define "headroom.poolName" -}}
{{ ternary (last .) (print "headroom-node-" (first .)) (empty (first .)) }}
{{- end }}

{{/*
The labels of a pool's pods. The top level's selector cannot be changed, and must not match them. So they have
another name, and `component=node` still finds every driver.
*/}}
{{- define "headroom.poolSelector" -}}
{{- if . -}}
app.kubernetes.io/name: headroom-pool
app.kubernetes.io/component: node
lvm.headroom.csi/pool: {{ quote . }}
{{- else -}}
{{ include "headroom.selector" "node" }}
{{- end -}}
{{- end }}
