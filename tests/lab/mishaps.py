"""Steps that the tests of faults share."""

import os
import re
import subprocess
import time
from pathlib import Path

from csi_driver.host import locks
from tests.lab.contents import read
from tests.lab.disks import dmsetup, run
from tests.lab.driver import eventually
from tests.lab.rig import lv_of, noise, write
from tests.lab.shims import Gate, shim
from tests.manual import ROOT
from tests.pools import MIB

SECRET = b"a tenant's data."


def await_healthy(driver, *ids):
    eventually(lambda: all(driver.condition(id_).message == "healthy" for id_ in ids))


def no_disk_taken_back():
    """A context in which the driver gives no order, as while an operator's command does."""
    return locks.lock_within("orders", 120)


def with_data(driver, name, size, of=None, kind="ext4"):
    """A volume that is in sync and not staged, whose `file` holds `noise(MIB)`."""
    id_ = driver.create(name, size, kind, of=of).volume_id
    write(driver.stage(id_, kind) / "file", noise(MIB))
    driver.unstage(id_)
    await_healthy(driver, id_)
    return id_


def has_data(driver, id_, kind="ext4"):
    return (driver.stage(id_, kind) / "file").read_bytes() == noise(MIB)


def with_secret(driver, name, size):
    """A raw volume that is in sync, not staged, and full of the secret."""
    id_ = driver.create(name, size, "block").volume_id
    write(driver.stage(id_, "block") / "headroom-device", SECRET * (size // len(SECRET)))
    driver.unstage(id_)
    await_healthy(driver, id_)
    return id_


def copy_gate(rig):
    """Holds each copy from a thick volume after its first chunk. The driver needs its `environment`."""
    gate = Gate(rig)
    gate.environment = shim(rig, dmsetup=f'if [ "$1" = status ]; then {gate.script}; fi')
    gate.close()
    return gate


def disks_of(group, lv):
    """The group's disks that this volume or hidden part lies on itself."""
    devices = run("lvm", "lvs", "--all", "--noheadings", "-o", "devices", f"{group.name}/{lv}")
    return [disk for disk in group.disks if f"{disk.path}(" in devices]


def temporary_snapshot(group):
    (name,) = (name for name in group.volumes() if name.startswith("tmp_"))
    return name


def device_name(group, id_):
    return "-".join(part.replace("-", "--") for part in lv_of(group, id_).split("/"))


def kernel_name(group, id_):
    """Such as `dm-3`."""
    return dmsetup("info", "-c", "--noheadings", "-o", "blkdevname", device_name(group, id_)).strip()


def ext4_error(group, id_):
    """As if the mounted filesystem had found damage."""
    entry = Path("/sys/fs/ext4", kernel_name(group, id_))
    (entry / "trigger_fs_error").write_text("a test")
    while (entry / "errors_count").read_text() == "0\n":
        time.sleep(0.05)


def make_mirrored_pool(group, extents):
    """As the manual has it. LVM's spare for its metadata is on the last disk."""
    for name, size in (("pool", f"--extents={extents}"), ("meta", "--size=4m")):
        run("lvm", "lvcreate", "-y", "--type=raid1", "-m1", size, "-n", name, group.name)
    parts = ("--poolmetadata", f"{group.name}/meta", f"{group.name}/pool")
    run("lvm", "lvconvert", "-y", "--type=thin-pool", "--zero=y", *parts, group.disks[-1].path)
    eventually(lambda: not any("a" in legs for legs in raid_legs().values()))


def raid_legs():
    """By device, the kernel's letter for each leg."""
    # It ends with an error if a device is removed meanwhile.
    status = subprocess.run(
        ["dmsetup", "status", "--noflush", "--target=raid"], capture_output=True, text=True
    )
    lines = map(str.split, status.stdout.splitlines())
    return {words[0].rstrip(":"): words[6] for words in lines if len(words) > 6}


def recipe(heading, **variables):
    """Run the script under this heading of the manual, as it is written."""
    section = (ROOT / "docs/recovery.md").read_text().partition(f"\n### {heading}\n")[2]
    script = re.search("```sh\n(.*?)```", section, re.DOTALL)[1]
    run("timeout", "100", "sh", "-e", "-c", script, env=os.environ | variables)


def secrets_in_a_new_volume(driver):
    """In bytes. It takes all the room, and is written to here and there so that a pool gives it blocks."""
    size = driver.figures()[1]
    device = driver.stage(driver.create("all", size, "block").volume_id, "block") / "headroom-device"
    for at in range(0, size, MIB):
        write(device, bytes(512), at)
    return read(device).count(SECRET) * len(SECRET)
