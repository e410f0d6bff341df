# What Kubernetes' storage suite is told of the driver.
StorageClass: {FromExistingClassName: headroom}
SnapshotClass: {FromExistingClassName: headroom}
DriverInfo:
  Name: lvm.headroom.csi
  SupportedSizeRange: {Min: 192Mi}
  MaxFileSize: 104857600
  SupportedFsType: {"": {}, ext4: {}, xfs: {}}
  SupportedMountOption: {noatime: {}, nosuid: {}}
  TopologyKeys: [lvm.headroom.csi/node]
  StressTestOptions: {NumPods: 4, NumRestarts: 2}
  VolumeSnapshotStressTestOptions: {NumPods: 2, NumSnapshots: 3}
  Capabilities:
    persistence: true
    block: true
    fsGroup: true
    exec: true
    multipods: true
    singleNodeVolume: true
    topology: true
    capacity: true
    readWriteOncePod: true
    multiplePVsSameID: true
    snapshotDataSource: true
    pvcDataSource: true
    # The suite's name for any growth that starts with a larger claim.
    controllerExpansion: true
    nodeExpansion: true
    onlineExpansion: true
    offlineExpansion: true
