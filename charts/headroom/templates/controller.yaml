{{- $settings := .Values.controller | default dict -}}
{{- $resizer := .Values.resizer | default dict -}}
{{- $pod := dict -}}
{{- range $key := list "podLabels" "podAnnotations" -}}
  {{- $_ := set $pod $key (merge dict (get $settings $key | default dict) (get $resizer $key | default dict)) -}}
{{- end -}}
# Every replica serves CSI to the sidecars of its own pod. Each kind of sidecar elects the one that acts.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headroom.metadata" (list . "headroom-controller") | nindent 2 }}
spec:
  replicas: {{ ternary $settings.replicas 2 (hasKey $settings "replicas") }}
  selector:
    matchLabels:
      {{- include "headroom.selector" "controller" | nindent 6 }}
  template:
    metadata:
      {{- include "headroom.podMetadata" (dict
        "selector" (include "headroom.selector" "controller")
        "settings" $pod
        "annotations" (dict "kubectl.kubernetes.io/default-container" "controller")
      ) | nindent 6 }}
    spec:
      serviceAccountName: headroom-controller
      # The group by which the sidecars may use the socket.
      securityContext: {fsGroup: 65534}
      {{- include "headroom.controllerPlacement" . | nindent 6 }}
      containers:
        - name: controller
          {{- include "headroom.image" . | nindent 10 }}
          args:
            - controller
            - --endpoint=unix:///csi/csi.sock
            - --namespace={{ .Release.Namespace }}
            # Headroom's scheduler places all of a pod's claims together, so it gets the first word.
            - --steer={{ ternary "late" "ahead" .Values.scheduler.enabled }}
          env:
            - &podName {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            {{- include "headroom.env" (list $settings.env "POD_NAME" "POD_UID") | nindent 12 }}
          {{- include "headroom.probes" . | nindent 10 }}
          ports:
            - {name: health, containerPort: 9808}
          resources: {{ toJson ($settings.resources | default dict) }}
          {{- include "headroom.confined" . | nindent 10 }}
          volumeMounts:
            - &socket {name: socket, mountPath: /csi}
        # Each sidecar has more threads than the 32 calls that one node can keep waiting.
        - name: provisioner
          {{- include "headroom.sidecar" (list . "provisioner") | nindent 10 }}
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --strict-topology
            - --immediate-topology=false
            # The controller finds a volume's claim, and so its pod, by these.
            - --extra-create-metadata
            - --enable-capacity
            # The Deployment owns the published capacity, so that it outlives a replica and goes with the release.
            - --capacity-ownerref-level=2
            # It learns of a wipe's end, a snapshot or growth only by asking. Only a change is written.
            - --capacity-poll-interval=5s
            - --capacity-threads=32
            - --kube-api-capacity-qps=100
            - --kube-api-capacity-burst=200
            # Calls of a burst queue for their volume group, and a restore waits for its copy.
            - --timeout=2m
            - --worker-threads=256
            - --retry-interval-max=30s
            - --kube-api-qps=200
            - --kube-api-burst=400
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - *podName
          volumeMounts: [*socket]
        - name: resizer
          {{- include "headroom.sidecar" (list . "resizer" $resizer.resources) | nindent 10 }}
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            # Otherwise it watches every pod of the cluster.
            - --handle-volume-inuse-error=false
            - --timeout=2m
            - --workers=128
            # It learns that there is room by asking again.
            - --retry-interval-max=30s
            - --kube-api-qps=50
            - --kube-api-burst=100
          {{- with $resizer.env }}
          env:
            {{- include "headroom.env" (list .) | nindent 12 }}
          {{- end }}
          volumeMounts: [*socket]
        {{- if include "headroom.snapshots" . }}
        - name: snapshotter
          {{- include "headroom.sidecar" (list . "snapshotter") | nindent 10 }}
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --worker-threads=128
            # It learns that a copy is whole by asking again.
            - --retry-interval-max=15s
            - --kube-api-qps=50
            - --kube-api-burst=100
            # The driver takes no groups of snapshots, and its account may not watch them.
            - --feature-gates=CSIVolumeGroupSnapshot=false
          volumeMounts: [*socket]
        {{- end }}
        {{- include "headroom.livenessSidecar" . | nindent 8 }}
      volumes:
        - {name: socket, emptyDir: {}}
