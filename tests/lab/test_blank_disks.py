"""Groups from blank disks. Every pattern here matches only the test's own devices."""

import contextlib
import json
import mmap
import os
import shutil
import struct
import subprocess
import zlib
from pathlib import Path

import pytest

from csi_driver import config
from csi_driver.disks.discovery import claim, matcher
from csi_driver.disks.discovery.matcher import Matcher
from csi_driver.disks.discovery.scan import plan_for
from csi_driver.errors import ProgramFailed
from csi_driver.lvm import settings
from csi_driver.work.due import open_node
from csi_driver.writer import LvmWriter
from tests import manual
from tests.lab.commands import as_json, headroom
from tests.lab.disks import Disk, disk_of, dmsetup, run, settle
from tests.lab.driver import Code, eventually, refused
from tests.lab.rig import RECORDS, class_on, device_of, write
from tests.lab.shims import shim
from tests.lab.test_host import settings_of
from tests.pools import EXTENT, MIB, MIRROR

LINKS = Path("/dev/test-links")
# A table with one partition, of 9 MiB.
PARTITIONS = bytes(446) + struct.pack("<4xB3xII48x", 0x83, 2048, 9 * 2048) + b"\x55\xaa"


def fingerprint(path):
    """Of every byte, past the page cache."""
    descriptor, buffer, value = os.open(path, os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, MIB), 0
    try:
        while count := os.readv(descriptor, [buffer]):
            value = zlib.crc32(memoryview(buffer)[:count], value)
    finally:
        os.close(descriptor)
    return value


def number_of(path):
    number = Path(path).stat().st_rdev
    return f"{os.major(number)}:{os.minor(number)}"


def recipe(words, **variables):
    run("sh", "-c", manual.block(words), env=os.environ | variables)


class Intake:
    """The steps of the driver's watcher, in this process and without its pauses."""

    def __init__(self, driver):
        self._node = open_node(config.load(driver.config), driver.node, serving=False)
        (self._group,) = self._node.groups.values()

    def plan(self):
        settle()
        return plan_for(self._group, Matcher(self._node, self._group))

    def take(self, plan):
        return claim.take(LvmWriter(self._node), self._group, Matcher(self._node, self._group), plan)


def reasons(plan):
    return {match.device.path: reason for match, reason in plan.refused.items()}


@pytest.fixture
def undo(rig):
    """For what the rig does not take down."""
    with contextlib.ExitStack() as stack:
        LINKS.mkdir()
        stack.callback(shutil.rmtree, LINKS)
        yield stack


def unfit_disks(rig, undo):
    """For each name, a device and the words of its refusal."""
    made = {}

    def add(name, words, path=None):
        made[name] = path or disk_of(2).path, words
        return made[name][0]

    write(add("table", "signature: dos"), PARTITIONS)
    run("mkswap", add("swap", "signature: swap"))
    run("lvm", "pvcreate", add("label", "signature: LVM2_member"))
    write(add("head", "its first 4 MiB are not all zeros"), b"x", 4 * MIB - 1)
    write(add("tail", "its last 4 MiB are not all zeros"), b"x", 9 * MIB - 1)
    run("blockdev", "--setro", add("read-only", "it is read-only"))
    undo.callback(os.close, os.open(add("exclusive", "it is in use"), os.O_RDONLY | os.O_EXCL))
    add("small", "it is too small", Disk(8 * MIB).path)
    add("sectors", "its sectors have 4096 bytes", disk_of(2, sector_bytes=4096).path)
    add("rival", "match it too")
    held = add("held", "the device upper is built on it")
    dmsetup("create", "upper", "--table", f"0 8 linear {held} 0")

    mounted = add("mounted", "it is mounted")
    run("mkfs.ext4", "-q", "-O", "^has_journal", mounted)
    script = f"mount -o ro {mounted} {rig.directory} && echo && read -r _"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    assert undo.enter_context(
        subprocess.Popen(["unshare", "-m", "sh", "-c", script], **pipes)
    ).stdout.readline()

    under = add("under-loop", "is built on it", disk_of(3).path)
    write(under, PARTITIONS)
    loop = add("partitioned", "it has partitions", run("losetup", "-f", "--show", "-P", under).strip())
    undo.callback(run, "losetup", "--detach", loop)
    add("partition", "only if a path with no wildcard names it", f"{loop}p1")

    Path("/sys/module/md_mod/parameters/new_array").write_text("md_test")
    array = Path("/sys/block/md_test/md")
    undo.callback((array / "array_state").write_text, "clear")
    (array / "metadata_version").write_text("none")
    (array / "new_dev").write_text(number_of(add("md", "a member of the array md_test")))

    run("modprobe", "-d", "/run/kernel", "-a", "dm-multipath", "dm-round-robin")
    path = number_of(add("path", "a path of the multipath device map"))
    table = f"0 18432 multipath 2 queue_mode bio 0 1 1 round-robin 0 1 1 {path} 1"
    dmsetup("create", "map", "--uuid", "mpath-test", "--table", table)

    # One SCSI disk behind two hosts. Only one path to it matches.
    run("modprobe", "-d", "/run/kernel", "sd_mod")
    run(
        "modprobe",
        "-d",
        "/run/kernel",
        "scsi_debug",
        "add_host=2",
        "vpd_use_hostno=0",
        "dev_size_mb=9",
        "delay=0",
    )
    undo.callback(run, "rmmod", "scsi_debug")
    eventually(lambda: Path("/dev/sda").exists() and Path("/dev/sdb").exists())
    add("twin", "the same disk as /dev/sdb", "/dev/sda")
    settle()
    return made


def test_only_a_blank_disk_is_taken(rig, undo):
    group, unfit, broken = rig.group(10), unfit_disks(rig, undo), disk_of(2)
    before = {name: fingerprint(path) for name, (path, _) in unfit.items()}
    broken.fail()
    write((used := disk_of(2)).path, b"old data")
    (LINKS / "used").symlink_to(used.path)
    for name, (path, _) in (unfit | {"broken": (broken.path, "")}).items():
        (LINKS / name).symlink_to(path)
    classes = {"main": class_on(group), "other": {"volumeGroup": "other", "layout": MIRROR}}
    listed = {group.name: {"disks": [f"{LINKS}/*"]}, "other": {"disks": [unfit["rival"][0], f"{LINKS}/no*"]}}
    driver = rig.driver(classes, groups=listed)
    undo.callback(settle)
    undo.callback(driver.stop)
    assert json.loads((RECORDS / f"{group.name}.json").read_text())["uuid"]
    assert driver.figures() == (10 * EXTENT, 10 * EXTENT)
    with refused(Code.RESOURCE_EXHAUSTED, "no disk that matches can be taken", "match it too"):
        driver.create("v", EXTENT, of="other")

    volume = driver.create("raw", 3 * EXTENT, "block").volume_id
    tenant = str(device_of(group, volume))
    dmsetup("create", "stacked", "--table", f"0 {3 * EXTENT // 512} linear {tenant} 0")
    loop = run("losetup", "--find", "--show", tenant).strip()
    undo.callback(run, "losetup", "--detach", loop)
    for name, path in (("tenant", tenant), ("stacked", "/dev/mapper/stacked"), ("kubelet\x1b[2J", loop)):
        unfit[name], before[name] = (path, "the logical volume"), fingerprint(path)
        (LINKS / name).symlink_to(path)
    blank = disk_of(5)
    for name in ("blank", "blank-again"):
        (LINKS / name).symlink_to(blank.path)
    recipe("blkdiscard --zeroout --offset", disk=used.path)
    eventually(lambda: driver.figures() == (17 * EXTENT, 14 * EXTENT))

    listing = as_json(driver, "disks")
    rows = {Path(row["path"]).name: row for row in listing["disks"] if row["volumeGroup"] == group.name}
    for name, (_, words) in (unfit | {"broken": ("", "it cannot be read")}).items():
        shown = name.replace("\x1b", "\\x1b")
        assert words in rows.pop(shown)["reason"], name
        assert eventually(lambda shown=shown: driver.log.count(f"does not take {LINKS}/{shown}: ")) == 1
    assert sorted((row["state"], row["size"], row["used"], row["volumes"]) for row in rows.values()) == [
        ("ok", 9 * MIB, 0, []),
        ("ok", 21 * MIB, 0, []),
        ("ok", 41 * MIB, 3 * EXTENT, [volume]),
    ]
    assert [each["unmatched"] for each in listing["groups"]] == [[], [f"{LINKS}/no*"]]
    assert {name: fingerprint(path) for name, (path, _) in unfit.items()} == before


def test_a_group_is_made_through_a_crash_and_never_made_anew(rig):
    group = rig.blank_group(5)
    crash = shim(rig, lvm='[ "$1" != vgcreate ] || { kill -KILL $PPID; exit 1; }')
    driver = rig.driver({"main": class_on(group)}, groups=group.listed, environment=crash, start=False)
    with pytest.raises(AssertionError):
        driver.start()
    driver.environment = {}
    assert driver.start().figures() == (5 * EXTENT, 5 * EXTENT)
    # Its links in /dev outlive it, as they do after a disk has failed.
    driver.create("old", EXTENT)

    def swap_disks():
        group.disks[0].fail()
        dmsetup("rename", group.disks[0].name, "away")
        # The record alone must do.
        Path("/etc/lvm/backup", group.name).unlink(missing_ok=True)
        group.plug(7)
        settle()

    rig.reboot(driver, swap_disks)
    with refused(Code.RESOURCE_EXHAUSTED, "it was here before", group.disks[0].path):
        driver.create("v", EXTENT)
    table = headroom(driver, "disks").stdout
    assert f"(was {group.disks[0].path})" in table
    assert "waiting: it is blank" in table
    said = str(as_json(driver, "check", status=1))
    assert f"headroom forget-group {group.name}" in said
    assert "vgcreate" not in said
    assert not group.disks[1].holds(b"LABELONE")

    for command in (("replace", "missing", group.disks[1].path), ("forget", "missing")):
        assert f"headroom forget-group {group.name}" in headroom(driver, *command, status=1).output
    headroom(driver, "forget-group", group.name, "--apply")
    eventually(lambda: f"made volume group {group.name} of {group.disks[1].path}" in driver.log)
    assert driver.figures() == (7 * EXTENT, 7 * EXTENT)


@pytest.mark.everywhere
def test_the_hosts_settings_choose_the_disks_and_the_area_suits_the_classes(rig, monkeypatch):
    group = rig.blank_group(4, 4)
    second = group.disks[1]
    driver = rig.driver({"main": class_on(group, MIRROR, maxVolumes=128)}, groups=group.listed, start=False)
    # With no devices file, which LVM would like to start.
    settings_of(rig, f'devices {{ use_devicesfile=1 filter=["r|{second.name}$|"] }}')
    monkeypatch.setenv("LVM_SYSTEM_DIR", str(rig.directory))
    intake = Intake(driver)
    plan = intake.plan()
    assert "a filter in lvm.conf" in reasons(plan)[second.path]
    assert not intake.take(plan)
    assert not any(Path(settings.current().environment["LVM_SYSTEM_DIR"], "devices").iterdir())

    (rig.directory / "devices").mkdir(exist_ok=True)
    settings_of(rig, "devices { use_devicesfile=1 }")
    for disk in group.disks:
        run("lvm", "lvmdevices", "--adddev", disk.path)
    third = group.plug(4)
    plan = intake.plan()
    assert not intake.take(plan)
    assert third.path in run("lvm", "vgs", "--noheadings", "-o", "pv_name", group.name)
    areas = run("lvm", "vgs", "--noheadings", "--units=b", "--nosuffix", "-o", "pv_mda_size", group.name)
    assert areas.split() == [str(6 * MIB - 4096)] * 3


def test_what_stops_a_group_from_taking_disks(rig, monkeypatch):
    group = rig.blank_group(3, 3)
    old, new = group.disks
    driver = rig.driver({"main": class_on(group)}, groups=group.listed, start=False)
    # A group of the administrator's, which no driver has seen.
    run("lvm", "vgcreate", "--autobackup=n", group.name, old.path, (lost := disk_of(3)).path)
    intake = Intake(driver)

    def obstacle():
        plan = intake.plan()
        assert not plan.due
        return plan.obstacle.message

    # Nothing but a read shows that the upper device hangs.
    under, upper = disk_of(3), f"{group.name}_disk_upper"
    dmsetup("create", upper, "--table", f"0 {under.size_bytes // 512} linear {under.path} 0")
    under.hang()
    with monkeypatch.context() as patch:
        patch.setattr(matcher, "READ_SECONDS", 0.5)
        assert f"/dev/mapper/{upper}" in obstacle()
    under.recover()
    dmsetup("rename", upper, "upper")
    lost.fail()
    assert "a replacement must stay blank" in obstacle()
    old.fail()
    Path("/etc/lvm/backup", group.name).unlink(missing_ok=True)
    assert f"{old.path} cannot be read, and may hold it" in obstacle()
    old.recover()
    lost.recover()

    # A signature that appears after the last check.
    with monkeypatch.context() as patch:
        race = f'[ "$1" != pvcreate ] || mkswap {new.path} >/dev/null'
        patch.setenv("PATH", shim(rig, lvm=race)["PATH"])
        (failure,) = intake.take(intake.plan())
    assert "swap" in str(failure)
    assert run("wipefs", "--noheadings", "--output=TYPE", new.path).split() == ["swap"]

    # It stops between the label and the group's metadata.
    late = group.plug(3)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", shim(rig, lvm='[ "$1" != vgextend ] || exit 5')["PATH"])
        with pytest.raises(ProgramFailed):
            intake.take(intake.plan())
    assert [each.match.device.path for each in intake.plan().due if each.match.label] == [late.path]

    run("lvm", "vgexport", group.name)
    Path("/etc/lvm/backup", group.name).unlink(missing_ok=True)
    assert obstacle().startswith(("it is exported", "it is on ", "it is read-only"))
    assert as_json(driver, "capacity")[0]["available"] == 0
    monkeypatch.setenv(*settings_of(rig, f'devices {{ filter=["a|{late.name}$|", "r|.*|"] }}').popitem())
    assert "where LVM may not use it" in obstacle()


def test_two_paths_that_only_a_label_gives_away(rig):
    group, disk = rig.blank_group(), disk_of(3)
    for path in "ab":
        dmsetup(
            "create",
            f"{group.name}_disk_{path}",
            "--table",
            f"0 {disk.size_bytes // 512} linear {disk.path} 0",
        )
    intake = Intake(rig.driver({"main": class_on(group)}, groups=group.listed, start=False))
    intake.take(intake.plan())
    plan = intake.plan()
    assert plan.survey.vg is None
    assert ["the same disk as" in reason for reason in plan.refused.values()] == [True, True]


def test_without_a_record_nothing_is_made(rig):
    ours, theirs = rig.blank_group(3), rig.group(3)
    classes = {"main": class_on(ours), "theirs": class_on(theirs)}
    listed = ours.listed | {theirs.name: {"disks": [theirs.disks[0].path]}}
    driver = rig.driver(classes, groups=listed, environment={"HEADROOM_STATE_DIR": str(rig.directory)})
    for name in classes:
        with refused(Code.RESOURCE_EXHAUSTED, "its record cannot be kept", "would not outlive a reboot"):
            driver.create("v", EXTENT, of=name)
    assert not ours.disks[0].holds(b"LABELONE")


def test_a_tenant_s_group_does_not_keep_ours_from_being_made(rig):
    group, listed = rig.group(4), rig.blank_group()
    classes = {"main": class_on(group), "listed": class_on(listed)}
    driver = rig.driver(classes, groups=listed.listed)
    tenant = device_of(group, driver.create("raw", 3 * EXTENT, "block").volume_id)
    driver.stop()
    # Like the kubelet's loop device, which the lab's filter would hide.
    dmsetup("create", "stacked", "--table", f"0 {3 * EXTENT // 512} linear {tenant} 0")
    run("lvm", "vgcreate", "--autobackup=n", listed.name, "/dev/mapper/stacked")
    blank, before = listed.plug(3), fingerprint(tenant)
    settle()
    assert driver.start().figures("listed") == (3 * EXTENT, 3 * EXTENT)
    assert blank.holds(b"LABELONE")
    assert fingerprint(tenant) == before
