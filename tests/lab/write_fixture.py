"""Print the LVM metadata of a group that this version has filled, for test_formats.py to keep.

python -m tests.lab python -m tests.lab.write_fixture WHAT > tests/lab/fixtures/NAME.vg

WHAT is states, labels, unwiped, encrypted or zeroing.
"""

import base64
import contextlib
import sys
import zlib

import grpc

from csi_driver.capacity.headers import HEADER_BYTES
from tests.lab import cgroups
from tests.lab.commands import headroom
from tests.lab.disks import VolumeGroup, run
from tests.lab.driver import eventually
from tests.lab.mishaps import SECRET, copy_gate, disks_of, temporary_snapshot
from tests.lab.rig import SECRETS, Rig, class_on, device_of, write
from tests.lab.shims import Gate, shim
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN, striped

DISKS = (40, 32, 28, 24, 20)
PAGE = b"written in format 2".ljust(4096)
BROKER = {"hints": "group=kafka +apart=@kafka", "infoFile": "true"}


def classes(group):
    layouts = {
        "mirror": MIRROR,
        "linear": LINEAR,
        "raid5": striped("raid5", 2),
        "thin": THIN | {"size": "16Mi"},
    }
    return {name: class_on(group, layout) for name, layout in layouts.items()}


def show(rig, group):
    run("lvm", "vgcfgbackup", "--file", rig.directory / "backup", group.name)
    print((rig.directory / "backup").read_text().replace(str(rig.directory), "."), end="")


def states(rig):
    """Each layout, with copies and unfinished work."""
    group, gate = VolumeGroup("fixture", DISKS), Gate(rig)
    driver = rig.driver(classes(group), environment=shim(rig, dmsetup=gate.script))
    claim = {"csi.storage.k8s.io/pvc/name": "data-0", "csi.storage.k8s.io/pvc/namespace": "db"}
    used = driver.create("used, été", 2 * EXTENT, parameters=claim).volume_id
    driver.stage(used)
    snapshot = driver.snapshot("snapshot", used).snapshot_id
    driver.create("restored", 3 * EXTENT, source=snapshot)
    driver.create("blank", 2 * EXTENT, of="raid5")
    driver.snapshot("thin snapshot", driver.create("thin", EXTENT, of="thin").volume_id)
    # Left at work: a copy that runs, from a source that waits to be wiped.
    raw = driver.create("raw", 2 * EXTENT, "block", of="linear").volume_id
    driver.stage(raw, "block")
    driver.unstage(raw)
    gate.close()
    driver.snapshot("unfinished", raw, wait=False)
    eventually(gate.reached)
    driver.delete(raw)
    show(rig, group)
    gate.open()


def labels(rig):
    """A volume with hints and an info file, and an adopted one."""
    group = VolumeGroup("fixture", DISKS)
    driver = rig.driver({"linear": class_on(group)})
    driver.create("broker", EXTENT, parameters=BROKER)
    run("lvm", "lvcreate", "--yes", "--name=pvc-old", "--addtag=theirs", "-l2", group.name)
    run("mkfs.ext4", "-q", "/dev/fixture/pvc-old")
    run("lvm", "lvchange", "-an", "fixture/pvc-old")
    headroom(driver, "adopt", "fixture/pvc-old", "--node-id", driver.node, "--apply")
    show(rig, group)


def unwiped(rig):
    """A mirror that lists the extents of a temporary snapshot, which went while a disk was away."""
    group, gate = VolumeGroup("fixture", DISKS), copy_gate(rig)
    driver = rig.driver({"mirror": class_on(group, MIRROR)}, environment=gate.environment)
    driver.snapshot("failed", driver.create("source", 2 * EXTENT).volume_id, wait=False)
    eventually(gate.reached)
    disk = disks_of(group, temporary_snapshot(group))[0]
    rig.reboot(driver, lambda: (disk.fail(), gate.open()))
    eventually(lambda: len(group.volumes()) == 2)
    driver.stop()
    disk.recover()
    run("lvm", "vgextend", "--restoremissing", group.name, disk.path)
    show(rig, group)


def encrypted(rig):
    """A raw volume with ceilings, and a blank one with options. Comments hold the first one's header, with
    its one key slot, and its first page."""
    group = VolumeGroup("fixture", DISKS)
    driver = rig.driver({"linear": class_on(group, encrypted=True)})
    driver.secrets = SECRETS
    id_ = driver.create("used", EXTENT, "block", parameters={"readIOPS": "900", "writeBPS": "5Mi"}).volume_id
    driver.create("blank", 2 * EXTENT, parameters={"mkfsOptions": "-L 'a label'", "rootMode": "770"})
    with cgroups.made("kubepods"):
        write(driver.attach(id_, "block"), PAGE)
        driver.detach(id_)
    show(rig, group)
    contents = device_of(group, id_).read_bytes()
    for offset in (*range(0, 284 << 10, len(PAGE)), HEADER_BYTES):
        print(f"# page {offset} {base64.b64encode(zlib.compress(contents[offset:][: len(PAGE)])).decode()}")


def zeroing(rig):
    """A raid5 whose parity is known to agree, and a raw volume whose extents are still being zeroed."""
    group = VolumeGroup("fixture", DISKS)
    for disk in group.disks:
        write(disk.path, SECRET * (16 * EXTENT // len(SECRET)), MIB)
    driver = rig.driver({name: classes(group)[name] for name in ("raid5", "linear")})
    driver.create("parity", 2 * EXTENT)
    driver.groups = {group.name: {"backgroundRate": "1Mi"}}
    driver.restart({name: classes(group)[name] for name in ("raid5", "linear")})
    with contextlib.suppress(grpc.RpcError):
        driver.create("raw", 12 * EXTENT, "block", of="linear", timeout=3)
    driver.stop()
    show(rig, group)


if __name__ == "__main__":
    with Rig() as rig:
        writers = (states, labels, unwiped, encrypted, zeroing)
        {each.__name__: each for each in writers}[sys.argv[1]](rig)
