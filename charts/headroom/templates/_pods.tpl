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

{{/* Keeps a pod from the nodes that have a driver. Takes its affinity, and changes that in place. */}}
{{- define "headroom.awayFromDrivers" -}}
{{- $pods := .podAntiAffinity | default dict -}}
{{- $names := dict "key" "app.kubernetes.io/name" "operator" "In" "values" (list "headroom" "headroom-pool") -}}
{{- $drivers := dict "matchLabels" (dict "app.kubernetes.io/component" "node") "matchExpressions" (list $names) -}}
{{- $term := dict "labelSelector" $drivers "topologyKey" "kubernetes.io/hostname" -}}
{{- $key := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $_ := set $pods $key (append (get $pods $key | default list) $term) -}}
{{- $_ := set . "podAntiAffinity" $pods -}}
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
{{- include "headroom.awayFromDrivers" $affinity -}}
{{- $all := ternary list (list (dict "operator" "Exists")) (eq (toString $values.node.tolerateAllTaints) "false") -}}
{{- include "headroom.placement" (list (first .) (dict
  "priorityClassName" $values.node.priorityClassName
  "nodeSelector" $pool.nodeSelector
  "affinity" $affinity
  "tolerations" ($pool.tolerations | default $all)
)) -}}
{{- end }}

{{/* Where the drivers may run, unless the controller has a nodeSelector or an affinity of its own. Takes the root. */}}
{{- define "headroom.controllerPlacement" -}}
{{- $node := .Values.node -}}
{{- $settings := .Values.controller | default dict -}}
{{- $resizer := .Values.resizer | default dict -}}
{{- $where := ternary $node $settings (empty (or $settings.nodeSelector $settings.affinity)) -}}
{{- $affinity := deepCopy ($where.affinity | default dict) -}}
{{- $replicas := dict "matchLabels" (include "headroom.selector" "controller" | fromYaml) -}}
{{- $apart := dict "weight" 100 "podAffinityTerm" (dict "labelSelector" $replicas "topologyKey" "kubernetes.io/hostname") -}}
{{- $pods := $affinity.podAntiAffinity | default dict -}}
{{- $key := "preferredDuringSchedulingIgnoredDuringExecution" -}}
{{- $_ := set $affinity "podAntiAffinity" (set $pods $key (append (get $pods $key | default list) $apart)) -}}
{{- $tolerations := list -}}
{{- range concat (list $node $settings $resizer) (include "headroom.pools" . | fromJson).all -}}
  {{- $tolerations = concat $tolerations (.tolerations | default list) -}}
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
{{- include "headroom.placement" (list . (dict
  "priorityClassName" ($settings.priorityClassName | default $resizer.priorityClassName | default $node.priorityClassName)
  "nodeSelector" ($where.nodeSelector | default (dict "kubernetes.io/os" "linux"))
  "affinity" $affinity
  "tolerations" (uniq $tolerations | default list)
)) -}}
{{- end }}
