# A volume group that exists on the nodes, or is in `volumeGroups`. It becomes the linear class `default`, with
# the StorageClass `headroom`. Settings under `classes.default` are laid over it.
volumeGroup: ""

# What the driver does for a group on each node. Every key is optional. See docs/disks.md and docs/repairs.md.
volumeGroups: {}
  # data:
  #   # Make and extend the group from the blank disks that match.
  #   disks:
  #     - /dev/disk/by-id/ata-ST8000*
  #     # These get an LVM tag, which a class's `diskTag` can name.
  #     - {match: /dev/disk/by-id/nvme-SAMSUNG_MZQL2*, tag: fast}
  #   # For disks that come back blank after a stop: the group is then made anew.
  #   ephemeral: false
  #   # Blank disks that are kept for a repair, and how long a disk is missing before one replaces it.
  #   standby: [/dev/disk/by-id/nvme-INTEL_SSDPF2*]
  #   repairAfter: 10m
  #   # How often each RAID volume's legs are compared.
  #   scrubEvery: 30d
  #   # Bytes a second, at least 1Mi, for wipes, copies, syncs, scrubs and moves together.
  #   backgroundRate: 100Mi

# The driver's classes, as in docs/configuration.md. Each gets a StorageClass, `headroom-NAME`.
classes: {}
  # safe:
  #   volumeGroup: data
  #   share: 50%
  #   layout: {type: raid1, copies: 2}
  #   # LUKS2, with the passphrase from a Secret. See docs/encryption.md.
  #   encrypted: true

# For StorageClasses that name no class. If empty: `default`, or else the first class by name.
defaultClass: ""

# Nodes with other disks or classes. A node takes the first pool that matches, or else the settings above. See docs/chart.md.
nodePools: []
  # - name: small
  #   nodeSelector: {disks: one}
  #   # Each of these replaces the top-level value, as `defaultClass` does.
  #   volumeGroups: {data: {disks: [/dev/disk/by-partlabel/headroom]}}
  #   classes: {safe: {volumeGroup: data, layout: {type: linear}}}
  #   # And each of these replaces the one under `node`.
  #   tolerations: [{key: edge, operator: Exists}]
  #   location: $(NODE_NAME).edge.example
  #   resources: {requests: {cpu: 10m, memory: 100Mi}}

# By name: changes to the StorageClasses above, and further ones. docs/chart.md lists the keys.
storageClasses: {}
  # headroom-safe: {default: true, reclaimPolicy: Retain}
  # headroom-safe-xfs: {class: safe, fsType: xfs}
  # headroom-safe-slow: {class: safe, writeBPS: 50Mi, writeIOPS: 500, rootMode: "0770"}
  # headroom-safe-own-key: {class: safe, secret: {name: "${pvc.name}", namespace: "${pvc.namespace}"}}

image:
  repository: headroom-csi
  # If empty: the chart's appVersion.
  tag: ""
  # For every image of the chart.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where things are on the nodes.
host:
  kubeletDir: /var/lib/kubelet
  lvmConfigDir: /etc/lvm
  # The `locking_dir` of the nodes' lvm.conf.
  lvmLockDir: /run/lock/lvm
  modulesDir: /lib/modules
  # For the driver's record of each group, and of the disks that have left it. It must outlive a reboot.
  stateDir: /var/lib/headroom
  # Each driver's pod installs the udev rule that keeps the node from reading tenants' data. See docs/hosts.md.
  udevRule: true
  # If empty: /run/udev/rules.d, and also /etc/udev/rules.d where that can be written.
  udevRulesDir: ""

# The driver's pods.
node:
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  # If you list any, the driver tolerates only those. The controller gets them too.
  tolerations: []
  # If you list none, the driver runs on tainted nodes as well.
  tolerateAllTaints: true
  priorityClassName: system-node-critical
  podLabels: {}
  podAnnotations: {}
  # Further variables of the driver's container, as in a pod.
  env: []
  # As in a DaemonSet, but without a surge. With `type: OnDelete`, you restart each driver by deleting its pod.
  updateStrategy: {}
  # For each pool, unless `updateStrategy` has its own.
  maxUnavailable: 1
  # For `location=` hints. `$(NODE_NAME)` stands for each node's name, as in `$(NODE_NAME).dc1.example`.
  location: ""
  # The cgroup that is held to the ceilings on I/O, or "off". If empty: the kubelet's parent of all pods.
  ioCgroup: ""
  # text or json.
  logFormat: text
  # Further options of `headroom serve`.
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 100Mi}

# `headroom controller`, with the provisioner, the resizer and the snapshotter. See docs/controller.md.
controller:
  # One acts, and the others stand by.
  replicas: 2
  resources:
    requests: {cpu: 10m, memory: 80Mi}
  # If both are empty: those of `node`.
  nodeSelector: {}
  affinity: {}
  # If empty: node.priorityClassName.
  priorityClassName: ""
  # Besides those of `node` and of the pools.
  tolerations: []
  podLabels: {}
  podAnnotations: {}
  env: []

# The sidecar that grows claims.
resizer:
  # If empty: sidecars.resources.
  resources: {}
  env: []
  # These are for the controller's pods, in which it runs. Those under `controller` win.
  priorityClassName: ""
  tolerations: []
  podLabels: {}
  podAnnotations: {}

# Lets only the controller's pods connect to the port on which a driver takes its calls.
networkPolicy:
  enabled: true

# A quota that admits pods of the two critical priority classes to the namespace, which GKE demands.
resourceQuota:
  enabled: true

snapshots:
  # true, false, or auto: if the cluster has the snapshot CRDs when Helm runs.
  enabled: auto
  # Of the VolumeSnapshotClass `headroom`.
  deletionPolicy: Delete

metrics:
  # Serve them on each driver's pod, and on the scheduler's.
  enabled: false
  port: 9810
  # For the Prometheus operator: a PodMonitor, and a PrometheusRule of files/alerts.yaml.
  podMonitor: {enabled: false, labels: {}}
  alerts: {enabled: false, labels: {}}
  # A ConfigMap of files/dashboard.json, with the label that Grafana's sidecar looks for.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

sidecars:
  images:
    provisioner: registry.k8s.io/sig-storage/csi-provisioner:v6.4.1
    resizer: registry.k8s.io/sig-storage/csi-resizer:v2.3.1
    snapshotter: registry.k8s.io/sig-storage/csi-snapshotter:v8.7.1
    registrar: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.18.0
    livenessProbe: registry.k8s.io/sig-storage/livenessprobe:v2.20.0
  resources:
    requests: {cpu: 5m, memory: 32Mi}
  # They run as root, which owns a driver's socket.
  securityContext:
    runAsUser: 0
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}

# A second kube-scheduler, with `headroom scheduler` as its extender. See docs/scheduling.md.
scheduler:
  enabled: false
  # What pods put into `schedulerName`.
  name: headroom
  # spread or pack.
  strategy: spread
  # Of the extender's score beside kube-scheduler's own, whose weights are 1 to 3.
  weight: 1
  replicas: 1
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  podLabels: {}
  podAnnotations: {}
  # Of the extender's container.
  env: []
  resources:
    requests: {cpu: 20m, memory: 100Mi}
  kubeScheduler:
    # If empty: registry.k8s.io/kube-scheduler, at the cluster's version.
    image: ""
    resources:
      requests: {cpu: 50m, memory: 100Mi}
