"""Disks that fail, and the way back."""

import pytest

from tests.lab.commands import headroom
from tests.lab.disks import disk_of, lvs, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import has_data, with_data
from tests.lab.rig import class_on, lv_of, noise, write
from tests.pools import EXTENT, MIB, MIRROR, layout_id, striped


@pytest.mark.parametrize(
    ("layout", "legs"),
    [(MIRROR, 2), (striped("raid5", 2), 3), (striped("raid10", 2), 4), (striped("raid6", 3), 5)],
    ids=lambda value: layout_id(value) if isinstance(value, dict) else "",
)
def test_a_redundant_volume_mounts_degraded_and_is_repaired(rig, layout, legs):
    group, other = rig.group(*[14] * legs), rig.group(10)
    driver = rig.driver({"main": class_on(group, layout), "other": class_on(other)})
    total, _ = driver.figures()
    kept, dropped = (with_data(driver, name, 2 * EXTENT) for name in ("kept", "dropped"))
    unused = driver.create("unused", 1).volume_id
    eventually(lambda: driver.condition(unused).message == "healthy")
    run("lvm", "vgchange", "-an", group.name)
    group.disks[0].fail()

    assert driver.restart().figures() == (total, 0)
    with refused(Code.RESOURCE_EXHAUSTED, "missing the disk"):
        driver.create("new", 1)
    assert (driver.attach(kept) / "file").read_bytes() == noise(MIB)
    write(driver.target(kept) / "later", b"written while degraded")
    driver.stage(unused)
    for condition in (driver.condition(kept), driver.stats(kept).volume_condition):
        assert condition.abnormal
        assert f"degraded: 1 of {legs} legs" in condition.message
    driver.delete(dropped)
    with_data(driver, "elsewhere", EXTENT, of="other")

    # An administrator may still do it by hand.
    new = group.add_disk(14)
    for row in lvs(group.name, "--select", "lv_health_status=partial", fields="lv_full_name"):
        run("lvm", "lvchange", "-ay", "-K", row["lv_full_name"])
        run("lvm", "lvconvert", "--yes", "--repair", row["lv_full_name"], new.path)
    run("lvm", "vgreduce", "--removemissing", group.name)

    eventually(lambda: driver.condition(kept).message == driver.condition(unused).message == "healthy")
    available = total - sum(
        volume.capacity_bytes for id_, volume in driver.volumes().items() if id_ in (kept, unused)
    )
    driver.await_available(available)
    assert driver.figures() == (total, available)
    driver.create("rest", available)
    group.check_legs_apart()

    # The new disk really holds the data: lose another.
    driver.detach(kept)
    run("lvm", "lvchange", "-an", lv_of(group, kept))
    group.disks[1].fail()
    assert (driver.attach(kept) / "later").read_bytes() == b"written while degraded"


@pytest.mark.everywhere
def test_a_mounted_mirror_carries_on(rig):
    group, driver = rig.serve(14, 14, layout=MIRROR)
    id_ = with_data(driver, "v", 2 * EXTENT)
    target = driver.attach(id_)
    group.disks[1].fail()
    write(target / "later", noise(MIB, seed=1))
    assert driver.stats(id_).volume_condition.abnormal
    driver.detach(id_)
    assert (driver.attach(id_) / "later").read_bytes() == noise(MIB, seed=1)


@pytest.mark.parametrize("active", [True, False], ids=["active", "inactive"])
@pytest.mark.everywhere
def test_a_partial_volume_is_refused(rig, active):
    group, driver = rig.serve(4, 6)
    whole = with_data(driver, "whole", 5 * EXTENT)
    partial = with_data(driver, "partial", 5 * EXTENT)
    if not active:
        run("lvm", "vgchange", "-an", group.name)
    group.disks[0].fail()
    with refused(Code.FAILED_PRECONDITION, "partial"):
        driver.stage(partial)
    assert driver.condition(partial).abnormal
    assert (driver.attach(whole) / "file").read_bytes() == noise(MIB)
    assert not driver.condition(whole).abnormal
    group.disks[0].recover()
    assert (driver.attach(partial) / "file").read_bytes() == noise(MIB)


def test_a_volume_whose_whole_group_is_gone(rig):
    group, driver = rig.serve(10)
    id_ = with_data(driver, "v", 2 * EXTENT)
    driver.attach(id_)
    group.disks[0].fail()
    assert driver.figures() == (0, 0)
    for condition in (driver.condition(id_), driver.stats(id_).volume_condition):
        assert condition.abnormal
        assert "gone" in condition.message or "does not answer" in condition.message
    driver.detach(id_)
    assert not rig.mounts()
    with refused(Code.UNAVAILABLE, "gone"):
        driver.delete(id_)
    group.disks[0].recover()
    driver.delete(id_)
    driver.await_available(10 * EXTENT)


@pytest.mark.long
def test_the_disks_that_have_left_are_not_taken_for_the_group_even_if_all_are_there(rig):
    group, driver = rig.serve(6, 6, layout=MIRROR)
    id_, (failed, other), new = with_data(driver, "v", EXTENT), group.disks, [disk_of(6), disk_of(6)]
    failed.fail()
    headroom(driver, "replace", "missing", new[0].path, "--apply")
    headroom(driver, "replace", other.path, new[1].path, "--apply")
    # The first has the old metadata, and the second still has the label that this names.
    rig.reboot(driver, lambda: (failed.recover(), *(disk.fail() for disk in new)))
    for call in (driver.delete, driver.stage):
        with refused(Code.UNAVAILABLE):
            call(id_)
    rig.reboot(driver, lambda: [disk.recover() for disk in new])
    assert has_data(driver, id_)
