"""Disks as a fleet has them: tags by pattern, sizes that change, and hosts with other settings of LVM."""

import re
import uuid
from pathlib import Path

import pytest

from tests.lab.commands import as_json, headroom
from tests.lab.contents import read
from tests.lab.disks import LAB_DISK, Disk, disk_of, dmsetup, lvs, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.fleet import CLAIM, rename
from tests.lab.mishaps import SECRET, await_healthy, has_data, secrets_in_a_new_volume, with_data
from tests.lab.rig import class_on, noise, write
from tests.lab.test_host import settings_of
from tests.lab.test_lvm_files import live_a_life, problems
from tests.lab.upkeep import members
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN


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
    eventually(lambda: not problems(driver))

    # An administrator makes a disk smaller before the device itself shrinks.
    run("lvm", "pvresize", "--yes", "--setphysicalvolumesize=17m", group.disks[1].path)
    assert driver.restart().figures() == (9 * EXTENT, 8 * EXTENT)
    raw = driver.create("raw", 8 * EXTENT, "block").volume_id
    assert not driver.attach(raw, "block").read_bytes().strip(b"\0")
    assert has_data(driver, id_)


def test_any_other_group_tells_of_an_enlarged_disk(rig):
    group, driver = rig.serve(3)
    enlargeable(group.disks[0], 2)()
    assert f"has {2 * EXTENT} bytes that the group does not use" in headroom(driver, "disks").stdout
    assert driver.figures()[0] == 3 * EXTENT
    run("lvm", *re.search("`(pvresize .*?)`", problems(driver))[1].split())
    assert driver.figures()[0] == 5 * EXTENT
    assert not problems(driver)


def test_the_new_room_of_a_disk_is_not_written_to_before_a_volume_needs_it(rig):
    group = rig.group(3)
    enlarge = enlargeable(disk := group.disks[0], 2)
    driver = rig.driver({"main": class_on(group)}, groups={group.name: {"disks": [disk.path]}})
    eventually(lambda: "reading of the free space" in driver.log)
    driver.stop()
    enlarge()
    before, readings = read(disk.path)[-2 * EXTENT :], driver.log.count("reading of the free space")
    driver.start().await_available(5 * EXTENT)
    eventually(lambda: driver.log.count("reading of the free space") > readings)
    assert read(disk.path)[-2 * EXTENT :] == before


def test_a_disk_with_metadata_at_its_end_is_enlarged(rig):
    group = rig.group(create=False)
    enlarge = enlargeable(disk := Disk(4 * EXTENT + 2 * MIB), 2)
    run("lvm", "vgcreate", "--pvmetadatacopies=2", group.name, disk.path)
    driver = rig.driver({"main": class_on(group)}, groups={group.name: {"disks": [disk.path]}})
    id_, before = with_data(driver, "v", EXTENT), driver.figures()[1]
    enlarge()
    eventually(lambda: driver.figures()[1] > before)
    raw = driver.create("raw", size := driver.figures()[1], "block").volume_id
    is_blank = not read(target := driver.attach(raw, "block")).strip(b"\0")
    data = write(target, noise(size))
    run("lvm", "vgchange", "--addtag=a_commit", group.name)
    assert has_data(rig.reboot(driver), id_)
    is_whole = read(driver.stage(raw, "block") / "headroom-device") == data
    assert (is_blank, is_whole) == (True, True)


def shrink(disk, extents):
    disk.size_bytes -= extents * EXTENT
    disk.recover()


@pytest.mark.parametrize("layout", [LINEAR, THIN], ids=["linear", "thin"])
def test_nothing_is_allocated_while_a_disk_is_smaller_than_lvm_has_it(rig, layout):
    group = rig.blank_group()
    enlarge = enlargeable(disk := group.plug(8), 8)
    driver = rig.driver({"main": class_on(group, layout, share="100%")}, groups=group.listed)
    id_, small = with_data(driver, "v", EXTENT), driver.figures()[0]
    driver.stop()
    enlarge()
    run("lvm", "pvresize", disk.path)
    rig.reboot(driver, lambda: shrink(disk, 8))
    assert driver.figures()[1] == 0
    assert "which has shrunk" in problems(driver)
    driver.stage(id_)
    with refused(Code.FAILED_PRECONDITION, "which has shrunk"):
        driver.expand(id_, small + 2 * EXTENT)
    assert has_data(rig.reboot(driver), id_)


def test_nothing_is_moved_onto_a_disk_that_has_shrunk(rig):
    group, driver = rig.serve(3)
    id_, small = with_data(driver, "v", 2 * EXTENT), disk_of(3)
    run("lvm", "vgextend", group.name, small.path)
    rig.reboot(driver, lambda: shrink(small, 2))
    assert "have shrunk" in headroom(driver, "drain", group.disks[0].path, "--apply", status=1).output
    assert has_data(driver, id_)


def test_room_that_a_disk_loses_and_regains_shows_no_old_bytes(rig):
    group = rig.blank_group(5)
    driver, (disk,) = rig.driver({"main": class_on(group)}, groups=group.listed), group.disks
    eventually(lambda: "reading of the free space" in driver.log)
    shrink(disk, 2)
    eventually(lambda: "which has shrunk" in driver.log)
    # The storage under the disk gives that room to someone else for a while.
    write(LAB_DISK, SECRET * (2 * EXTENT // len(SECRET)), disk.offset + disk.size_bytes)
    shrink(disk, -2)
    driver.await_available(5 * EXTENT)
    assert not secrets_in_a_new_volume(driver)


def test_a_failed_disk_is_listed_once_and_check_names_the_claim(rig):
    group = rig.blank_group(4, 4)
    driver = rig.driver({"main": class_on(group, MIRROR, maxVolumes=1)}, groups=group.listed)
    await_healthy(driver, id_ := driver.create("v", EXTENT, parameters=CLAIM).volume_id)
    for after in (group.disks[0].fail, rig.power_off):
        after()
        assert sorted(each["state"] for each in as_json(driver, "disks")["disks"]) == ["missing", "ok"]
    assert f"{id_} (shop/orders)" in headroom(driver, "check", status=1).stdout


def test_new_disks_beside_a_pool_can_replace_the_old_ones_until_their_room_is_needed(rig):
    group = rig.blank_group(12, 12)
    old = list(group.disks)
    classes = {"main": class_on(group, THIN | {"backing": MIRROR}, share="100%")}
    driver = rig.driver(classes, groups=group.listed)
    id_, small = with_data(driver, "v", 2 * EXTENT), driver.figures()[0]

    def plug_two():
        new = [group.plug(12) for _ in range(2)]
        eventually(lambda: driver.figures()[0] > small)
        eventually(lambda: {disk.path for disk in new} <= members(group))
        return new, driver.figures()[0]

    new, large = plug_two()
    assert large > 2 * small
    await_healthy(driver, second := with_data(driver, "w", small - 2 * EXTENT))
    # Between two orders the pool could grow on its own disks, as the third has room for its metadata.
    driver.stop()
    for leaving, coming in zip(old, new, strict=True):
        headroom(driver, "replace", leaving.path, coming.path, "--apply", "--no-wait")
    driver.start()
    eventually(lambda: driver.log.count("has ended") == 2)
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


@pytest.mark.parametrize("whose", ["driver's", "host's"])
def test_a_new_disk_under_an_old_name_keeps_the_old_one_in_the_devices_file(rig, monkeypatch, whose):
    """A disk with no serial number is listed by its name, which can change at a boot."""
    monkeypatch.setenv("LVM_SYSTEM_DIR", str(rig.directory))
    environment = settings_of(rig, "devices { use_devicesfile=1 }")
    (file := rig.directory / "devices/system.devices").parent.mkdir()
    file.write_text("VERSION=1.1.1\n")
    group, host_s = rig.blank_group(4), rig.group(2)
    old = (host_s if whose == "host's" else group).disks[0]
    listed = {group.name: {"disks": [group.pattern, old.path]}}
    driver = rig.driver({"main": class_on(group)}, groups=listed, environment=environment)
    id_, name = with_data(driver, "v", EXTENT), old.name
    assert has_data(rig.reboot(driver, lambda: rename(old, f"{name}_next")), id_)
    rig.reboot(driver, lambda: rename(disk_of(4), name)).figures()
    assert has_data(rig.reboot(driver), id_)
    assert host_s.name in run("lvm", "vgs", "--noheadings", "-o", "vg_name").split()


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
