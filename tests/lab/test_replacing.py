"""`replace`, `forget` and `rejoin` for a disk that has failed."""

import pytest

from tests.lab.commands import as_json, headroom
from tests.lab.disks import disk_of, lvs, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import (
    SECRET,
    await_healthy,
    disks_of,
    has_data,
    no_disk_taken_back,
    raid_legs,
    with_data,
    with_secret,
)
from tests.lab.rig import class_on, lv_of, noise, write
from tests.lab.upkeep import RAID_LAYOUTS, Busy, assert_tidy, await_no_order, members, state_of
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN, striped


@pytest.mark.long
@pytest.mark.parametrize(("layout", "legs"), RAID_LAYOUTS.values(), ids=RAID_LAYOUTS)
def test_a_failed_disk_is_replaced_on_every_layout(rig, layout, legs):
    group, driver = rig.serve(*[10] * legs, layout=layout)
    mounted, inactive = (with_data(driver, name, EXTENT) for name in "ab")
    before = driver.figures()
    rig.reboot(driver, group.disks[0].fail)
    write(driver.stage(mounted) / "later", noise(MIB // 4))
    new = disk_of(10)
    report = as_json(driver, "replace", "missing", new.path, "--apply")
    assert (report["done"], tuple(report["classes"][0]["after"].values())) == (True, before)
    assert driver.figures() == before
    await_healthy(driver, mounted, inactive)
    assert_tidy(group)
    rig.reboot(driver, group.disks[1].fail)
    assert has_data(driver, mounted)
    assert has_data(driver, inactive)
    assert (driver.staging(mounted) / "later").read_bytes() == noise(MIB // 4)


@pytest.mark.long
@pytest.mark.everywhere
def test_a_failed_disk_under_a_copy_a_pool_and_a_wipe(rig):
    node = Busy(rig)
    driver, group, new = node.driver, node.group, disk_of(node.EXTENTS)
    deleted = with_secret(driver, "deleted", EXTENT)
    node.start_snapshot()
    node.disk.fail()
    node.write_later()
    driver.delete(deleted)
    sequence, plan = group.sequence(), headroom(driver, "replace", node.disk.path, new.path).stdout
    assert "rebuild a leg of the metadata of thin pool pool" in plan
    assert f"REMOVE {deleted}, which was deleted" in plan
    assert (group.sequence(), new.holds(b"LABELONE")) == (sequence, False)

    node.gate.open()
    headroom(driver, "replace", node.disk.path, new.path, "--apply")
    assert members(group) == {node.other.path, new.path}
    assert not node.other.holds(SECRET)
    assert_tidy(group)
    assert "nothing to do" in headroom(driver, "replace", node.disk.path, new.path, "--apply").stdout
    node.survives_the_loss_of(node.other)


@pytest.mark.long
def test_a_disk_that_came_back(rig):
    node = Busy(rig)
    node.disk.fail()
    node.write_later()
    run("lvm", "lvchange", "--addtag=meanwhile", lv_of(node.group, node.mirror))
    with no_disk_taken_back():
        node.disk.replug()
        assert f"headroom rejoin {node.disk.path}" in node.driver.condition(node.thin).message
        assert state_of(node.driver, node.disk)["state"] == "returned"
    headroom(node.driver, "rejoin", node.disk.path, "--apply")
    node.survives_the_loss_of(node.other)


@pytest.mark.long
def test_a_forgotten_disk_is_replaced_later(rig):
    node = Busy(rig, tag="fast")
    driver, group, before = node.driver, node.group, node.driver.figures("mirror")
    gone = with_secret(driver, "gone", EXTENT)
    node.disk.fail()
    headroom(driver, "forget", "missing", "--apply")
    assert members(group) == {node.other.path}
    assert driver.condition(node.mirror).message.startswith("degraded: 1 of 2 legs have no disk")
    assert "nothing to do" in headroom(driver, "forget", "missing", "--apply").stdout

    # The group can be changed again, and a volume with a vacant leg can be wiped.
    driver.delete(driver.create("thin too", EXTENT, of="thin").volume_id)
    driver.delete(gone)
    eventually(lambda: len(group.volumes()) == 3)
    assert not node.other.holds(SECRET)
    rig.reboot(driver)
    node.write_later()
    headroom(driver, "replace", "missing", disk_of(node.EXTENTS).path, "--apply")
    # LVM's spare went with the disk.
    assert driver.figures("mirror") in (before, tuple(each + EXTENT for each in before))
    assert_tidy(group)
    node.survives_the_loss_of(node.other)


@pytest.mark.long
def test_a_volume_with_no_copy_left_goes_only_if_it_is_named(rig):
    group = rig.group(12, 12)
    classes = {"striped": striped("striped", 2), "mirror": MIRROR}
    driver = rig.driver({name: class_on(group, layout) for name, layout in classes.items()})
    (old, other), new = group.disks, disk_of(12)
    lost, mirror = with_secret(driver, "lost", 2 * EXTENT), with_data(driver, "m", EXTENT, of="mirror")
    group.add_foreign("theirs", 1, old.path)
    run("lvm", "lvcreate", "-y", "--type=raid1", "-l1", "-n", "their_mirror", group.name)
    old.fail()
    command = ("replace", "missing", new.path, "--apply")
    assert "has not lost its last copy" in headroom(driver, *command, "--lose", mirror, status=1).output
    assert "is no volume" in headroom(driver, *command, "--lose", "a typo", status=1).output
    assert not new.holds(b"LABELONE")

    report = as_json(driver, *command, status=1)
    assert {each["name"] for each in report["left"]} == {lost, "theirs", "their_mirror"}
    assert driver.condition(mirror).message == "healthy"
    assert len(group.volumes()) == 4
    report = as_json(driver, *command, "--lose", lost, "--move", "their_mirror", status=1)
    assert [each["name"] for each in report["left"]] == ["theirs"]
    headroom(driver, *command, "--lose", lost, "--lose", "theirs")
    assert (set(driver.volumes()), len(group.volumes())) == ({mirror}, 2)
    assert not other.holds(SECRET)
    assert not any(row["lv_health_status"] for row in lvs(group.name, fields="lv_health_status"))
    assert_tidy(group)


@pytest.mark.long
def test_a_pool_with_no_copy_left_goes_with_all_its_volumes_or_not_at_all(rig):
    group, driver = rig.serve(12, 12, layout=THIN | {"backing": striped("striped", 2)}, share="100%")
    total = eventually(lambda: driver.figures()[1])
    ids = [with_secret(driver, name, EXTENT) for name in "ab"]
    driver.stage(ids[1], "block")
    group.disks[0].fail()
    command = ("replace", "missing", disk_of(12).path, "--apply", "--lose", ids[0])
    assert "is in use" in headroom(driver, *command, "--lose", ids[1], status=1).output
    assert [each["name"] for each in as_json(driver, *command, status=1)["left"]] == [ids[1]]
    assert set(driver.volumes()) == set(ids)
    rig.reboot(driver)
    headroom(driver, *command, "--lose", ids[1])
    driver.await_available(total)
    assert not group.disks[1].holds(SECRET)


@pytest.mark.long
def test_a_leg_on_two_disks_is_rebuilt_with_a_disk_of_the_old_size(rig):
    group, driver = rig.serve(*[6] * 4, layout=MIRROR, maxVolumes=1)
    total, _ = driver.figures()
    id_ = with_data(driver, "wide", total)
    group.disks[0].fail()
    headroom(driver, "replace", "missing", disk_of(6).path, "--apply")
    assert (driver.figures(), driver.condition(id_).message) == ((total, 0), "healthy")
    assert_tidy(group)
    leg = disks_of(group, f"{id_.partition('.')[0]}_rimage_0")
    rig.reboot(
        driver, (leg[0] if len(leg) == 2 else disks_of(group, f"{id_.partition('.')[0]}_rimage_1")[0]).fail
    )
    assert has_data(driver, id_)


@pytest.mark.long
def test_two_failed_disks_are_replaced_one_after_the_other(rig):
    group, driver = rig.serve(*[8] * 5, layout=striped("raid6", 3))
    id_, before = with_data(driver, "v", 3 * EXTENT), driver.figures()
    for disk in group.disks[:2]:
        disk.fail()
    assert "could be any of" in headroom(driver, "forget", "missing", status=1).output
    headroom(driver, "replace", group.disks[1].path, disk_of(8).path, "--apply", status=1)
    headroom(driver, "replace", group.disks[0].path, disk_of(8).path, "--apply")
    assert (driver.figures(), driver.condition(id_).message) == (before, "healthy")
    # A command waits only for its own order.
    eventually(lambda: f"replace {group.disks[1].path} of group {group.name} has ended" in driver.log)
    assert_tidy(group)
    rig.reboot(driver, lambda: [disk.fail() for disk in group.disks[2:4]])
    assert has_data(driver, id_)


@pytest.mark.long
def test_the_new_disk_fails_too_and_the_old_one_returns(rig):
    group = rig.group(12, 12)
    driver = rig.driver({"main": class_on(group, MIRROR)})
    ids, before = [with_secret(driver, name, 3 * EXTENT) for name in "ab"], driver.figures()
    (old, _), second, third = group.disks, disk_of(12), disk_of(12)
    driver.groups = {group.name: {"backgroundRate": "1Mi"}}
    driver.restart({"main": class_on(group, MIRROR)})
    old.fail()
    headroom(driver, "replace", "missing", second.path, "--apply", "--no-wait")
    eventually(lambda: "rebuilding a leg" in driver.log)
    eventually(lambda: "syncing" in driver.condition(ids[0]).message + driver.condition(ids[1]).message)
    driver.groups = None
    driver.configure({"main": class_on(group, MIRROR)})
    rig.reboot(driver, lambda: (second.fail(), old.recover()))
    headroom(driver, "replace", second.path, third.path, "--apply")
    eventually(lambda: members(group) == {group.disks[1].path, third.path})
    driver.await_available(before[1])
    assert not old.holds(SECRET)
    eventually(lambda: state_of(driver, old)["state"] == "former")
    rig.reboot(driver, group.disks[1].fail)
    for id_ in ids:
        assert (driver.stage(id_, "block") / "headroom-device").read_bytes() == SECRET * (
            3 * EXTENT // len(SECRET)
        )


@pytest.mark.long
def test_the_last_whole_leg_fails_during_a_rebuild(rig):
    group, driver = rig.serve(12, 12, layout=MIRROR)
    id_, (old, other), new = with_secret(driver, "v", 8 * EXTENT), group.disks, disk_of(12)
    driver.groups = {group.name: {"backgroundRate": "1Mi"}}
    driver.restart({"main": class_on(group, MIRROR)})
    old.fail()
    headroom(driver, "replace", "missing", new.path, "--apply", "--no-wait")
    eventually(lambda: "syncing" in driver.condition(id_).message or "aA" in raid_legs().values())
    rig.reboot(driver, other.fail)
    with refused(Code.FAILED_PRECONDITION, "is partial", "Bring the disk back"):
        driver.stage(id_, "block")
    assert f"--lose {id_}" in headroom(driver, "forget", other.path, "--apply", status=1).stdout
    driver.groups = None
    driver.configure({"main": class_on(group, MIRROR)})
    rig.reboot(driver, other.recover)
    eventually(lambda: state_of(driver, other)["state"] in ("returned", "ok"))
    headroom(driver, "rejoin", other.path, "--apply")
    await_no_order(group)
    await_healthy(driver, id_)
    rig.reboot(driver, other.fail)
    assert (driver.stage(id_, "block") / "headroom-device").read_bytes() == SECRET * (
        8 * EXTENT // len(SECRET)
    )


def test_a_replaced_disk_that_turns_up_is_not_used(rig):
    group, driver = rig.serve(8, 8, layout=MIRROR)
    id_, before = with_data(driver, "v", EXTENT), driver.figures()
    (old, other), new = group.disks, disk_of(8)
    old.fail()
    driver.stop()
    headroom(driver, "replace", "missing", new.path, "--apply")
    rig.reboot(driver, old.recover)
    entry = state_of(driver, old)
    assert (entry["state"], "still holds old copies" in entry["reason"]) == ("former", True)
    assert (driver.figures(), members(group)) == (before, {other.path, new.path})
    assert "it was replaced" in headroom(driver, "replace", new.path, old.path, status=1).output
    # Alone, it would show the volume as it was when it failed.
    rig.reboot(driver, lambda: (other.fail(), new.fail()))
    with refused(Code.UNAVAILABLE):
        driver.stage(id_)


def test_a_wrong_disk_or_new_changes_nothing(rig):
    group, driver = rig.serve(8, 8, 8, layout=LINEAR)
    driver.create("v", 12 * EXTENT)
    used = sorted(group.disks, key=lambda disk: -state_of(driver, disk)["used"])
    formatted, written, small, coarse = disk_of(8), disk_of(8), disk_of(4), disk_of(8, sector_bytes=4096)
    run("mkfs.ext4", "-q", formatted.path)
    write(written.path, SECRET, MIB)
    sequence, full = group.sequence(), used[0].path
    for arguments, words in [
        (("replace", "/dev/null", small.path), "is no disk of"),
        (("replace", formatted.path, small.path), "is no disk of"),
        (("replace", "missing", small.path), "no disk is missing"),
        (("replace", " ", small.path), "is not a disk's path"),
        (("replace", full, full), "the same disk"),
        (("replace", full, "/dev/null"), "is not a block device"),
        (("replace", full, "/dev/mapper/disk*"), "is not a block device"),
        (("replace", full, formatted.path), "it has a signature: ext4"),
        (("replace", full, written.path), "it may hold data"),
        (("replace", full, coarse.path), "its sectors have 4096 bytes"),
        (("replace", full, used[1].path), "not empty"),
        (("replace", full, small.path), f"it needs {8 * EXTENT} bytes, and only {4 * EXTENT} are free"),
        (("forget", full), "is here"),
        (("drain", full, "--cancel"), "no work"),
    ]:
        assert words in headroom(driver, *arguments, "--apply", status=1).output
    assert group.sequence() == sequence
    assert not any(disk.holds(b"LABELONE") for disk in (formatted, written, small, coarse))
