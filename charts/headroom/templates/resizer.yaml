{{- $settings := .Values.resizer | default dict -}}
# Volumes grow on their own node. The resizer only updates the objects, and needs a driver only to learn
# that, so it runs beside any one of them.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headroom.metadata" (list . "headroom-resizer") | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "headroom.selector" "resizer" | nindent 6 }}
  template:
    metadata:
      {{- include "headroom.podMetadata" (dict "selector" (include "headroom.selector" "resizer") "settings" $settings) | nindent 6 }}
    spec:
      serviceAccountName: headroom-resizer
      {{- include "headroom.helperPlacement" (dict "root" . "settings" $settings "besideDriver" true) | nindent 6 }}
      containers:
        - name: resizer
          {{- include "headroom.sidecar" (list . "resizer" $settings.resources) | nindent 10 }}
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            # Otherwise it watches every pod of the cluster.
            - --handle-volume-inuse-error=false
          {{- with $settings.env }}
          env:
            {{- include "headroom.env" (list .) | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: socket, mountPath: /csi, readOnly: true}
      volumes:
        - {name: socket, hostPath: {path: {{ include "headroom.socketDir" . | quote }}, type: DirectoryOrCreate}}
