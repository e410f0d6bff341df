{{/* What the pods have in common, and where they run. */}}

{{/* Takes selector, which is YAML, the workload's settings, and the chart's own annotations. */}}
{{- define "headroom.podMetadata" -}}
{{- $labels := fromYaml .selector -}}
{{- range $key, $value := .settings.podLabels -}}
  {{- if has $key (list "app.kubernetes.io/name" "app.kubernetes.io/component" "lvm.headroom.csi/pool") -}}
    {{- fail (printf "podLabels cannot set %s, by which the chart selects its pods" $key) -}}
  {{- end -}}
  {{- $_ := set $labels $key $value -}}
{{- end -}}
labels:
  {{- toYaml $labels | nindent 2 }}
{{- with mergeOverwrite (.annotations | default dict) (.settings.podAnnotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* A workload's `env` as further items of a list. Takes it, and then the names that the chart sets itself. */}}
{{- define "headroom.env" -}}
{{- $taken := rest . -}}
{{- range first . }}
{{- if has .name $taken }}
  {{- fail (printf "env cannot set %s, which is set already" .name) }}
{{- end }}
{{- $taken = append $taken .name }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes the root, and the pod's priorityClassName, nodeSelector, affinity and tolerations. */}}
{{- define "headroom.placement" -}}
{{- $settings := last . -}}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
priorityClassName: {{ $settings.priorityClassName | default "" | quote }}
nodeSelector: {{ toJson $settings.nodeSelector }}
affinity: {{ toJson $settings.affinity }}
tolerations: {{ toJson $settings.tolerations }}
{{- end }}

{{/* Narrows an affinity, in place, to the nodes that also meet one of some lists of expressions. Takes both. */}}
{{- define "headroom.narrow" -}}
{{- $affinity := first . -}}
{{- if not (has list (last .)) -}}
  {{- $nodes := $affinity.nodeAffinity | default dict -}}
  {{- $given := ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms -}}
  {{- $terms := list -}}
  {{- range $term := $given | default (list dict) -}}
    {{- if and $given (not $term.matchExpressions) (not $term.matchFields) -}}
      {{- /* An empty term matches no node, and would match some with our expressions. */ -}}
      {{- $terms = append $terms $term -}}
    {{- else -}}
      {{- range last $ -}}
        {{- $terms = append $terms (set (deepCopy $term) "matchExpressions" (concat ($term.matchExpressions | default list) .)) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
  {{- $_ := set $affinity "nodeAffinity" $nodes -}}
{{- end -}}
{{- end }}

{{/* Adds the drivers' pods to an affinity, in place. Takes it, and podAffinity or podAntiAffinity. */}}
{{- define "headroom.towardsDrivers" -}}
{{- $pods := get (first .) (last .) | default dict -}}
{{- $names := dict "key" "app.kubernetes.io/name" "operator" "In" "values" (list "headroom" "headroom-pool") -}}
{{- $drivers := dict "matchLabels" (dict "app.kubernetes.io/component" "node") "matchExpressions" (list $names) -}}
{{- $term := dict "labelSelector" $drivers "topologyKey" "kubernetes.io/hostname" -}}
{{- $key := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $_ := set $pods $key (append (get $pods $key | default list) $term) -}}
{{- $_ := set (first .) (last .) $pods -}}
{{- end }}

{{/* Takes the root and an entry of headroom.pools. */}}
{{- define "headroom.driverPlacement" -}}
{{- $values := (first .).Values -}}
{{- $pool := last . -}}
{{- $affinity := deepCopy ($values.node.affinity | default dict) -}}
{{- include "headroom.narrow" (list $affinity $pool.terms) -}}
{{- /*
When a node changes its pool, the new pod waits until the old one has gone. They would share a socket, and the old
registrar would remove the new one's as it ends. The top level has the term even with no pools, since the last may just have
been removed. A pod that only another's term keeps out is not tried again when that one goes, but minutes later.
*/ -}}
{{- include "headroom.towardsDrivers" (list $affinity "podAntiAffinity") -}}
{{- $all := ternary list (list (dict "operator" "Exists")) (eq (toString $values.node.tolerateAllTaints) "false") -}}
{{- include "headroom.placement" (list (first .) (dict
  "priorityClassName" $values.node.priorityClassName
  "nodeSelector" $pool.nodeSelector
  "affinity" $affinity
  "tolerations" ($pool.tolerations | default $all)
)) -}}
{{- end }}

{{/* For the controller and the resizer. Takes root, the workload's settings, and whether it needs a driver beside it. */}}
{{- define "headroom.helperPlacement" -}}
{{- $node := .root.Values.node -}}
{{- $affinity := deepCopy ($node.affinity | default dict) -}}
{{- $tolerations := concat ($node.tolerations | default list) (.settings.tolerations | default list) -}}
{{- $served := list -}}
{{- range (include "headroom.pools" .root | fromJson).all -}}
  {{- $tolerations = concat $tolerations (.tolerations | default list) -}}
  {{- $expressions := list -}}
  {{- range $key, $value := .nodeSelector -}}
    {{- if not (hasKey ($node.nodeSelector | default dict) $key) -}}
      {{- $expressions = append $expressions (dict "key" $key "operator" "In" "values" (list $value)) -}}
    {{- end -}}
  {{- end -}}
  {{- $served = append $served $expressions -}}
{{- end -}}
{{- if .besideDriver -}}
  {{- /* The first moves it when the pools change. The second also minds their tolerations. */ -}}
  {{- include "headroom.narrow" (list $affinity $served) -}}
  {{- include "headroom.towardsDrivers" (list $affinity "podAffinity") -}}
{{- end -}}
{{- /* A toleration without a key would keep the pod on a dead node. The first one that matches sets the time. */ -}}
{{- range $given := $tolerations -}}
  {{- if not $given.key -}}
    {{- range list "unreachable" "not-ready" -}}
      {{- $bounded := dict "key" (print "node.kubernetes.io/" .) "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 300 -}}
      {{- $tolerations = prepend $tolerations $bounded -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- include "headroom.placement" (list .root (dict
  "priorityClassName" (.settings.priorityClassName | default $node.priorityClassName)
  "nodeSelector" $node.nodeSelector
  "affinity" $affinity
  "tolerations" (uniq $tolerations | default list)
)) -}}
{{- end }}
