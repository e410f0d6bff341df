"""Disks that report an odd I/O size, disks that refuse writes, and a host that repairs by itself."""

import fcntl
import re
import shlex
import shutil
from pathlib import Path

import pytest

from csi_driver.lvm import settings, unwritable, write_watch
from csi_driver.waiting import in_thread
from tests.lab.commands import headroom
from tests.lab.disks import Disk, disk_of, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import await_healthy, has_data, with_data
from tests.lab.rig import checksum, class_on, lv_of, node_of, noise, write
from tests.lab.test_host import settings_of
from tests.lab.test_lvm_files import problems
from tests.lab.upkeep import await_no_order
from tests.pools import EXTENT, MIB, MIRROR, THIN

ODD_BYTES = 16_773_120


def odd_disk(size_bytes, prefix=""):
    """Its optimal I/O size is `ODD_BYTES`, from one striped chunk at its end. RAID's metadata must not lie in
    that: on Linux 7.2, a superblock that was written to a table of one stripe could not be read back."""
    disk, chunk = Disk(size_bytes, prefix=prefix), ODD_BYTES // 512
    (device, start), rest = disk._window.split(), size_bytes // 512 - chunk
    table = f"0 {rest} linear {disk._window}\n{rest} {chunk} striped 1 {chunk} {device} {int(start) + rest}\n"
    run("dmsetup", "reload", disk.name, input=table)
    disk._dmsetup("resume")
    assert int(run("blockdev", "--getioopt", disk.path)) == ODD_BYTES
    return disk


def refuse_writes(disk):
    run("modprobe", "-d", "/run/kernel", "dm-flakey")
    disk._become(f"flakey {disk._window} 0 1000 1 error_writes")


def in_the_group(group, *disks):
    """What the host's LVM says may come from a disk that has missed commits."""
    devices = f"--devices={','.join(disk.path for disk in disks)}"
    paths = run("lvm", "vgs", devices, "--noheadings", "-o", "pv_name", group.name).split()
    return set(paths) == {disk.path for disk in disks}


@pytest.mark.parametrize("made", ["by the driver", "with detection", "without detection"])
def test_a_full_mirror_on_disks_of_an_odd_io_size_is_replaced(rig, made):
    group = rig.blank_group()
    # With detection, the last extent ends exactly where the disk does.
    size = ODD_BYTES + 6 * EXTENT
    old, other = (odd_disk(size, f"{group.name}_") for _ in range(2))
    if made != "by the driver":
        detection = f"devices{{data_alignment_detection={int(made == 'with detection')}}}"
        run("lvm", "vgcreate", "--config", detection, group.name, old.path, other.path)
    driver = rig.driver({"main": class_on(group, MIRROR, maxVolumes=1, wipe="none")}, groups=group.listed)
    total = (5 if made == "with detection" else 8) * EXTENT
    assert driver.figures() == (total, total)
    id_, new = with_data(driver, "v", total), odd_disk(size)
    old.fail()
    headroom(driver, "replace", "missing", new.path, "--apply")
    await_healthy(driver, id_)
    rig.reboot(driver, other.fail)
    assert has_data(driver, id_)


@pytest.mark.everywhere
def test_a_disk_that_refuses_writes_is_replaced(rig):
    """Nothing has written to it yet, so the command is the first to find out."""
    group, driver = rig.serve(6, 6, layout=MIRROR)
    (old, other), new = group.disks, disk_of(6)
    id_, figures = with_data(driver, "v", EXTENT), driver.figures()
    refuse_writes(old)
    before = checksum(old.path)
    headroom(driver, "replace", old.path, new.path, "--apply")
    await_healthy(driver, id_)
    assert in_the_group(group, other, new)
    assert driver.figures() == figures
    rig.reboot(driver, other.fail)
    assert has_data(driver, id_)
    assert checksum(old.path) == before


def test_a_standby_disk_steps_in_for_one_that_refuses_writes(rig):
    group, spare = rig.group(6, 6), disk_of(6)
    listed = {group.name: {"standby": [spare.path], "repairAfter": "1s"}}
    driver = rig.driver({"main": class_on(group, MIRROR)}, groups=listed)
    id_, (old, other) = with_data(driver, "v", EXTENT), group.disks
    root = driver.stage(id_)
    refuse_writes(old)
    write(root / "later", noise(MIB // 4))
    eventually(lambda: "is replaced with" in driver.log)
    await_healthy(driver, id_)
    eventually(lambda: in_the_group(group, other, spare))
    await_no_order(group)
    rig.reboot(driver, other.fail)
    assert has_data(driver, id_)
    assert (driver.staging(id_) / "later").read_bytes() == noise(MIB // 4)


def test_no_figure_counts_on_a_disk_that_refuses_writes(rig):
    """Nor is a linear volume on it beyond rescue."""
    group, driver = rig.serve(4, 4, wipe="none")
    id_, worn = driver.create("v", 5 * EXTENT, "block").volume_id, group.disks[0]
    write(driver.stage(id_, "block") / "headroom-device", noise(5 * EXTENT))
    data, available = checksum(node_of(group, id_)), driver.figures()[1]
    driver.unstage(id_)

    def wear_out(*disks):
        for disk in disks:
            refuse_writes(disk)
        with refused(Code.UNAVAILABLE, "writes are refused by", worn.path):
            driver.create("w", EXTENT)
        assert driver.figures()[1] == 0
        assert f"{worn.path} can be read, but refuses writes" in problems(driver, 1)

    # The group's last disks stay in sight.
    wear_out(*group.disks)
    assert checksum(driver.stage(id_, "block") / "headroom-device") == data
    for disk in group.disks:
        disk.recover()
    driver.await_available(available)

    other = driver.create("other", EXTENT).volume_id
    wear_out(worn)
    driver.delete(other)
    rig.reboot(driver, lambda: shutil.rmtree(unwritable.DIRECTORY))
    rescue = re.search("`(lvchange .*) GROUP/VOLUME`", problems(driver, 1))[1]
    run("lvm", *rescue.split(), lv_of(group, id_))
    assert checksum(node_of(group, id_)) == data
    worn.recover()
    eventually(lambda: driver.capacity() and not unwritable.marks())  # A read has the disk tried again.
    headroom(driver, "rejoin", worn.path, "--apply")
    driver.await_available(available)
    assert driver.create("w", available).capacity_bytes == available


def test_a_probe_changes_nothing_and_waits_for_a_commit_to_the_same_sector(rig):
    group = rig.group(2, sector_bytes=4096)
    (disk,), lock = group.disks, settings.current().locking_directory / f"V_{group.name}"
    uuid, before = run("lvm", "pvs", "--noheadings", "-o", "pv_uuid", disk.path).strip(), checksum(disk.path)
    with lock.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        counts = disk.counts()
        probing = in_thread(lambda: write_watch.probe(Path(disk.path), uuid, group.name))
        eventually(lambda: re.search(rf"-> FLOCK .*:{lock.stat().st_ino} ", Path("/proc/locks").read_text()))
        assert disk.counts().written == counts.written
    assert probing.result() is write_watch.Answer.TAKES
    assert write_watch.probe(Path(disk.path), "another", group.name) is write_watch.Answer.OTHER_DISK
    assert checksum(disk.path) == before


def test_a_host_whose_lvm_rebuilds_legs_anywhere(rig, monkeypatch):
    group = rig.group(6, 6, 6)
    lost, kept, slow = group.disks
    run("lvm", "pvchange", "--addtag=fast", lost.path, kept.path)
    environment = settings_of(rig, 'activation { raid_fault_policy="allocate" }')
    driver = rig.driver({"main": class_on(group, MIRROR, diskTag="fast")}, environment=environment)
    id_ = with_data(driver, "v", EXTENT)
    monkeypatch.setenv("LVM_SYSTEM_DIR", str(rig.directory))
    lost.fail()
    write(driver.stage(id_) / "later", noise(MIB // 4))

    # What dmeventd runs, first under the settings that it inherits from the driver.
    repair = ("lvm", "lvconvert", "--repair", "--use-policies", lv_of(group, id_))
    run("env", f"LVM_SYSTEM_DIR={settings.current().environment['LVM_SYSTEM_DIR']}", *repair)
    assert not slow.holds(noise(MIB)[:512])
    assert slow.path not in run("lvm", "lvs", "--all", "-o", "devices", group.name)
    assert "raid_fault_policy" in problems(driver, 1)

    run(*repair)
    run("lvm", "vgreduce", "--removemissing", group.name)
    eventually(lambda: slow.holds(noise(MIB)[:512]))
    condition = driver.condition(id_)
    assert condition.abnormal
    assert f"on the disk {slow.path}, without its class's tag fast" in condition.message
    run("lvm", "pvchange", "--addtag=fast", group.add_disk(6).path)
    eventually(lambda: run("lvm", "lvs", "-o", "sync_percent", lv_of(group, id_)).split()[-1] == "100.00")
    run("lvm", *shlex.split(re.search("`(lvconvert .*?)`", condition.message)[1]))
    await_healthy(driver, id_)
    rig.reboot(driver, lambda: (kept.fail(), slow.fail()))
    assert has_data(driver, id_)


def test_a_pool_s_data_does_not_move_to_the_larger_sectors_of_its_metadata(rig):
    group = rig.group(6)
    fine, coarse = group.disks[0], disk_of(12, sector_bytes=4096)
    run("lvm", "vgextend", "--config", "devices{allow_mixed_block_sizes=1}", group.name, coarse.path)
    group.add_foreign("pool", 4, fine.path)
    group.add_foreign("meta", 1, coarse.path)
    parts = ("--poolmetadata", f"{group.name}/meta", f"{group.name}/pool")
    run("lvm", "lvconvert", "--yes", "--type=thin-pool", "--zero=y", *parts, coarse.path)
    driver = rig.driver({"main": class_on(group, THIN)})
    id_ = with_data(driver, "v", 2 * EXTENT)
    assert "larger sectors" in headroom(driver, "drain", fine.path, "--apply", status=1).output
    rig.reboot(driver)
    assert has_data(driver, id_)
