"""The lab itself: its disks and its reboots do what the other tests count on."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.lab.disks import disk_names, dmsetup, mapped_devices, run, settle
from tests.lab.driver import eventually
from tests.lab.faults import cut_at
from tests.lab.rig import class_on, device_of, write
from tests.lab.setting import LVM, UDEV
from tests.lab.shutdown import processes
from tests.pools import EXTENT, MIRROR, THIN

pytestmark = pytest.mark.everywhere


def test_the_lab_is_the_node_that_was_asked_for(rig):
    assert f"LVM version:     {LVM}(" in run("lvm", "version")
    group = rig.group(4)
    run("lvm", "lvcreate", "--yes", "--extents=1", "--name=labelled", group.name)
    volume = Path("/dev", group.name, "labelled")
    # udev starts to watch the volume for writes only after lvcreate has returned.
    settle()
    run("mkfs.ext4", "-q", "-L", "seen-by-udev", volume)
    settle()
    found = {
        "udev runs": "systemd-udevd" in {each.name for each in processes().values()},
        "udev made the disk's node": Path(group.disks[0].path).is_symlink(),
        "udev reads volumes": Path("/dev/disk/by-label/seen-by-udev").resolve() == volume.resolve(),
        "LVM archives": any(Path("/etc/lvm/archive").glob(f"{group.name}_*.vg")),
        "LVM backs up": Path("/etc/lvm/backup", group.name).exists(),
    }
    assert found == dict.fromkeys(found, UDEV)


@pytest.mark.parametrize(
    "words",
    [
        *(f"udevflags {cookie}" for cookie in (0x1234, 0x00600001, 0x01AE0000, 0xFFFFFFFF)),
        *(
            f"splitname --nameprefixes --noheadings --rows {name}"
            for name in ("lab--0-vol_1_rimage_0", "data-pool-tpool", "a----b-c--d-real")
        ),
    ],
)
def test_the_quick_dmsetup_answers_as_the_real_one(words):
    assert run("quick-dmsetup", *words.split()) == run("dmsetup", *words.split())


def test_a_disk_returns_under_another_number(rig):
    group = rig.group(4)
    (disk,) = group.disks
    group.add_foreign("old", 1)
    volume = device_of(group, "old")
    write(volume, b"written before")
    number = Path(disk.path).stat().st_rdev
    disk.fail()
    disk.replug()
    assert Path(disk.path).stat().st_rdev != number
    assert disk.holds(b"written before")
    with pytest.raises(OSError, match="Input/output"):
        write(volume, b"written after")
    disk.fail()
    with pytest.raises(OSError, match="Input/output"):
        disk.holds(b"written before")
    disk.recover()
    assert disk.holds(b"written before")


def test_a_disk_with_large_sectors(rig):
    group = rig.group(4, sector_bytes=4096)
    (disk,) = group.disks
    group.add_foreign("large", 1)
    disk.fail()
    disk.recover()
    assert run("blockdev", "--getss", "--getpbsz", device_of(group, "large")).split() == ["4096", "4096"]


def test_a_reboot_takes_down_volumes_in_any_state(rig):
    mirrors, thin = rig.group(20, 20), rig.group(20)
    pool = THIN | {"size": "16Mi", "overprovision": 4}
    driver = rig.driver({"mirror": class_on(mirrors, MIRROR), "thin": class_on(thin, pool)})
    frozen, suspended = (driver.create(name, 2 * EXTENT).volume_id for name in ("frozen", "suspended"))
    write(driver.attach(frozen) / "file", b"synced")
    driver.stage(suspended)
    full = driver.attach(driver.create("full", 8 * EXTENT, "block", of="thin").volume_id, "block")
    writer = subprocess.Popen(["dd", "if=/dev/urandom", f"of={full}", "bs=1M", "count=24", "oflag=direct"])
    eventually(lambda: "out_of_data_space" in dmsetup("status", "--noflush", "--target=thin-pool"))
    run("fsfreeze", "--freeze", driver.staging(frozen))
    dmsetup("suspend", device_of(mirrors, suspended))
    mirrors.disks[1].fail()

    def meanwhile():
        assert writer.wait() != 0
        assert not driver.running
        assert not rig.mounts()
        assert mapped_devices() == disk_names() == {node.name for node in Path("/dev/mapper").glob("*[0-9]")}
        assert not Path("/dev", mirrors.name).exists()
        mirrors.disks[1].recover()

    assert rig.reboot(driver, meanwhile) is driver
    assert (driver.stage(frozen) / "file").read_bytes() == b"synced"
    # The end of the test must cope with a filesystem that is frozen and no longer mounted.
    run("fsfreeze", "--freeze", driver.staging(frozen))
    run("umount", driver.staging(frozen))


@pytest.mark.everywhere
@pytest.mark.parametrize(("when", "commits"), [("after", 2), ("before", 1)])
def test_a_command_is_cut_between_its_commits(rig, when, commits):
    group = rig.group(4, 4)
    first = group.sequence()
    command = ["lvm", "lvcreate", "-y", "--type=raid1", "-m1", "-l1", group.name]
    assert subprocess.run(command, env=os.environ | cut_at(2, when)).returncode == -signal.SIGKILL
    assert group.sequence() == first + commits
