"""Guards that must hold whichever way a change reaches the writer."""

import time

from tests.lab.commands import headroom
from tests.lab.disks import lvs, run
from tests.lab.driver import eventually
from tests.lab.mishaps import SECRET, await_healthy, disks_of
from tests.lab.rig import class_on, device_of, lv_of, write
from tests.lab.shims import shim
from tests.lab.upkeep import group_tags
from tests.pools import EXTENT, MIB, MIRROR


def leave_half_built(lv):
    run("lvm", "lvchange", "--deltag=headroom.state=ready", "--addtag=headroom.state=building", lv)


def test_a_foreign_snapshot_of_a_half_built_volume_holds_up_nothing_else(rig):
    group, driver = rig.serve(12)
    half_built = lv_of(group, driver.create("cut off", EXTENT).volume_id)
    driver.stop()
    leave_half_built(half_built)
    run("lvm", "lvcreate", "--snapshot", "--extents=1", "--name=backup", half_built)
    driver.start()
    assert driver.create("other", EXTENT).volume_id
    assert driver.figures() == (11 * EXTENT, 9 * EXTENT)
    assert "backup" in [row["lv_name"] for row in lvs(group.name)]


def test_an_undone_adoption_keeps_the_unwiped_extents_that_its_volume_listed(rig):
    group = rig.group(6)
    (disk,), driver = group.disks, rig.driver({"main": class_on(group)}, start=False)
    run("lvm", "lvcreate", "--yes", "--name=theirs", "--extents=2", group.name)
    headroom(driver, "adopt", f"{group.name}/theirs", "--as=block", "--node-id", driver.node, "--apply")
    (adopted,) = (row["lv_name"] for row in lvs(group.name))
    # As format 1 left the extents of a temporary snapshot that had to go while a disk was away.
    uuid = run("lvm", "pvs", "--noheadings", "-o", "pv_uuid", disk.path).strip()
    write(disk.path, SECRET, MIB + 3 * EXTENT)
    run("lvm", "lvchange", f"--addtag=headroom.unwiped:{uuid}:2:2=main", f"{group.name}/{adopted}")

    headroom(driver, "adopt", "--undo", f"{group.name}/theirs", "--apply")
    driver.start().figures()
    eventually(lambda: len(group.volumes()) == 1)
    assert not disk.holds(SECRET)


def drain_with_bad_sectors(driver, disk):
    disk.spoil(2 * MIB, MIB)
    headroom(driver, "drain", disk.path, "--apply", "--no-wait")


def is_stuck(group):
    return any(tag.startswith("headroom.stuck") for tag in group_tags(group))


def test_a_scrub_in_another_group_does_not_restart_work_that_is_stuck(rig):
    group, other = rig.group(2), rig.group(6, 6)
    driver = rig.driver({"main": class_on(group), "mirror": class_on(other, MIRROR)})
    driver.create("v", 2 * EXTENT)
    group.add_disk(6)
    mirror = driver.create("mirror", EXTENT, of="mirror").volume_id
    await_healthy(driver, mirror)
    drain_with_bad_sectors(driver, group.disks[0])
    eventually(lambda: is_stuck(group))

    headroom(driver, "scrub", mirror, "--apply", "--no-wait")
    deadline = time.monotonic() + 8
    while time.monotonic() < deadline:
        assert is_stuck(group)
        time.sleep(0.3)


def test_a_move_is_tried_again_while_a_half_built_volume_cannot_be_removed(rig):
    group, driver = rig.serve(2)
    moving = lv_of(group, driver.create("v", 2 * EXTENT).volume_id)
    group.add_disk(6)
    old, new = group.disks
    other = driver.create("other", EXTENT).volume_id
    with device_of(group, other).open("rb"):
        drain_with_bad_sectors(driver, old)
        eventually(lambda: "gave errors" in driver.log)
        leave_half_built(lv_of(group, other))
        eventually(lambda: "cannot reconcile" in driver.log)
        old.recover()
        eventually(lambda: disks_of(group, moving.partition("/")[2]) == [new], seconds=70)


def test_a_grown_mirror_is_soon_healthy_though_its_scrub_failed_once(rig):
    group, failed = rig.group(8, 8, noisy=True), rig.directory / "failed"
    script = (
        f'case "$*" in *--syncaction=*) [ -e {failed} ] || {{ : >{failed}; line="lvs nothing"; }} ;; esac'
    )
    driver = rig.driver({"main": class_on(group, MIRROR, maxVolumes=1)}, environment=shim(rig, lvm=script))
    id_ = driver.create("v", EXTENT).volume_id
    driver.stage(id_)
    driver.expand(id_, 6 * EXTENT)
    await_healthy(driver, id_)
    assert "cannot scrub" in driver.log
