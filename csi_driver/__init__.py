"""Headroom: a CSI plugin for LVM with exact available and total capacity."""

VERSION = "0.3.0"
DRIVER_NAME = "lvm.headroom.csi"
TOPOLOGY_KEY = f"{DRIVER_NAME}/node"
