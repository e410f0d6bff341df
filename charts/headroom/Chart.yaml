apiVersion: v2
name: headroom
description: LVM volumes from each node's own disks, with exact capacity and a scheduler that never overcommits
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
keywords: [csi, lvm, storage]
