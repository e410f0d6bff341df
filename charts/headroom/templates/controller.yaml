{{- $settings := .Values.controller | default dict -}}
# Sends restores, clones and snapshots to the node that has their data. All that it does can be done twice,
# so it needs no election.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headroom.metadata" (list . "headroom-controller") | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "headroom.selector" "controller" | nindent 6 }}
  template:
    metadata:
      {{- include "headroom.podMetadata" (dict "selector" (include "headroom.selector" "controller") "settings" $settings) | nindent 6 }}
    spec:
      serviceAccountName: headroom-controller
      {{- include "headroom.helperPlacement" (dict "root" . "settings" $settings "besideDriver" false) | nindent 6 }}
      containers:
        - name: controller
          {{- include "headroom.image" . | nindent 10 }}
          args:
            - controller
            - --namespace={{ .Release.Namespace }}
            # Headroom's scheduler places all of a pod's claims together, so it gets the first word.
            - --steer={{ ternary "late" "ahead" .Values.scheduler.enabled }}
          {{- with $settings.env }}
          env:
            {{- include "headroom.env" (list .) | nindent 12 }}
          {{- end }}
          resources: {{ toJson ($settings.resources | default dict) }}
          {{- include "headroom.confined" . | nindent 10 }}
