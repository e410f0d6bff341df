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
      labels:
        {{- include "headroom.selector" "controller" | nindent 8 }}
    spec:
      serviceAccountName: headroom-controller
      {{- include "headroom.placement" (list . .Values.node) | nindent 6 }}
      containers:
        - name: controller
          {{- include "headroom.image" . | nindent 10 }}
          args:
            - controller
            - --namespace={{ .Release.Namespace }}
            # Headroom's scheduler places all of a pod's claims together, so it gets the first word.
            - --steer={{ ternary "late" "ahead" .Values.scheduler.enabled }}
          # `helm upgrade --reuse-values` brings no value that the installed chart lacked.
          resources: {{ toJson ((.Values.controller).resources | default dict) }}
          {{- include "headroom.confined" . | nindent 10 }}
