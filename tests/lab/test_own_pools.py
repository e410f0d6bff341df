"""The thin pools that the driver builds from parts: in a share, or of a size on some backing."""

import os
import re

import pytest

from csi_driver.capacity.layouts import layout_of
from tests.lab.commands import as_json, headroom
from tests.lab.disks import disk_of, dmsetup, lvs, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import SECRET, await_healthy, disks_of, has_data, raid_legs, with_data
from tests.lab.rig import class_on, noise, write
from tests.lab.shims import shim
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THICK_LAYOUTS, THIN, layout_id, striped
from tests.unit.model import storage_class

THOROUGH = os.environ.get("HEADROOM_THOROUGH")
thorough = pytest.mark.skipif(not THOROUGH, reason="it runs with HEADROOM_THOROUGH")


def thin_on(group, share, backing=LINEAR, pool="pool", thin=None, **settings):
    layout = THIN | {"pool": pool, "backing": backing} | (thin or {})
    return class_on(group, layout, share=f"{share}%", **settings)


def extents(driver, of=None):
    return tuple(size // EXTENT for size in driver.figures(of))


def parts(group):
    """By name, each volume's and hidden part's type, legs and extents."""
    rows = lvs("--all", group.name, fields="lv_name,segtype,stripes,lv_size")
    return {
        row["lv_name"].strip("[]"): (row["segtype"], int(row["stripes"]), int(row["lv_size"]) // EXTENT)
        for row in rows
    }


def mapped(group, name):
    return f"{group.name.replace('-', '--')}-{name}"


def kernel_sizes(group, pool="pool"):
    """The extents of data and of metadata that the running pool has."""
    metadata, data = re.findall(r"\d+/(\d+)", dmsetup("status", mapped(group, f"{pool}-tpool")))
    return int(data) * (64 << 10) // EXTENT, int(metadata) * 4096 // EXTENT


@pytest.mark.long
@pytest.mark.parametrize(
    "backings",
    [
        pytest.param([striped("striped", 2), striped("raid5", 2)], id="some"),
        pytest.param(THICK_LAYOUTS, id="all", marks=thorough),
    ],
)
def test_pools_of_each_backing_side_by_side(rig, backings):
    group = rig.group(*[10 * len(backings) + 10] * 5)
    share = 100 // (len(backings) + 1)
    classes = {"plain": class_on(group)}
    classes |= {layout_id(it): thin_on(group, share, it, f"pool{n}") for n, it in enumerate(backings)}
    driver = rig.driver(classes, start=False)
    before, *rows = as_json(driver, "capacity")
    assert before["note"] is None
    assert all("yet to create" in row["note"] for row in rows)
    assert driver.start().figures("plain") == (before["total"], before["available"])
    made = parts(group)
    for n, backing in enumerate(backings):
        kind, _, size = made[f"pool{n}_tdata"]
        assert (kind, extents(driver, layout_id(backing))) == (backing["type"], (size, size))
        copies = {"raid1": backing.get("copies"), "raid5": 2, "raid6": 3, "raid10": 3}.get(kind, 1)
        assert made[f"pool{n}_tmeta"] == ("raid1" if copies > 1 else "linear", copies, 1)
    assert made["lvol0_pmspare"] == ("linear", 1, 1)
    group.check_legs_apart()
    # That job makes a commit for each pool on RAID.
    eventually(lambda: f"autoactivation in group {group.name} ended" in driver.log)
    sequence = group.sequence()
    assert driver.restart().figures("plain") == (before["total"], before["available"])
    assert group.sequence() == sequence
    driver.create("all", before["total"], of="plain")


@pytest.mark.long
@pytest.mark.everywhere
def test_a_mirrored_pool_grows_and_survives_a_lost_disk(rig):
    group = rig.group(24, 24)

    def classes(share, **thin):
        return {"main": thin_on(group, share, MIRROR, thin=thin), "plain": class_on(group, share="25%")}

    driver = rig.driver(classes(50))
    assert (extents(driver), extents(driver, "plain")) == ((7, 7), (12, 12))
    id_ = with_data(driver, "v", 2 * EXTENT)
    driver.stage(id_)

    # An empty pool's own tables fill a tenth of its metadata.
    assert extents(driver.restart(classes(50, threshold=12))) == (7, 5)
    assert kernel_sizes(group) == (7, 2)
    assert (extents(driver.restart(classes(75))), extents(driver, "plain")) == ((13, 11), (12, 12))
    assert kernel_sizes(group) == (13, 2)
    assert parts(group)["lvol0_pmspare"] == ("linear", 1, 1)
    group.check_legs_apart()

    await_healthy(driver, id_)
    rig.reboot(driver, disks_of(group, "lvol0_pmspare")[0].fail)
    assert has_data(driver, id_)
    write(driver.staging(id_) / "later", noise(MIB))
    assert driver.condition(id_).message.startswith("degraded")
    assert extents(driver) == (13, 0)
    if THOROUGH:
        headroom(driver, "replace", "missing", disk_of(24).path, "--apply")
        await_healthy(driver, id_)
        assert (extents(driver), extents(driver, "plain")) == ((13, 11), (12, 12))
    assert "cannot" not in driver.log


def test_a_pool_grows_onto_a_new_disk_and_shows_no_old_bytes(rig):
    group = rig.group(12)
    write(group.disks[0].path, SECRET * (12 * EXTENT // len(SECRET)), MIB)
    classes = {"main": thin_on(group, 50), "plain": class_on(group)}
    driver = rig.driver(classes)
    assert (extents(driver), extents(driver, "plain")) == ((2, 2), (6, 6))
    disk = disk_of(8)
    write(disk.path, SECRET * (8 * EXTENT // len(SECRET)), MIB)
    run("lvm", "vgextend", group.name, disk.path)
    assert (extents(driver), extents(driver, "plain")) == ((6, 6), (10, 10))
    id_ = driver.create("v", 3 * EXTENT, "block").volume_id
    device = driver.stage(id_, "block") / "headroom-device"
    for offset in range(0, 3 * EXTENT, 64 << 10):
        write(device, b"x", offset)
    driver.unstage(id_)
    assert SECRET not in (driver.stage(id_, "block") / "headroom-device").read_bytes()

    # As if LVM had died while it grew the pool.
    driver.stop()
    for name in ("pool-tpool", "pool_tdata"):
        dmsetup("suspend", "--nolockfs", mapped(group, name))
    driver.restart(classes | {"main": thin_on(group, 25)})
    assert (extents(driver), extents(driver, "plain")) == ((6, 0), (15, 12))
    eventually(lambda: "Suspended" not in dmsetup("info", "-c", "--noheadings", "-o", "suspended"))
    with refused(Code.RESOURCE_EXHAUSTED, "more than the class's share of 25%"):
        driver.create("w", EXTENT)
    driver.create("all", driver.figures("plain")[1], of="plain")


@thorough
def test_pools_of_a_size_are_foreign_until_they_get_a_share(rig):
    group = rig.group(20, 20)
    sized = class_on(group, THIN | {"size": 3 * EXTENT, "backing": MIRROR})
    driver = rig.driver({"main": sized, "plain": class_on(group)})
    assert (extents(driver), extents(driver, "plain")) == ((3, 3), (27, 27))
    assert (parts(group)["pool_tdata"], parts(group)["pool_tmeta"]) == (("raid1", 2, 3), ("raid1", 2, 1))
    driver.restart({"main": thin_on(group, 50, MIRROR), "plain": class_on(group)})
    assert (extents(driver), extents(driver, "plain")) == ((5, 5), (20, 20))


def test_a_pool_that_lvm_refuses_holds_up_nothing(rig):
    group = rig.group(20)
    refusal, tries = rig.directory / "refusal", rig.directory / "tries"
    refusal.touch()
    refuse = f'echo >>{tries}; line="lvs refused"'
    environment = shim(rig, lvm=f'if [ "$1" = lvconvert ] && [ -e {refusal} ]; then {refuse}; fi')
    driver = rig.driver({"main": thin_on(group, 50), "plain": class_on(group)}, environment=environment)
    for _ in range(20):
        assert (extents(driver), extents(driver, "plain")) == ((0, 0), (10, 10))
    assert len(tries.read_text()) < 10
    assert "cannot make thin pool" in driver.log
    refusal.unlink()
    driver.await_available(6 * EXTENT)
    assert group.volumes() == {"pool"}


@pytest.mark.parametrize(
    "kind", ["ext4", pytest.param("xfs", marks=thorough), pytest.param("btrfs", marks=thorough)]
)
def test_trims_give_deleted_files_back(rig, kind):
    group = rig.group(60)
    driver = rig.driver({"main": thin_on(group, 100, thin={"overprovision": 20}, trimEvery="1s")})
    id_ = driver.create("v", 2100 * MIB if THOROUGH else 32 * MIB, kind).volume_id
    path = driver.stage(id_, kind)

    def used():
        return int(re.findall(r"(\d+)/\d+", dmsetup("status", mapped(group, "pool-tpool")))[1]) << 16

    write(path / "kept", noise(MIB))
    write(path / "deleted", noise(12 * MIB))
    full = used()
    (path / "deleted").unlink()
    # Until it is mounted anew, ext4 can pass over a block group in which blocks were freed during a trim.
    driver.unstage(id_)
    driver.stage(id_, kind)
    eventually(lambda: used() < full - 10 * MIB)
    for _ in range(3):
        driver.unstage(id_)
        assert (driver.stage(id_, kind) / "kept").read_bytes() == noise(MIB)
    assert "cannot trim" not in driver.log


def test_a_filesystem_that_cannot_be_trimmed_is_logged_once(rig):
    group = rig.group(20)
    run("lvm", "lvcreate", "--type=thin-pool", "-l4", "--discards=ignore", "-n", "pool", group.name)
    driver = rig.driver({"main": thin_on(group, 50, trimEvery="1s"), "plain": class_on(group)})
    assert (extents(driver), extents(driver, "plain")) == ((6, 6), (10, 10))
    driver.stage(driver.create("v", EXTENT).volume_id)
    eventually(lambda: driver.log.partition("cannot trim")[2].count("trim of class main ended") > 2)
    assert driver.log.count("cannot trim") == 1


@thorough
@pytest.mark.parametrize("backing", THICK_LAYOUTS, ids=layout_id)
def test_a_grown_pool_takes_a_disk_back(rig, backing):
    layout = layout_of(storage_class(backing).layout)
    legs = layout.legs
    group = rig.group(*[20] * legs)
    driver = rig.driver({"main": thin_on(group, 50, backing)})
    first = extents(driver)[0]
    id_ = with_data(driver, "v", 2 * EXTENT)
    driver.stage(id_)
    driver.stop()
    for _ in range(legs):
        group.add_disk(8)
    driver.restart({"main": thin_on(group, 75, backing, thin={"threshold": 12})})
    total = first + (5 + 6 - layout.metadata_extents) * layout.data_legs
    # A large growth on RAID waits for its extents to be zeroed.
    eventually(lambda: extents(driver)[0] == total)
    assert kernel_sizes(group) == (total, 2)
    group.check_legs_apart()
    driver.restart({"main": thin_on(group, 75, backing)})
    await_healthy(driver, id_)
    if raid_legs():
        for by_command in (True, False):
            group.disks[0].fail()
            write(driver.staging(id_) / "later", noise(MIB))
            group.disks[0].recover()
            if by_command:
                headroom(driver, "rejoin", group.disks[0].path, "--apply")
            else:
                driver.unstage(id_)
                driver.stage(id_)
            await_healthy(driver, id_)
        rig.reboot(driver, group.disks[1].fail)
        assert (driver.stage(id_) / "later").read_bytes() == noise(MIB)
    assert has_data(driver, id_)
    assert "cannot" not in driver.log


@thorough
def test_a_pool_grows_during_its_first_sync(rig):
    group = rig.group(400, 400)
    for disk in group.disks:
        disk.crawl(20)
    driver = rig.driver({"main": thin_on(group, 50, MIRROR)})
    id_ = driver.create("v", EXTENT).volume_id
    assert "syncing" in driver.condition(id_).message
    assert extents(driver.restart({"main": thin_on(group, 52, MIRROR)})) == (203, 202)
    assert kernel_sizes(group) == (203, 1)
    assert "syncing" in driver.condition(id_).message


@thorough
def test_a_pool_is_repaired_within_its_share(rig):
    group = rig.group(24, 24)
    classes = {"main": thin_on(group, 50, MIRROR, thin={"threshold": 12}), "plain": class_on(group)}
    driver = rig.driver(classes)
    id_ = with_data(driver, "v", 2 * EXTENT)
    before = extents(driver), extents(driver, "plain")
    assert kernel_sizes(group) == (7, 2)
    driver.stop()
    run("lvm", "vgchange", "--activate=n", group.name)
    run("lvm", "lvconvert", "--yes", "--repair", f"{group.name}/pool")
    assert has_data(driver.start(), id_)
    run("lvm", "lvremove", "--yes", f"{group.name}/pool_meta0")
    run("sh", "-c", re.search("`(.*)`", driver.condition(id_).message)[1])
    await_healthy(driver, id_)
    assert (extents(driver), extents(driver, "plain")[0]) == (before[0], before[1][0])


@thorough
def test_the_metadata_grows_as_it_is_used(rig):
    group = rig.group(40)
    driver = rig.driver({"main": thin_on(group, 50, thin={"threshold": 17}, maxVolumes=16)})
    for count in range(1, 16):
        driver.create(str(count), EXTENT)
        assert extents(driver) == (16, 16 - count)
        if kernel_sizes(group) == (16, 2):
            break
    assert 1 < count < 15
