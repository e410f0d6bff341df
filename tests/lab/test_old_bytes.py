"""A tenant's bytes never reach the next volume, whatever fails during a wipe."""

import re

import pytest

from tests.lab.disks import mapped_devices, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import SECRET, copy_gate, disks_of, raid_legs, temporary_snapshot, with_secret
from tests.lab.rig import class_on, device_of, lv_of, write
from tests.lab.shims import Gate, shim
from tests.pools import EXTENT, MIRROR, layout_id, striped

RAID5 = striped("raid5", 2)


def drop_legs(group, id_, *disks):
    """The disks fail for a moment, under a write to every leg."""
    for disk in disks:
        disk.fail()
    run("sh", "-c", f"dd if=/dev/zero of=/dev/{lv_of(group, id_)} bs=512k count=1 oflag=direct || true")
    assert [legs.count("D") for legs in raid_legs().values()] == [len(disks)]
    for disk in disks:
        disk.recover()


def assert_wiped(group, driver, total):
    driver.await_available(total)
    assert not group.volumes()
    assert not any(disk.holds(SECRET) for disk in group.disks)


@pytest.mark.parametrize(
    ("layout", "legs"),
    [pytest.param(MIRROR, 2, marks=pytest.mark.everywhere), (RAID5, 3), (striped("raid10", 2), 4)],
    ids=lambda value: layout_id(value) if isinstance(value, dict) else "",
)
def test_a_leg_that_dropped_out_before_the_wipe(rig, layout, legs):
    group, driver = rig.serve(*[3] * legs, layout=layout, maxVolumes=1)
    total, _ = driver.figures()
    id_ = with_secret(driver, "v", total)
    drop_legs(group, id_, group.disks[0])
    driver.delete(id_)
    assert_wiped(group, driver, total)


def test_a_leg_that_drops_out_during_the_wipe(rig):
    group, driver = rig.serve(13, 13, layout=MIRROR, maxVolumes=1)
    total, _ = driver.figures()
    id_ = with_secret(driver, "v", total)
    device = device_of(group, id_)
    group.disks[1].crawl(400)
    driver.delete(id_)

    def begun():
        return not run("dd", f"if={device}", "bs=4k", "count=1", "iflag=direct", "status=none").strip("\0")

    eventually(begun)
    group.disks[0].fail()
    eventually(lambda: "DA" in raid_legs().values() or "AD" in raid_legs().values())
    for disk in group.disks:
        disk.recover()
    assert_wiped(group, driver, total)
    # Either the wipe finds the leg out of step, or the leg is mended before the wipe looks.
    assert re.search(r"(will be tried again|refreshing).*wipe of \S+ ended", driver.log, re.DOTALL)


@pytest.mark.parametrize("reboot", [False, True], ids=["active", "after a reboot"])
def test_an_array_that_lost_too_many_legs_is_wiped_all_the_same(rig, reboot):
    group, driver = rig.serve(3, 3, 3, layout=RAID5, maxVolumes=1)
    total, _ = driver.figures()
    id_ = with_secret(driver, "v", total)
    drop_legs(group, id_, *group.disks[:2])
    assert driver.condition(id_).message.startswith("partial: 2 of 3 legs dropped out")
    if reboot:
        rig.reboot(driver)
    with refused(Code.FAILED_PRECONDITION, "restore from a backup"):
        driver.stage(id_, "block")
    driver.delete(id_)
    eventually(lambda: not group.volumes())
    assert_wiped(group, driver, total)
    assert "unwiped" not in run("lvm", "vgs", "-o", "vg_tags", group.name)


def test_a_temporary_snapshot_that_had_to_go_with_its_disk_away(rig):
    group, gate = rig.group(12, 12), copy_gate(rig)
    driver = rig.driver({"main": class_on(group, MIRROR, maxVolumes=2)}, environment=gate.environment)
    total, _ = driver.figures()
    id_ = with_secret(driver, "v", 2 * EXTENT)
    snapshot = driver.snapshot("s", id_, wait=False).snapshot_id
    eventually(gate.reached)
    # Now the temporary snapshot holds the secret.
    write(device_of(group, id_), bytes(2 * EXTENT))
    disk = disks_of(group, temporary_snapshot(group))[0]
    rig.reboot(driver, lambda: (disk.fail(), gate.open()))
    eventually(lambda: len(group.volumes()) == 2)
    driver.delete(snapshot)
    driver.delete(id_)

    rig.reboot(driver, disk.recover)
    run("lvm", "vgextend", "--restoremissing", group.name, disk.path)
    driver.restart()
    eventually(lambda: not group.volumes())
    assert_wiped(group, driver, total)


def test_the_temporary_snapshot_of_a_volume_that_cannot_be_frozen(rig):
    """As Linux 6.1 answers for a filesystem that is frozen already."""
    refusal = 'case "$*" in "suspend lab"*) echo "Device or resource busy" >&2; exit 1 ;; esac'
    group, gate = rig.group(12, 12), Gate(rig)
    environment = shim(rig, dmsetup=f'{refusal}; if [ "$1" = status ]; then {gate.script}; fi')
    driver = rig.driver({"main": class_on(group, MIRROR, maxVolumes=2)}, environment=environment)
    total, _ = driver.figures()
    id_ = with_secret(driver, "v", 2 * EXTENT)
    with device_of(group, id_).open("rb"):
        gate.close()
        snapshot = driver.snapshot("s", id_, wait=False).snapshot_id
        eventually(gate.reached)
        write(device_of(group, id_), bytes(2 * EXTENT))
        gate.open()
        driver.snapshot("s", id_)
    assert not [name for name in mapped_devices() if name.endswith(("-real", "-cow"))]
    driver.delete(snapshot)
    driver.delete(id_)
    assert_wiped(group, driver, total)


def test_listed_extents_stay_listed_until_their_volume_is_removed(rig):
    group, refusing = rig.group(3, 3, 3), rig.directory / "refusing"
    environment = shim(rig, lvm=f'if [ "$1" = lvremove ] && [ -e {refusing} ]; then exit 5; fi')
    driver = rig.driver({"main": class_on(group, RAID5, maxVolumes=1)}, environment=environment)
    id_ = with_secret(driver, "v", driver.figures()[0])
    total, _ = driver.figures()
    drop_legs(group, id_, *group.disks[:2])
    refusing.touch()
    driver.delete(id_)
    eventually(lambda: "will be tried again" in driver.log)
    assert driver.figures() == (total, 0)
    driver.stop()
    # As if a killed driver's command had ended after all.
    run("lvm", "lvremove", "--yes", lv_of(group, id_))
    refusing.unlink()
    driver.start().figures()
    eventually(lambda: not group.volumes())
    assert_wiped(group, driver, total)


@pytest.mark.parametrize("kind", ["cache", "writecache"])
def test_a_volume_that_was_given_a_cache(rig, kind):
    run("modprobe", "-d", "/run/kernel", "-a", "dm-writecache", "dm-cache", "dm-cache-smq")
    group, driver = rig.serve(10)
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    run("lvm", "lvcreate", "-y", "-an", "-l4", "-n", "fast", group.name)
    run("lvm", "lvconvert", "-y", f"--type={kind}", "--cachevol=fast", lv_of(group, id_))
    assert with_secret(driver, "v", 2 * EXTENT) == id_
    driver.delete(id_)
    eventually(lambda: not group.volumes())
    assert_wiped(group, driver, 10 * EXTENT)
