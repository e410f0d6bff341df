{{/*
What the driver would refuse at its start, and values.schema.json cannot say. Each check takes a value and `where`,
its name in the message. tests/cluster/test_chart_limits.py compares them with the driver's own.
*/}}

{{/* The bytes of a size that has passed the schema, as a float. */}}
{{- define "headroom.bytes" -}}
{{- $given := toString . | lower -}}
{{- $number := regexFind "[0-9.]+(e[+]?[0-9]+)?" $given -}}
{{- $unit := regexFind "[kmgtpe]i?" (replace $number "" $given) -}}
{{- $bytes := float64 $number -}}
{{- range until (get (dict "" 0 "k" 1 "m" 2 "g" 3 "t" 4 "p" 5 "e" 6) (trimSuffix "i" $unit)) -}}
  {{- $bytes = mulf $bytes (ternary 1024 1000 (hasSuffix "i" $unit)) -}}
{{- end -}}
{{- $bytes -}}
{{- end }}

{{/* Takes where, the settings, and the keys that hold sizes. */}}
{{- define "headroom.checkSizes" -}}
{{- range $key := slice . 2 -}}
  {{- $given := get (index $ 1) $key | toString -}}
  {{- if and $given (not (contains "%" $given)) (ge (include "headroom.bytes" $given | float64) 9223372036854775808.0) -}}
    {{- fail (printf "%s.%s must be below 8Ei" (first $) $key) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "headroom.checkDurations" -}}
{{- range $key, $given := pick (last .) "repairAfter" "scrubEvery" "trimEvery" -}}
  {{- $unit := get (dict "s" 1 "m" 60 "h" 3600 "d" 86400) (regexFind "[smhd]" $given) -}}
  {{- if lt (mulf (regexFind "[0-9.]+" $given) $unit) 1.0 -}}
    {{- fail (printf "%s.%s is less than a second; leave the key out for never" (first $) $key) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* The schema's bounds do not hold a number in quotes. Takes where, the settings, a key, and its two bounds. */}}
{{- define "headroom.checkRange" -}}
{{- $key := index . 2 -}}
{{- if hasKey (index . 1) $key -}}
  {{- $number := get (index . 1) $key | toString | trimAll " %" | float64 -}}
  {{- if or (eq $number 0.0) (lt $number (float64 (index . 3))) (gt $number (float64 (last .))) -}}
    {{- $least := ternary "above 0" (print "at least " (index . 3)) (eq (index . 3) 0) -}}
    {{- fail (printf "%s.%s must be %s and at most %d" (first .) $key $least (last .)) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "headroom.checkLayout" -}}
{{- $where := first . -}}
{{- $layout := last . -}}
{{- $most := get (dict "striped" 128 "raid10" 32 "raid5" 63 "raid6" 62) (toString $layout.type) -}}
{{- include "headroom.checkRange" (list $where $layout "stripes" (ternary 3 2 (eq (toString $layout.type) "raid6")) $most) -}}
{{- include "headroom.checkRange" (list $where $layout "copies" 2 10) -}}
{{- include "headroom.checkRange" (list $where $layout "overprovision" 1 1000) -}}
{{- include "headroom.checkRange" (list $where $layout "threshold" 0 100) -}}
{{- include "headroom.checkSizes" (list $where $layout "size") -}}
{{- if and (hasKey $layout "size") (eq (include "headroom.bytes" $layout.size) "0") -}}
  {{- fail (printf "%s.size must be above zero" $where) -}}
{{- end -}}
{{- if hasKey $layout "stripeSize" -}}
  {{- $bytes := include "headroom.bytes" $layout.stripeSize | float64 | ceil -}}
  {{- $power := 4096.0 -}}
  {{- range until 18 -}}
    {{- $power = ternary (mulf $power 2) $power (lt $power $bytes) -}}
  {{- end -}}
  {{- /* A float would round further digits away. */ -}}
  {{- if or (ne $bytes $power) (regexMatch "[0-9.]{15}" (toString $layout.stripeSize)) -}}
    {{- fail (printf "%s.stripeSize must be a power of two from 4Ki to 1Gi" $where) -}}
  {{- end -}}
{{- end -}}
{{- with $layout.backing -}}
  {{- include "headroom.checkLayout" (list (print $where ".backing") .) -}}
{{- end -}}
{{- end }}

{{- define "headroom.checkClass" -}}
{{- $where := first . -}}
{{- $class := last . -}}
{{- $layout := $class.layout | default dict -}}
{{- if not (and $class.volumeGroup $layout) -}}
  {{- fail (printf "%s needs a volumeGroup and a layout" $where) -}}
{{- end -}}
{{- if and $class.share $layout.size -}}
  {{- fail (printf "%s: share and layout.size exclude each other" $where) -}}
{{- end -}}
{{- if and $layout.backing (not $class.share) (not $layout.size) -}}
  {{- fail (printf "%s.layout.backing needs a share or a size" $where) -}}
{{- end -}}
{{- if and $class.share (eq (regexFind "[0-9.]+" $class.share | float64) 0.0) -}}
  {{- fail (printf "%s.share must be above 0%%" $where) -}}
{{- end -}}
{{- include "headroom.checkLayout" (list (print $where ".layout") $layout) -}}
{{- include "headroom.checkRange" (list $where $class "maxVolumes" 1 1000000) -}}
{{- include "headroom.checkSizes" (list $where $class "spare" "quota") -}}
{{- include "headroom.checkDurations" . -}}
{{- end }}

{{/* Takes where, and all the classes of a node. */}}
{{- define "headroom.checkShares" -}}
{{- $where := first . -}}
{{- $classes := last . -}}
{{- range $name, $class := $classes -}}
  {{- if $class.share -}}
    {{- $pool := ($class.layout).pool -}}
    {{- $sum := 0.0 -}}
    {{- range $other, $it := $classes -}}
      {{- if eq (toString $it.volumeGroup) (toString $class.volumeGroup) -}}
        {{- if and $it.share (has ($it.diskTag | default "") (list "" ($class.diskTag | default ""))) -}}
          {{- $sum = addf $sum (regexFind "[0-9.]+" $it.share) -}}
        {{- end -}}
        {{- if and (ne $other $name) $pool (eq (toString ($it.layout).pool) (toString $pool)) -}}
          {{- fail (printf "%s.%s.layout.pool is made of the share of class %s" $where $other $name) -}}
        {{- end -}}
      {{- end -}}
    {{- end -}}
    {{- if gt $sum 100.0 -}}
      {{- fail (printf "%s.%s.share: the shares of group %s add up to %v%%" $where $name $class.volumeGroup $sum) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "headroom.checkPattern" -}}
{{- range $mistake, $problem := dict
  `[\p{Z}\p{C}]` "has a space or a control character; give each disk as an item of its own"
  `,/` "has a comma between paths; give each disk as an item of its own"
  `/\.\.?(/|$)|//|/$` "has an empty, `.` or `..` part"
  `\*\*` "has `**`; name each directory, as in /dev/disk/by-id/nvme-*"
  `\[[^]/]*(/|$)|\[!?]` "has a `[` that is empty or not closed"
  `\[\^` "has `[^`; write `[!` for the characters that must not match"
-}}
  {{- if regexMatch $mistake (last $) -}}
    {{- fail (printf "%s: %q %s" (first $) (last $) $problem) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Takes where, and all the groups of a node. */}}
{{- define "headroom.checkGroups" -}}
{{- $owners := dict -}}
{{- range $name, $group := last . -}}
  {{- $where := printf "%s.%s" (first $) $name -}}
  {{- if and $group.ephemeral (not $group.disks) -}}
    {{- fail (printf "%s.ephemeral needs disks, of which the group is made anew" $where) -}}
  {{- end -}}
  {{- include "headroom.checkDurations" (list $where $group) -}}
  {{- include "headroom.checkSizes" (list $where $group "backgroundRate") -}}
  {{- if and (hasKey $group "backgroundRate") (lt (include "headroom.bytes" $group.backgroundRate | float64) 1048576.0) -}}
    {{- fail (printf "%s.backgroundRate is in bytes a second, and at least 1Mi. Is a unit missing?" $where) -}}
  {{- end -}}
  {{- range $index, $pattern := $group.standby -}}
    {{- include "headroom.checkPattern" (list (printf "%s.standby[%d]" $where $index) $pattern) -}}
  {{- end -}}
  {{- range $index, $pattern := $group.disks -}}
    {{- if kindIs "map" $pattern -}}
      {{- $pattern = $pattern.match -}}
    {{- end -}}
    {{- include "headroom.checkPattern" (list (printf "%s.disks[%d]" $where $index) $pattern) -}}
    {{- if ne (get $owners $pattern | default $name) $name -}}
      {{- fail (printf "%s.disks[%d]: %q is also a disk of group %s" $where $index $pattern (get $owners $pattern)) -}}
    {{- end -}}
    {{- $_ := set $owners $pattern $name -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "headroom.checkLocation" -}}
{{- if gt (len (replace "$(NODE_NAME)" (repeat 63 "n") (last .))) 253 -}}
  {{- fail (printf "%s may have 253 characters, of which $(NODE_NAME) counts as 63" (first .)) -}}
{{- end -}}
{{- end }}
