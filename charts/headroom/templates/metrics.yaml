{{/* Takes the root, the name, and the object's entry under `metrics`. */}}
{{- define "headroom.metricsMetadata" -}}
{{- if not (first .).Values.metrics.enabled -}}
  {{- fail "metrics.podMonitor, metrics.alerts and metrics.dashboard need metrics.enabled" -}}
{{- end -}}
metadata:
  {{- include "headroom.metadata" (initial .) | nindent 2 }}
  {{- with (last .).labels }}
  {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- if .Values.metrics.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "headroom.metricsMetadata" (list . "headroom" .Values.metrics.podMonitor) }}
spec:
  selector:
    {{- if not .Values.nodePools }}
    matchLabels:
      app.kubernetes.io/name: headroom
    {{- end }}
    matchExpressions:
      {{- if .Values.nodePools }}
      - {key: app.kubernetes.io/name, operator: In, values: [headroom, headroom-pool]}
      {{- end }}
      - {key: app.kubernetes.io/component, operator: In, values: [node, scheduler]}
  podMetricsEndpoints:
    - port: metrics
      # A volume's `namespace` is its claim's, not the driver's.
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}

{{- if .Values.metrics.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "headroom.metricsMetadata" (list . "headroom" .Values.metrics.alerts) }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "headroom.metricsMetadata" (list . "headroom-dashboard" .Values.metrics.dashboard) }}
data:
  headroom.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
