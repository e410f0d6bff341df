"""A lost disk together with something else: a copy, a reboot, a first sync, another group."""

import subprocess
from pathlib import Path

import pytest

from tests.lab.commands import as_json
from tests.lab.disks import run
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import (
    await_healthy,
    copy_gate,
    disks_of,
    has_data,
    make_mirrored_pool,
    no_disk_taken_back,
    raid_legs,
    temporary_snapshot,
    with_data,
)
from tests.lab.rig import class_on, lv_of, noise, write
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN, layout_id, striped

RAID5 = striped("raid5", 2)


@pytest.mark.parametrize(
    ("layout", "legs"),
    [pytest.param(MIRROR, 2, marks=pytest.mark.everywhere), (RAID5, 3)],
    ids=["raid1", "raid5"],
)
def test_a_disk_is_lost_during_a_snapshot_and_the_node_reboots(rig, layout, legs):
    group, gate = rig.group(*[14] * legs), copy_gate(rig)
    driver = rig.driver({"main": class_on(group, layout)}, environment=gate.environment)
    id_ = with_data(driver, "v", 2 * EXTENT)
    snapshot = driver.snapshot("s", id_, wait=False).snapshot_id
    eventually(gate.reached)
    disk = disks_of(group, temporary_snapshot(group))[0]
    disk.fail()
    rig.reboot(driver, gate.open)
    assert has_data(driver, id_)
    assert driver.condition(id_).message.startswith("degraded")
    with refused(Code.FAILED_PRECONDITION, "its temporary snapshot is on", disk.path, "went missing"):
        driver.snapshot("s", id_)
    assert not driver.snapshots()[snapshot].ready_to_use
    driver.delete(snapshot)


def test_a_copy_whose_temporary_snapshot_is_on_a_disk_that_stays_goes_on(rig):
    group, gate = rig.group(30, 10), copy_gate(rig)
    driver = rig.driver({"main": class_on(group, MIRROR)}, environment=gate.environment)
    id_ = with_data(driver, "v", 2 * EXTENT)
    driver.snapshot("s", id_, wait=False)
    eventually(gate.reached)
    assert disks_of(group, temporary_snapshot(group)) == group.disks[:1]
    group.disks[1].fail()
    rig.reboot(driver, gate.open)
    assert has_data(driver, id_)
    assert driver.snapshot("s", id_).ready_to_use


@pytest.mark.everywhere
def test_a_pool_on_a_mirror_mounts_degraded(rig):
    group = rig.group(10, 10)
    make_mirrored_pool(group, 4)
    driver = rig.driver({"main": class_on(group, THIN)})
    id_ = with_data(driver, "v", 2 * EXTENT)
    rig.reboot(driver, group.disks[0].fail)
    assert has_data(driver, id_)
    assert driver.condition(id_).message.startswith("degraded: 1 of 2 legs of pool_t")
    assert not any("--force" in (each["advice"] or "") for each in as_json(driver, "check", status=1))


def test_a_pool_without_redundancy_is_not_activated_with_holes(rig):
    group, driver = rig.serve(5, 5, layout=THIN | {"size": "28Mi"})
    id_ = with_data(driver, "v", 2 * EXTENT)
    rig.reboot(driver, group.disks[1].fail)
    with refused(Code.FAILED_PRECONDITION, "partial", group.disks[1].path):
        driver.stage(id_)
    assert driver.condition(id_).message.startswith("partial")
    group.disks[1].recover()
    assert has_data(driver, id_)


def test_a_raid5_loses_a_disk_in_its_first_sync_and_the_node_reboots(rig):
    group, driver = rig.serve(30, 30, 30, layout=RAID5)
    limit = Path("/proc/sys/dev/raid/speed_limit_max")
    switch, fastest = Path("/sys/module/md_mod/parameters/start_dirty_degraded"), limit.read_text()
    try:
        limit.write_text("10")
        id_ = driver.create("v", 50 * EXTENT).volume_id
        write(driver.stage(id_) / "file", noise(MIB))
        assert driver.condition(id_).message.startswith("syncing")
        rig.reboot(driver, group.disks[0].fail)
        with refused(Code.FAILED_PRECONDITION, "first sync", group.disks[0].path, f"echo 1 >{switch}"):
            driver.stage(id_)
        switch.write_text("1")
        assert has_data(driver, id_)
    finally:
        limit.write_text(fastest)
        switch.write_text("0")


@pytest.mark.parametrize(
    "layout",
    [pytest.param(LINEAR, marks=pytest.mark.everywhere), MIRROR, THIN | {"size": "12Mi"}],
    ids=layout_id,
)
def test_a_disk_returns_under_another_number(rig, layout):
    group, driver = rig.serve(*[8] * (2 if layout is MIRROR else 1), layout=layout)
    id_ = with_data(driver, "v", 2 * EXTENT)
    with no_disk_taken_back():
        group.disks[0].replug()
        condition = driver.condition(id_)
        assert condition.abnormal
        assert "anew" in condition.message
        assert has_data(driver, id_)
    await_healthy(driver, id_)


def test_a_pool_is_not_started_anew_under_a_volume_that_is_staged(rig):
    group, driver = rig.serve(8, layout=THIN | {"size": "16Mi"})
    id_, raw = with_data(driver, "v", 2 * EXTENT), driver.create("raw", EXTENT, "block").volume_id
    driver.stage(raw, "block")
    group.disks[0].replug()
    with refused(Code.FAILED_PRECONDITION, "Stop all users"):
        driver.stage(id_)
    driver.unstage(raw)
    assert has_data(driver, id_)
    await_healthy(driver, id_, raw)


def test_a_mirror_is_not_restarted_from_a_leg_that_it_had_dropped(rig):
    group, driver = rig.serve(8, 8, layout=MIRROR)
    id_ = with_data(driver, "v", 2 * EXTENT)
    path = driver.stage(id_)
    group.disks[0].fail()
    write(path / "later", b"only on the second disk")
    driver.unstage(id_)
    driver.stop()
    group.disks[0].recover()
    group.disks[1].fail()
    driver.start()
    # After an error on its last leg, the kernel takes the other back only if the array is started anew.
    subprocess.run(
        ["dd", "if=/dev/zero", f"of=/dev/{lv_of(group, id_)}", "bs=512", "count=1", "oflag=direct"]
    )
    with refused(Code.FAILED_PRECONDITION, "partial"):
        driver.stage(id_)
    assert driver.condition(id_).message.startswith("partial")
    group.disks[1].recover()
    assert (driver.stage(id_) / "later").read_bytes() == b"only on the second disk"
    eventually(lambda: list(raid_legs().values()) == ["AA"])


@pytest.mark.parametrize("by_hand", [pytest.param("growth", marks=pytest.mark.everywhere), "refresh"])
def test_a_raid10_that_has_grown_takes_a_leg_back(rig, by_hand):
    """Left to itself, Linux 6.12 panics."""
    group, driver = rig.serve(8, 8, 8, 8, layout=striped("raid10", 2))
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    device = driver.stage(id_, "block") / "headroom-device"
    if by_hand == "growth":
        run("lvm", "lvextend", "-l+2", lv_of(group, id_))
    else:
        driver.expand(id_, 4 * EXTENT)
    await_healthy(driver, id_)
    group.disks[0].fail()
    data = write(device, noise(4 * EXTENT))
    group.disks[0].recover()
    if by_hand == "refresh":
        run("lvm", "lvchange", "--refresh", lv_of(group, id_))
    assert driver.publish(id_, "block").read_bytes() == data
    await_healthy(driver, id_)


def test_a_delete_that_arrives_while_the_group_is_away(rig):
    group, other = rig.group(10), rig.group(10)
    classes = {"main": class_on(group), "other": class_on(other)}
    driver = rig.driver(classes)
    id_, deleted = (driver.create(name, EXTENT, of=name).volume_id for name in classes)
    driver.delete(deleted)
    driver.await_available(10 * EXTENT, of="other")
    rig.reboot(driver, group.disks[0].fail)
    for call in (driver.delete, driver.stage, driver.condition):
        with refused(Code.UNAVAILABLE, group.name):
            call(id_)
    driver.delete(deleted)
    group.disks[0].recover()
    driver.delete(id_)
    driver.await_available(10 * EXTENT)


def test_a_lost_group_holds_a_clone_from_a_healthy_one(rig):
    healthy, lost, gate = rig.group(12), rig.group(12), copy_gate(rig)
    driver = rig.driver({"main": class_on(healthy), "lost": class_on(lost)}, environment=gate.environment)
    source, other = with_data(driver, "source", 2 * EXTENT), driver.create("other", EXTENT).volume_id
    with refused(Code.ABORTED, "still being copied"):
        driver.create("clone", 0, of="lost", source=source, timeout=6)
    eventually(gate.reached)
    lost.disks[0].fail()
    gate.open()
    for id_ in (other, source):
        driver.delete(id_)
    driver.await_available(12 * EXTENT)
    lost.disks[0].recover()
    driver.restart()
    with refused(Code.UNAVAILABLE, "failed"):
        driver.create("clone", 0, of="lost", source=source)
    driver.await_available(12 * EXTENT, of="lost")


def test_a_clone_does_not_wait_for_the_lost_group_of_its_source(rig):
    lost, healthy, gate = rig.group(12), rig.group(12), copy_gate(rig)
    classes = {"lost": class_on(lost), "healthy": class_on(healthy)}
    driver = rig.driver(classes, environment=gate.environment)
    source = driver.create("source", 2 * EXTENT).volume_id
    with refused(Code.ABORTED, "still being copied"):
        driver.create("clone", 0, of="healthy", source=source, timeout=6)
    eventually(gate.reached)
    rig.reboot(driver, lambda: (lost.disks[0].fail(), gate.open()))
    with refused(Code.UNAVAILABLE, "failed", "gone"):
        driver.create("clone", 0, of="healthy", source=source)
    driver.await_available(12 * EXTENT, of="healthy")


def test_a_missing_disk_is_named_by_its_last_path(rig):
    group, driver = rig.serve(8, 8, layout=MIRROR)
    id_, disk = driver.create("v", EXTENT).volume_id, group.disks[0]
    disk.fail()
    # After this commit LVM itself no longer knows the path.
    run("lvm", "lvchange", "--addtag=later", lv_of(group, id_))
    named = f"(last seen as {disk.path})"
    assert named in driver.condition(id_).message
    with refused(Code.RESOURCE_EXHAUSTED, named):
        driver.restart().create("w", EXTENT)
    assert any(named in each["message"] for each in as_json(driver, "check", status=1))
    assert {each["lastPath"] for each in as_json(driver, "volumes")[0]["disks"]} == {disk.path, None}
