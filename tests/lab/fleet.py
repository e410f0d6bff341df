"""A second node, whose disks this one gets or can see. The commands always run as the first."""

import shutil
from pathlib import Path

from tests.lab.disks import VolumeGroup, disk_of, dmsetup, run, settle
from tests.lab.rig import STATE

CLAIM = {"csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": "orders"}


def other_node(rig, classes, **options):
    """It has a name and records of its own."""
    environment = {"HEADROOM_STATE_DIR": str(STATE / "of-node-2")}
    return rig.driver(classes, node="node-2", environment=environment, **options)


def lose_node(rig, group):
    """The node goes, and its disks are out of sight until they are fitted."""
    rig.power_off()
    for disk in group.disks:
        disk.fail()
    Path("/etc/lvm/backup", group.name).unlink(missing_ok=True)
    for directory in ("/dev", "/dev/.headroom"):
        shutil.rmtree(Path(directory, group.name), ignore_errors=True)


def fit(group):
    for disk in group.disks:
        disk.replug()
    settle()
    return [disk.path for disk in group.disks]


def namesake_of(theirs, *extents, options=()):
    group = VolumeGroup(theirs.name, (), create=False)
    group.disks = [disk_of(count).fill_with_noise() for count in extents]
    run("lvm", "vgcreate", *options, group.name, *(disk.path for disk in group.disks))
    return group


def rename(disk, name):
    dmsetup("rename", disk.name, name)
    disk.name, disk.path = name, f"/dev/mapper/{name}"
    settle()
