{{- $kubelet := include "headroom.kubeletDir" . -}}
{{- $udevRule := ne (toString .Values.host.udevRule) "false" -}}
{{- $strategy := .Values.node.updateStrategy | default dict -}}
{{- range $pool := (include "headroom.pools" . | fromJson).all }}
{{- with $ }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "headroom.metadata" (list . (include "headroom.poolName" (list $pool.pool "headroom-node"))) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "headroom.poolSelector" $pool.pool | nindent 6 }}
  updateStrategy:
    type: {{ $strategy.type | default "RollingUpdate" }}
    {{- if ne (toString $strategy.type) "OnDelete" }}
    # No surge: one process at a time serves a volume group.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ ($strategy.rollingUpdate).maxUnavailable | default .Values.node.maxUnavailable | default 1 | toJson }}}
    {{- end }}
  template:
    metadata:
      {{- /* The driver reads its configuration once, so a change must replace the pods. */}}
      {{- include "headroom.podMetadata" (dict
        "selector" (include "headroom.poolSelector" $pool.pool)
        "settings" .Values.node
        "annotations" (dict "kubectl.kubernetes.io/default-container" "driver" "checksum/config" (toPrettyJson $pool.config | sha256sum))
      ) | nindent 6 }}
    spec:
      serviceAccountName: headroom-node
      # The driver gives running calls two minutes, and its jobs ten seconds.
      terminationGracePeriodSeconds: 140
      {{- include "headroom.driverPlacement" (list . $pool) | nindent 6 }}
      {{- if $udevRule }}
      initContainers:
        - name: udev-rule
          {{- include "headroom.image" . | nindent 10 }}
          args:
            - udev-rule
            - --install=/rules
            {{- if not .Values.host.udevRulesDir }}
            - --also=/host/etc/udev/rules.d
            {{- end }}
          resources: {{ toJson ($pool.resources | default dict) }}
          # It writes to /sys, so that udev applies the rule to the volumes that exist.
          securityContext: {privileged: true, runAsUser: 0}
          volumeMounts:
            - {name: udev-rules, mountPath: /rules}
            # containerd 1.6 makes the container's own read-only.
            - {name: sys, mountPath: /sys}
            {{- if not .Values.host.udevRulesDir }}
            - {name: etc, mountPath: /host/etc}
            {{- end }}
            - {name: udev, mountPath: /run/udev, readOnly: true}
      {{- end }}
      containers:
        - name: driver
          {{- include "headroom.image" . | nindent 10 }}
          args:
            - serve
            - --config=/config/headroom.json
            - --endpoint=unix:///csi/csi.sock
            - --node-id=$(NODE_NAME)
            - --log-format={{ .Values.node.logFormat | default "text" }}
            {{- with $pool.location }}
            - --location={{ . }}
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --metrics-address=[$(POD_IP)]:{{ .Values.metrics.port }}
            {{- end }}
            - --report-namespace={{ .Release.Namespace }}
            - --peer-address=[$(POD_IP)]:{{ include "headroom.peerPort" . }}
            - --advertise-health
            # The provisioner refuses a restore that asks for less than its snapshot's size.
            - --snapshot-size=requested
            {{- range .Values.node.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            # For the operator's commands, run with `kubectl exec`.
            - {name: HEADROOM_CONFIG, value: /config/headroom.json}
            - {name: HEADROOM_NODE_ID, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- with .Values.node.ioCgroup }}
            - {name: HEADROOM_IO_CGROUP, value: {{ toJson . }}}
            {{- end }}
            {{- include "headroom.env" (list .Values.node.env
              "NODE_NAME" "POD_NAME" "POD_UID" "POD_IP" "HEADROOM_CONFIG" "HEADROOM_NODE_ID" "HEADROOM_STATE_DIR"
              (ternary "" "HEADROOM_IO_CGROUP" (empty .Values.node.ioCgroup))
            ) | nindent 12 }}
          ports:
            - {name: health, containerPort: 9808}
            - {name: peer, containerPort: {{ include "headroom.peerPort" . }}}
            {{- if .Values.metrics.enabled }}
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
            {{- end }}
          {{- include "headroom.probes" . | nindent 10 }}
          resources: {{ toJson ($pool.resources | default dict) }}
          securityContext: {privileged: true, runAsUser: 0}
          volumeMounts:
            - &socket {name: socket, mountPath: /csi}
            - {name: config, mountPath: /config, readOnly: true}
            # The kubelet names staging and target paths as it sees them, and must see what is mounted there.
            - {name: pods, mountPath: {{ print $kubelet "/pods" | quote }}, mountPropagation: Bidirectional}
            - {name: staging, mountPath: {{ print $kubelet "/plugins/kubernetes.io/csi" | quote }}, mountPropagation: Bidirectional}
            # A container's own /dev is a copy, in which no later device would appear.
            - {name: dev, mountPath: /dev}
            # The host's filters, devices file and metadata backups; its locks; and its record of which disks are LVM's.
            - {name: lvm-config, mountPath: /etc/lvm}
            - {name: lvm-locks, mountPath: {{ .Values.host.lvmLockDir | quote }}}
            - {name: lvm-run, mountPath: /run/lvm}
            # The lock by which only one driver serves a volume group, and the pipe by which a command wakes it.
            - {name: locks, mountPath: /run/lock/headroom}
            # The record by which a group whose disks are all away is not made anew, and a replaced disk is not used.
            - {name: state, mountPath: /var/lib/headroom}
            - {name: udev, mountPath: /run/udev, readOnly: true}
            # The host's name and machine ID, of which LVM makes its system ID.
            - {name: init, mountPath: /host/init, readOnly: true}
            # For the ceilings on I/O, which are set on the parent of all pods.
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            # LVM loads dm-raid, dm-mirror and the like when it first needs them.
            - {name: modules, mountPath: /lib/modules, readOnly: true}
        - name: registrar
          {{- include "headroom.sidecar" (list . "registrar") | nindent 10 }}
          args:
            - --csi-address=/csi/csi.sock
            - {{ printf "--kubelet-registration-path=%s/csi.sock" (include "headroom.socketDir" .) | quote }}
            - --timeout=30s
          volumeMounts:
            - *socket
            - {name: registration, mountPath: /registration}
        {{- include "headroom.livenessSidecar" . | nindent 8 }}
      volumes:
        - {name: config, configMap: {name: {{ include "headroom.poolName" (list $pool.pool "headroom") }}}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: modules, hostPath: {path: {{ .Values.host.modulesDir | quote }}}}
        - {name: init, hostPath: {path: /proc/1, type: Directory}}
        {{- if $udevRule }}
        - {name: udev-rules, hostPath: {path: {{ .Values.host.udevRulesDir | default "/run/udev/rules.d" | quote }}, type: DirectoryOrCreate}}
        {{- if not .Values.host.udevRulesDir }}
        # Not the rules' own directory: where that is missing and cannot be made, the pod would not start.
        - {name: etc, hostPath: {path: /etc, type: Directory}}
        {{- end }}
        {{- end }}
        # These two must exist, so that a wrong kubeletDir stops the pod and says why.
        - {name: pods, hostPath: {path: {{ print $kubelet "/pods" | quote }}, type: Directory}}
        - {name: registration, hostPath: {path: {{ print $kubelet "/plugins_registry" | quote }}, type: Directory}}
        {{- range $name, $path := dict
          "socket" (include "headroom.socketDir" .)
          "staging" (print $kubelet "/plugins/kubernetes.io/csi")
          "lvm-config" .Values.host.lvmConfigDir
          "lvm-locks" .Values.host.lvmLockDir
          "lvm-run" "/run/lvm"
          "locks" "/run/lock/headroom"
          "state" .Values.host.stateDir
          "udev" "/run/udev"
        }}
        - {name: {{ $name }}, hostPath: {path: {{ $path | quote }}, type: DirectoryOrCreate}}
        {{- end }}
{{- end }}
{{- end }}
