"""Standby disks and `repairAfter`."""

import pytest

from tests.lab.commands import as_json, headroom
from tests.lab.disks import disk_of, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import await_healthy, has_data, raid_legs, with_data
from tests.lab.rig import class_on, lv_of, noise, write
from tests.lab.upkeep import assert_tidy, await_no_order, members, state_of
from tests.pools import EXTENT, MIB, MIRROR, THIN


@pytest.mark.long
def test_the_smallest_standby_disk_that_will_do_steps_in(rig):
    group = rig.blank_group(16, 16)
    old, other = group.disks
    # They match the pattern of `disks` too.
    small, fitting, large = (group.plug(extents) for extents in (3, 16, 30))
    listed = {
        "disks": [group.pattern],
        "standby": [small.path, fitting.path, large.path],
        "repairAfter": "2s",
        "backgroundRate": "50Mi",
    }
    classes = {
        "mirror": class_on(group, MIRROR, share="50%"),
        "thin": class_on(group, THIN | {"backing": MIRROR}, share="50%"),
    }
    driver = rig.driver(classes, groups={group.name: listed})
    eventually(lambda: driver.figures("thin")[1])
    ids = [with_data(driver, of, EXTENT, of=of) for of in classes]
    before = [driver.figures(of) for of in classes]
    assert (members(group), state_of(driver, large)["state"]) == ({old.path, other.path}, "standby")

    old.fail()
    eventually(lambda: members(group) == {other.path, fitting.path})
    await_no_order(group)
    assert [driver.figures(of) for of in classes] == before
    assert_tidy(group)
    old.recover()
    assert [state_of(driver, disk)["state"] for disk in (old, small, large)] == [
        "former",
        "standby",
        "standby",
    ]
    rig.reboot(driver, other.fail)
    assert all(has_data(driver, id_) for id_ in ids)


@pytest.mark.long
def test_a_disk_that_returns_in_time_is_brought_back_into_step(rig):
    group, spare = rig.group(8, 8), disk_of(8)
    listed = {group.name: {"standby": [spare.path], "repairAfter": "1h"}}
    driver = rig.driver({"main": class_on(group, MIRROR)}, groups=listed)
    id_, before = with_data(driver, "v", EXTENT), driver.figures()
    path = driver.stage(id_)
    for name, changed in (("first", False), ("second", True)):
        group.disks[0].fail()
        write(path / name, noise(MIB // 4))
        if changed:  # LVM then takes the disk for missing until it is told otherwise.
            run("lvm", "lvchange", "--addtag=meanwhile", lv_of(group, id_))
        group.disks[0].replug()
        await_healthy(driver, id_)
        await_no_order(group)
    assert (driver.figures(), set(raid_legs().values()), spare.holds(b"LABELONE")) == (before, {"AA"}, False)
    rig.reboot(driver, group.disks[1].fail)
    assert (driver.stage(id_) / "second").read_bytes() == noise(MIB // 4)


@pytest.mark.long
def test_a_standby_disk_never_costs_a_volume(rig):
    group, spare = rig.group(8, 8), disk_of(8)
    listed = {group.name: {"standby": [spare.path], "repairAfter": "1s"}}
    driver = rig.driver({"mirror": class_on(group, MIRROR), "plain": class_on(group)}, groups=listed)
    mirror, plain = with_data(driver, "m", EXTENT), with_data(driver, "p", 8 * EXTENT, of="plain")
    old = group.disks[0]
    assert "it has 1 blank standby disk" in headroom(driver, "check").stdout
    old.fail()
    eventually(lambda: f"--lose {plain}" in driver.log)
    await_healthy(driver, mirror)
    assert f"--lose {plain}" in as_json(driver, "disks")["groups"][0]["note"]
    assert driver.condition(plain).message.startswith("partial")

    # It returns after all, and what it holds is moved off it.
    rig.reboot(driver, old.recover)
    headroom(driver, "replace", old.path, spare.path, "--apply")
    assert members(group) == {group.disks[1].path, spare.path}
    assert "it has no blank standby disk" in headroom(driver, "check").stdout
    rig.reboot(driver, old.fail)
    assert has_data(driver, plain)


@pytest.mark.long
@pytest.mark.parametrize("comes", [True, False], ids=["late", "never"])
def test_a_stale_disk_is_not_taken_back_without_the_newer_one(rig, comes):
    group = rig.group(8, 8)
    driver = rig.driver({"main": class_on(group, MIRROR)}, groups={group.name: {"repairAfter": "1s"}})
    id_, (stale, newer) = with_data(driver, "v", EXTENT), group.disks
    group.add_disk(2)
    stale.fail()
    write(driver.stage(id_) / "later", noise(MIB // 4))
    run("lvm", "lvchange", "--addtag=meanwhile", lv_of(group, id_))
    rig.reboot(driver, lambda: (stale.recover(), newer.fail()))
    assert "may have missed writes" in headroom(driver, "rejoin", stale.path, "--apply", status=1).output
    assert "--lose" not in headroom(driver, "forget", newer.path, status=1).stdout
    with refused(Code.FAILED_PRECONDITION, "partial"):
        driver.stage(id_)
    if comes:
        newer.recover()
        await_healthy(driver, id_)
    else:
        headroom(driver, "rejoin", stale.path, "--stale", "--apply")
    assert has_data(driver, id_)
    assert (driver.staging(id_) / "later").exists() == comes
