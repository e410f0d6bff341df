"""Partitions: which are taken, and that no array has two legs on one drive."""

import contextlib
import os
import shutil
import struct
from pathlib import Path

import pytest

from csi_driver.lvm import roll_call
from tests.lab.commands import headroom
from tests.lab.contents import read
from tests.lab.disks import Disk, dmsetup, run, settle
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import SECRET, await_healthy, has_data, with_data
from tests.lab.rig import checksum, class_on, noise, write
from tests.pools import EXTENT, MIB, MIRROR

LABELS = Path("/dev/disk/by-partlabel")


@pytest.fixture(autouse=True)
def no_wait(monkeypatch):
    monkeypatch.setattr(roll_call, "WAIT_SECONDS", 0.1)


def table_of(*mebibytes):
    table, start = b"", 2048
    for size in mebibytes:
        table, start = table + struct.pack("<4xB3xII", 0x83, start, size * 2048), start + size * 2048
    return bytes(446) + table.ljust(64, b"\0") + b"\x55\xaa"


class Drive:
    def __init__(self, path, *mebibytes):
        write(path, table_of(*mebibytes))
        self.loop = run("losetup", "--find", "--show", "--partscan", path).strip()
        self.parts = [f"{self.loop}p{number + 1}" for number in range(len(mebibytes))]
        settle()

    def pull(self):
        if loop := self.loop:
            self.loop = None
            run("losetup", "--detach", loop)
            settle()


@pytest.fixture
def drive(rig, undo, monkeypatch):
    """Makes a drive with partitions of these sizes. A driver needs its `environment`."""
    # The lab's own filter hides loop devices.
    stock = Path("/etc/lvm/lvm.conf").read_text()
    (rig.directory / "lvm.conf").write_text(stock.replace(', "r|^/dev/loop|"', ""))
    monkeypatch.setenv("LVM_SYSTEM_DIR", str(rig.directory))
    drives = undo.enter_context(contextlib.ExitStack())
    undo.callback(rig.power_off)

    def make(*mebibytes):
        made = Drive(Disk((1 + sum(mebibytes)) * MIB).path, *mebibytes)
        drives.callback(made.pull)
        return made

    make.environment = {"LVM_SYSTEM_DIR": str(rig.directory)}
    return make


def test_a_partition_is_taken_only_by_name_and_never_for_two_legs(rig, drive, undo):
    (system, free, beside), other = drive(9, 21, 21).parts, drive(21, 21)
    labelled, unnamed = other.parts
    run("mkfs.ext4", "-q", system)
    (root := rig.directory / "root").mkdir()
    run("mount", system, root)
    LABELS.mkdir(parents=True, exist_ok=True)
    undo.callback(shutil.rmtree, LABELS)
    (LABELS / "headroom-1").symlink_to(labelled)
    group = rig.group(create=False)
    listed = {group.name: {"disks": [system, free, beside, f"{LABELS}/headroom-*", f"{other.loop}p*"]}}
    before = checksum(unnamed), checksum(beside)
    driver = rig.driver(
        {"main": class_on(group, MIRROR, maxVolumes=1)}, groups=listed, environment=drive.environment
    )
    assert driver.figures() == (4 * EXTENT, 4 * EXTENT)
    assert has_data(driver, with_data(driver, "v", 4 * EXTENT))
    for path, words in (
        (system, "it is mounted"),
        (unnamed, "it is a partition"),
        (beside, "the group has another partition"),
    ):
        assert f"does not take {path}: {words}" in driver.log
    assert (checksum(unnamed), checksum(beside)) == before


def test_partitions_that_are_in_use_are_left_alone(rig, drive):
    first, second, good = drive(13, 13, 13, 13), drive(13), drive(13)
    filesystem, swap, opened, mapped = first.parts
    run("mkfs.ext4", "-q", filesystem)
    run("mkswap", swap)
    dmsetup("create", "on_top", "--table", f"0 2048 linear {mapped} 0")
    group, paths = rig.group(create=False), [*first.parts, *second.parts]
    before = list(map(checksum, paths))
    with contextlib.ExitStack() as stack:
        for path in (opened, second.loop):
            stack.callback(os.close, os.open(path, os.O_RDONLY | os.O_EXCL))
        listed = {group.name: {"disks": [*paths, *good.parts]}}
        driver = rig.driver({"main": class_on(group)}, groups=listed, environment=drive.environment)
        assert driver.figures()[0] == 3 * EXTENT
        assert list(map(checksum, paths)) == before
        driver.stop()


def test_a_label_s_link_moves_to_a_tenant_s_partition(rig, drive, undo):
    host_s, group, link = drive(41), rig.group(create=False), LABELS / "headroom"
    LABELS.mkdir(parents=True, exist_ok=True)
    undo.callback(shutil.rmtree, LABELS)
    link.symlink_to(host_s.parts[0])
    listed = {group.name: {"disks": [{"match": str(link), "tag": "fast"}]}}
    driver = rig.driver({"main": class_on(group)}, groups=listed, environment=drive.environment)
    id_ = with_data(driver, "v", EXTENT)
    tenant_s = Drive(
        target := driver.attach(driver.create("raw", 5 * EXTENT, "block").volume_id, "block"), 17
    )
    try:
        write(tenant_s.parts[0], SECRET * 256, 8 * MIB)
        before = checksum(target)
        link.unlink()
        link.symlink_to(tenant_s.parts[0])
        eventually(lambda: "rests on, the logical volume" in driver.log)
        assert driver.restart().figures()[0] == 10 * EXTENT
        assert checksum(target) == before
        assert has_data(driver, id_)
    finally:
        tenant_s.pull()


def test_two_replacements_do_not_put_a_mirror_on_one_drive(rig, drive):
    group, new = rig.group(6, 6), drive(25, 25)
    driver = rig.driver({"main": class_on(group, MIRROR)}, environment=drive.environment)
    id_ = with_data(driver, "v", EXTENT)
    driver.stop()
    headroom(driver, "replace", group.disks[0].path, new.parts[0], "--apply", "--no-wait")
    second = ("replace", group.disks[1].path, new.parts[1], "--apply")
    assert "is on the same drive" in headroom(driver, *second, status=1).output
    driver.start()
    eventually(lambda: "has ended" in driver.log, 60)
    assert "has another partition" in headroom(driver, *second, status=1).output
    run("lvm", "vgextend", group.name, new.parts[1])
    assert "two of its legs would be on one drive" in headroom(driver, *second, status=1).output
    await_healthy(driver, id_)
    assert has_data(rig.reboot(driver, new.pull), id_)


def test_only_one_standby_partition_of_a_drive_is_used(rig, drive):
    group, one, other = rig.group(6, 6, 6), drive(9, 25, 25), drive(29)
    listed = {group.name: {"standby": [*one.parts, *other.parts], "repairAfter": "2s"}}
    classes = {"main": class_on(group, MIRROR | {"copies": 3}, maxVolumes=1)}
    driver = rig.driver(classes, groups=listed, environment=drive.environment)
    id_ = with_data(driver, "v", 3 * EXTENT)
    rig.reboot(driver, lambda: [disk.fail() for disk in group.disks[:2]])
    eventually(lambda: driver.log.count("has ended") == 2, 90)
    await_healthy(driver, id_)
    with_a_leg = [each for each in (*one.parts, *other.parts) if noise(MIB)[:512] in read(each)]
    assert with_a_leg == [one.parts[1], other.parts[0]]


@pytest.mark.parametrize("way", ["later class", "import"])
def test_a_new_mirror_is_not_put_on_two_partitions_of_one_drive(rig, drive, way):
    group, both = rig.blank_group(), drive(29, 25)
    classes = {"plain": class_on(group), "main": class_on(group, MIRROR, maxVolumes=1)}
    listed = {group.name: {"disks": [group.pattern, *both.parts[: 1 if way == "import" else 2]]}}
    first = classes if way == "import" else {"plain": classes["plain"]}
    driver = rig.driver(first, groups=listed, environment=drive.environment)
    assert driver.figures()[0]
    if way == "import":
        run("lvm", "vgcreate", "theirs", both.parts[1])
        headroom(driver, "import", both.parts[1], "--apply")
    assert driver.restart(classes).figures("main") == (0, 0)
    assert driver.figures("plain")[0] == 13 * EXTENT
    with refused(Code.RESOURCE_EXHAUSTED, f"only one partition of each drive, and so not {both.parts[1]}"):
        driver.create("v", EXTENT, of="main")
    assert f"may not use {both.parts[1]}" in headroom(driver, "explain", "main").stdout

    group.plug(7)
    driver.await_available(6 * EXTENT, "main")
    id_ = with_data(driver, "v", 6 * EXTENT, of="main")
    assert has_data(rig.reboot(driver, both.pull), id_)


def test_a_mirror_on_a_partition_that_its_class_no_longer_uses_grows_after_a_drain(rig, drive):
    group, both = rig.group(9), drive(41, 25)
    run("lvm", "vgextend", group.name, both.parts[1])
    driver = rig.driver({"main": class_on(group, MIRROR, maxVolumes=1)}, environment=drive.environment)
    id_ = with_data(driver, "v", EXTENT)
    run("lvm", "vgextend", group.name, both.parts[0])
    assert has_data(driver, id_)
    headroom(driver, "drain", both.parts[1], "--apply")
    driver.expand(id_, 8 * EXTENT)
    await_healthy(driver, id_)
    assert has_data(rig.reboot(driver, group.disks[0].fail), id_)
