"""A disk that was away has the group as it was then."""

import time

import pytest

from csi_driver.metadata.states import State
from tests.lab.commands import headroom
from tests.lab.contents import read
from tests.lab.disks import disk_of, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import await_healthy, has_data, raid_legs, with_data
from tests.lab.rig import STATE, class_on, lv_of, noise, write
from tests.pools import EXTENT, MIB, MIRROR

BUILDING, READY = (f"headroom.state={state}" for state in (State.BUILDING, State.READY))


@pytest.mark.long
@pytest.mark.parametrize("newer_disk", ["returns", "is given up"])
def test_stale_metadata_is_not_acted_on(rig, newer_disk):
    """One disk leaves between the two commits of a create, and is the only one at the next boot."""
    group, driver = rig.serve(12, 12, layout=MIRROR)
    old, new = with_data(driver, "old", EXTENT), driver.create("new", EXTENT).volume_id
    await_healthy(driver, new)
    stale, newer = group.disks
    driver.stop()
    run("lvm", "lvchange", f"--deltag={READY}", f"--addtag={BUILDING}", lv_of(group, new))
    stale.fail()
    run("lvm", "lvchange", f"--deltag={BUILDING}", f"--addtag={READY}", lv_of(group, new))
    for number in range(12):
        run("lvm", "vgchange", f"--addtag=later{number}", group.name)
    write(driver.start().stage(new) / "file", noise(MIB))
    latest = group.sequence()
    rig.reboot(driver, lambda: (stale.recover(), newer.fail()))
    sequence = group.sequence()
    for call in (driver.stage, driver.delete):
        with refused(Code.UNAVAILABLE, "is stale", f"rejoin {stale.path} --stale"):
            call(new)
    with refused(Code.RESOURCE_EXHAUSTED, "is stale"):
        driver.create("x", EXTENT)
    assert "is stale" in headroom(driver, "forget", "missing", "--apply", status=1).output
    assert "is stale" in headroom(driver, "check", status=1).output
    assert "GIVES UP" in headroom(driver, "rejoin", stale.path, "--stale").output
    assert (group.sequence(), len(group.volumes())) == (sequence, 2)

    if newer_disk == "returns":
        newer.recover()
        await_healthy(driver, old, new)
        rig.reboot(driver, newer.fail)
        assert has_data(driver, new)
    else:
        headroom(driver, "rejoin", stale.path, "--stale", "--apply")
        assert group.sequence() > latest
        headroom(driver, "replace", "missing", disk_of(12).path, "--apply")
        await_healthy(driver, old)
        assert set(driver.volumes()) == {old}
    assert has_data(driver, old)


@pytest.mark.long
@pytest.mark.parametrize("restart", [False, True], ids=["running", "restarted"])
def test_writes_to_a_mirror_whose_disks_swap_places_are_kept(rig, restart):
    """The mirror is idle while its first disk is away, so the kernel keeps that leg, and uses it later."""
    group, driver = rig.serve(12, 12, layout=MIRROR)
    (first, second), (id_, other) = group.disks, (driver.create(n, EXTENT, "block").volume_id for n in "ab")
    await_healthy(driver, id_, other)
    device = driver.stage(id_, "block") / "headroom-device"
    time.sleep(22)  # Until the kernel has cleared its bitmap, which is a write.
    first.fail()
    driver.delete(other)
    eventually(lambda: any(STATE.glob("stale/*.json")) and driver.condition(id_).abnormal)
    assert set(raid_legs().values()) == {"AA"}
    if restart:
        driver.stop()
    second.fail()
    first.recover()
    if restart:
        driver.start()
    data = write(device, noise(MIB))
    eventually(lambda: any('"doubted":[]' not in each.read_text() for each in STATE.glob("stale/*.json")))
    rig.reboot(driver, lambda: (first.fail(), second.recover()))
    with refused(Code.FAILED_PRECONDITION, "is stale"):
        driver.stage(id_, "block")
    rig.reboot(driver, first.recover)
    headroom(driver, "rejoin", first.path, "--apply")
    assert read(driver.stage(id_, "block") / "headroom-device")[:MIB] == data


def test_an_empty_disk_stays_stale_after_its_return_and_holds_up_no_other_group(rig):
    group, healthy = rig.group(12), rig.group(8, 8)
    driver = rig.driver({"main": class_on(group), "other": class_on(healthy)})
    deleted, kept = (with_data(driver, of, EXTENT, of=of) for of in ("main", "other"))
    newer, empty = group.disks[0], group.add_disk(4)
    empty.fail()
    driver.delete(deleted)
    eventually(lambda: not group.volumes())
    assert set(driver.volumes()) == {kept}
    empty.recover()
    driver.await_available(16 * EXTENT, "main")
    rig.reboot(driver, newer.fail)
    assert set(driver.volumes()) == {kept}
    assert has_data(driver, kept)
    headroom(driver, "drain", healthy.disks[0].path)
    newer.recover()
    driver.await_available(16 * EXTENT, "main")


@pytest.mark.long
def test_a_delete_is_on_record_before_it_is_answered(rig):
    group, driver = rig.serve(12, 12, layout=MIRROR)
    doomed = with_data(driver, "doomed", EXTENT)
    stale, newer = group.disks
    rig.reboot(driver, stale.fail)
    eventually(lambda: "has nothing available" in driver.log)
    driver.delete(doomed)
    driver.stop()
    rig.reboot(driver, lambda: (stale.recover(), newer.fail()))
    with refused(Code.UNAVAILABLE, "is stale"):
        driver.stage(doomed)
