"""Disks as a fleet has them: partitions, tags by pattern, enlarged disks, and groups that are lost."""

import contextlib
import json
import re
import shutil
import struct
import uuid
from pathlib import Path

import pytest

from tests.lab.commands import as_json, headroom
from tests.lab.disks import Disk, disk_of, dmsetup, lvs, mapped_devices, run, settle
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import await_healthy, has_data, with_data
from tests.lab.rig import SECRETS, checksum, class_on, noise, write
from tests.lab.test_blank_disks import Intake
from tests.lab.test_host import settings_of
from tests.lab.test_lvm_files import live_a_life, problems
from tests.lab.upkeep import members
from tests.pools import EXTENT, MIB, MIRROR, THIN

CLAIM = {"csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": "orders"}
LABELS = Path("/dev/disk/by-partlabel")


@pytest.fixture
def undo(rig):
    with contextlib.ExitStack() as stack:
        yield stack


def partitioned(undo, *mebibytes):
    """A drive, and its partitions."""
    disk, table, start = Disk((1 + sum(mebibytes)) * MIB), b"", 2048
    for size in mebibytes:
        table, start = table + struct.pack("<4xB3xII", 0x83, start, size * 2048), start + size * 2048
    write(disk.path, table.ljust(64, b"\0") + b"\x55\xaa", 446)
    loop = run("losetup", "--find", "--show", "--partscan", disk.path).strip()
    undo.callback(run, "losetup", "--detach", loop)
    settle()
    return loop, [f"{loop}p{number + 1}" for number in range(len(mebibytes))]


def test_a_partition_is_taken_only_by_name_and_never_for_two_legs(rig, undo):
    (_, (system, free, beside)), (other, (labelled, unnamed)) = (
        partitioned(undo, 9, 21, 21),
        partitioned(undo, 21, 21),
    )
    run("mkfs.ext4", "-q", system)
    (root := rig.directory / "root").mkdir()
    run("mount", system, root)
    LABELS.mkdir(parents=True, exist_ok=True)
    undo.callback(shutil.rmtree, LABELS)
    (LABELS / "headroom-1").symlink_to(labelled)
    # The lab's own filter hides loop devices, and the disks under these two must not be seen as well.
    (rig.directory / "lvm.conf").write_text(
        Path("/etc/lvm/lvm.conf").read_text().replace(', "r|^/dev/loop|"', "")
    )
    group = rig.group(create=False)
    listed = {group.name: {"disks": [system, free, beside, f"{LABELS}/headroom-*", f"{other}p*"]}}
    before = checksum(unnamed), checksum(beside)
    environment = {"LVM_SYSTEM_DIR": str(rig.directory)}
    driver = rig.driver(
        {"main": class_on(group, MIRROR, maxVolumes=1)}, groups=listed, environment=environment
    )
    undo.callback(rig.power_off)
    assert driver.figures() == (4 * EXTENT, 4 * EXTENT)
    assert has_data(driver, with_data(driver, "v", 4 * EXTENT))
    for path, words in (
        (system, "it is mounted"),
        (unnamed, "it is a partition"),
        (beside, "the group has another partition"),
    ):
        assert f"does not take {path}: {words}" in driver.log
    assert (checksum(unnamed), checksum(beside)) == before


def test_patterns_give_disks_their_tags(rig):
    group = rig.blank_group(3, 5)
    fast, slow = group.disks
    later = f"/dev/mapper/{group.name}_disk_fast"
    listed = [{"match": fast.path, "tag": "fast"}, {"match": f"{later}*", "tag": "fast"}, group.pattern]
    classes = {name: class_on(group, diskTag=name) for name in ("fast", "slow")}
    driver = rig.driver(classes, groups={group.name: {"disks": listed}})
    assert (driver.figures("fast")[0], driver.figures("slow")[0]) == (3 * EXTENT, 0)
    dmsetup("rename", disk_of(4).name, Path(later).name)
    driver.await_available(7 * EXTENT, "fast")

    # A tag that is configured later reaches the disks that the group has.
    driver.groups[group.name]["disks"].append({"match": slow.path, "tag": "slow"})
    assert driver.restart(classes).figures("slow")[0] == 5 * EXTENT


def enlargeable(disk, extents):
    """Returns a function that gives the disk so many more extents, which hold noise."""
    Disk.next_offset += extents * EXTENT

    def enlarge():
        disk.size_bytes += extents * EXTENT
        disk.recover()
        disk.write_noise(disk.size_bytes - extents * EXTENT, disk.size_bytes)

    return enlarge


@pytest.mark.everywhere
def test_a_listed_group_uses_the_room_of_an_enlarged_disk(rig):
    group = rig.blank_group()
    first, second = (enlargeable(group.plug(3), 2) for _ in range(2))
    driver = rig.driver({"main": class_on(group)}, groups=group.listed)
    id_ = with_data(driver, "v", EXTENT)
    first()
    driver.await_available(7 * EXTENT)
    rig.reboot(driver, second)
    assert driver.figures() == (10 * EXTENT, 9 * EXTENT)
    assert not problems(driver)

    # An administrator makes a disk smaller before the device itself shrinks.
    run("lvm", "pvresize", "--yes", "--setphysicalvolumesize=17m", group.disks[1].path)
    assert driver.restart().figures() == (9 * EXTENT, 8 * EXTENT)
    raw = driver.create("raw", 8 * EXTENT, "block").volume_id
    assert not driver.attach(raw, "block").read_bytes().strip(b"\0")
    assert has_data(driver, id_)


def test_a_failed_disk_is_listed_once_and_check_names_the_claim(rig):
    group = rig.blank_group(4, 4)
    driver = rig.driver({"main": class_on(group, MIRROR, maxVolumes=1)}, groups=group.listed)
    await_healthy(driver, id_ := driver.create("v", EXTENT, parameters=CLAIM).volume_id)
    for after in (group.disks[0].fail, rig.power_off):
        after()
        assert sorted(each["state"] for each in as_json(driver, "disks")["disks"]) == ["missing", "ok"]
    assert f"{id_} (shop/orders)" in headroom(driver, "check", status=1).stdout


def test_any_other_group_tells_of_an_enlarged_disk(rig):
    group, driver = rig.serve(3)
    enlargeable(group.disks[0], 2)()
    assert f"has {2 * EXTENT} bytes that the group does not use" in headroom(driver, "disks").stdout
    assert driver.figures()[0] == 3 * EXTENT
    run("lvm", *re.search("`(pvresize .*?)`", problems(driver))[1].split())
    assert driver.figures()[0] == 5 * EXTENT
    assert not problems(driver)


@pytest.mark.parametrize("is_listed", [pytest.param(True, marks=pytest.mark.everywhere), False])
def test_a_group_that_is_gone_is_given_up_by_one_command(rig, is_listed):
    group = rig.blank_group(6) if is_listed else rig.group(6)
    classes = {"main": class_on(group, encrypted=True)}
    driver = rig.driver(classes, groups=group.listed if is_listed else None)
    driver.secrets, (disk,) = SECRETS, group.disks
    id_ = driver.create("v", EXTENT, parameters=CLAIM).volume_id
    write(driver.stage(id_) / "file", noise(MIB))
    assert "shop/orders" in headroom(driver, "disks").stdout

    def forget(*options, status=0):
        return headroom(driver, "forget-group", group.name, *options, status=status).output

    assert f"its disk {disk.path} is here" in forget("--apply", status=1)
    assert "no class has the group" in headroom(driver, "forget-group", "other", status=1).output
    disk.fail()
    assert [each["state"] for each in as_json(driver, "disks")["disks"]] == ["missing"] * is_listed
    assert f"headroom forget-group {group.name}" in problems(driver, 1)
    assert "Stop the pods" in forget("--apply", status=1)
    driver.unstage(id_)
    (lost,) = json.loads(forget("--json"))["lost"]
    assert lost["claim"] == ("orders" if Path("/etc/lvm/backup", group.name).exists() else None)
    assert id_.startswith(lost["id"])
    with refused(Code.UNAVAILABLE, "the device is gone"):
        driver.delete(id_)

    forget("--apply")
    assert "nothing to do" in forget("--apply")
    assert not [name for name in mapped_devices() if "vol_" in name]
    for _ in range(2):
        with refused(Code.NOT_FOUND):
            driver.stage(id_)
        driver.delete(id_)
        driver.restart()

    # If the disk does return, only an import brings its volumes back.
    disk.recover()
    with refused(Code.FAILED_PRECONDITION, "was given up"):
        driver.stage(id_)
    headroom(driver, "import", disk.path, "--apply")
    assert has_data(driver, id_)


@pytest.fixture
def boot(rig, undo):
    """A function that gives the kernel another ID, as a real boot does."""
    file, kernel_s = rig.directory / "boot_id", "/proc/sys/kernel/random/boot_id"
    file.write_text(Path(kernel_s).read_text())
    run("mount", "--bind", file, kernel_s)
    undo.callback(run, "umount", kernel_s)
    return lambda: file.write_text(f"{uuid.uuid4()}\n")


def test_an_ephemeral_group_is_made_anew_only_after_a_boot_that_left_nothing(rig, boot):
    group = rig.blank_group(6, 6)
    listed = {group.name: {"disks": [group.pattern], "ephemeral": True}}
    driver = rig.driver({"main": class_on(group, MIRROR, maxVolumes=2)}, groups=listed)
    id_, figures = with_data(driver, "v", EXTENT), driver.figures()
    assert has_data(rig.reboot(driver, boot), id_)
    rig.power_off()
    contents = [Path(disk.path).read_bytes() for disk in group.disks]

    def blank(*disks):
        for disk in disks:
            run("blkdiscard", "--force", "--zeroout", disk.path)

    def obstacle():
        plan = Intake(driver).plan()
        assert not plan.due
        return plan.obstacle.message

    blank(*group.disks)
    assert "it was here before" in obstacle()
    boot()
    write(group.disks[0].path, contents[0])
    assert "a replacement must stay blank" in obstacle()
    write(group.disks[0].path, bytes(MIB))
    assert "may hold a part of it" in obstacle()
    group.disks[0].fail()
    assert "cannot be read, and may hold it" in obstacle()
    group.disks[0].recover()
    blank(group.disks[0])

    assert driver.start().figures() == (figures[0], figures[0])
    with refused(Code.NOT_FOUND):
        driver.stage(id_)
    with refused(Code.NOT_FOUND):
        driver.create("clone", EXTENT, source=id_)
    driver.delete(id_)
    assert has_data(driver, again := with_data(driver, "v", EXTENT))
    assert again != id_


def test_new_disks_beside_a_pool_can_replace_the_old_ones_until_their_room_is_needed(rig):
    group = rig.blank_group(12, 12)
    old = list(group.disks)
    classes = {"main": class_on(group, THIN | {"backing": MIRROR}, share="100%")}
    driver = rig.driver(classes, groups=group.listed)
    id_, small = with_data(driver, "v", 2 * EXTENT), driver.figures()[0]

    def plug_two():
        new = [group.plug(12) for _ in range(2)]
        eventually(lambda: {disk.path for disk in new} <= members(group))
        return new, driver.figures()[0]

    new, large = plug_two()
    assert large > 2 * small
    await_healthy(driver, second := with_data(driver, "w", small - 2 * EXTENT))
    for leaving, coming in zip(old, new, strict=True):
        headroom(driver, "replace", leaving.path, coming.path, "--apply")
    assert members(group) == {disk.path for disk in new}
    assert driver.figures() == (small, 0)

    assert plug_two()[1] == large
    raw = driver.create("raw", large - small, "block").volume_id
    assert driver.figures() == (large, 0)
    data = write(target := driver.attach(raw, "block"), noise(large - small))
    assert target.read_bytes() == data
    assert has_data(driver, id_)
    assert has_data(driver, second)


def test_an_overprovisioned_pool_spreads_before_it_is_full(rig):
    group = rig.group(10, noisy=True)
    driver = rig.driver({"main": class_on(group, THIN | {"overprovision": 3}, share="100%")})
    size = driver.figures()[0] // 3
    target = driver.attach(driver.create("raw", 2 * size, "block").volume_id, "block")
    group.add_disk(10)
    figures = driver.figures()
    assert lvs(f"{group.name}/{THIN['pool']}", fields="lv_size") == [{"lv_size": str(size)}]
    assert write(target, noise(2 * size)) == target.read_bytes()
    assert driver.figures()[0] == figures[0]


def test_a_host_that_uses_a_devices_file_by_default(rig, monkeypatch):
    """As RHEL 9 does, whose lvm.conf says so only in a comment."""
    group, system, unlisted = rig.blank_group(4), disk_of(2), rig.group(2)
    stock = Path("/etc/lvm/lvm.conf").read_text()
    (rig.directory / "lvm.conf").write_text(stock.replace("# use_devicesfile = 0", "# use_devicesfile = 1"))
    file = rig.directory / "devices/system.devices"
    file.parent.mkdir()
    file.write_text(
        theirs := f"VERSION=1.1.7\nIDTYPE=new_kind IDNAME=id DEVNAME={system.path} PVID=. NEW=1\n"
    )
    monkeypatch.setenv("LVM_SYSTEM_DIR", str(rig.directory))
    classes = {"main": class_on(group), "unlisted": class_on(unlisted)}
    driver = rig.driver(classes, groups=group.listed, environment={"LVM_SYSTEM_DIR": str(rig.directory)})
    assert (driver.figures()[0], driver.figures("unlisted")[0]) == (4 * EXTENT, 0)
    id_, new = with_data(driver, "v", EXTENT), disk_of(4)
    headroom(driver, "replace", group.disks[0].path, new.path, "--apply")
    assert file.read_text().startswith(theirs)
    assert has_data(rig.reboot(driver), id_)
    seen = run("lvm", "vgs", "--config=devices/use_devicesfile=1", "--noheadings", "-o", "pv_name")
    assert seen.split() == [new.path]

    # Where the file cannot be written, the disks that it lists are still taken.
    listed, unlisted = disk_of(4), disk_of(4)
    run("lvm", "lvmdevices", "--config=devices/use_devicesfile=1", "--adddev", listed.path)
    run("mount", "--bind", "--read-only", file.parent, file.parent)
    refusal = headroom(driver, "replace", new.path, unlisted.path, "--apply", status=1).output
    assert "cannot be written" in refusal
    headroom(driver, "replace", new.path, listed.path, "--apply")
    assert has_data(driver, id_)


@pytest.mark.parametrize("source", ["uname", "machineid", "appmachineid"])
def test_a_pod_has_the_host_s_system_id(rig, monkeypatch, source):
    Path("/etc/machine-id").write_text(f"{uuid.uuid4().hex}\n")
    run("hostname", "the-host")
    environment = settings_of(rig, f'global {{ system_id_source="{source}" }}')
    monkeypatch.setenv("LVM_SYSTEM_DIR", str(rig.directory))
    own, blank = rig.group(6, 6), rig.blank_group(4)
    classes = {"main": class_on(own, MIRROR), "made": class_on(blank)}
    environment |= {"HEADROOM_HOST_INIT": "/proc/1", "KUBERNETES_SERVICE_HOST": "192.0.2.1"}
    driver = rig.driver(classes, groups=blank.listed, environment=environment, start=False)
    as_a_pod = 'hostname pod && mount --bind /dev/null /etc/machine-id && exec "$@"'
    driver.launch("unshare", "--uts", "--mount", "sh", "-c", as_a_pod, "sh")
    live_a_life(driver)
    host_s = run("lvm", "systemid").partition(":")[2].strip()
    assert run("lvm", "vgs", "--noheadings", "-o", "systemid").split() == [host_s] * 2
