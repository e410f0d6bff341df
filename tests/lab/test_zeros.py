"""What volumes and pools are given on disks that have held data before."""

import pytest

from tests.lab.commands import as_json
from tests.lab.disks import dmsetup, lvs, run
from tests.lab.driver import eventually
from tests.lab.legs import check_when_healthy
from tests.lab.mishaps import SECRET, await_healthy, device_name, raid_legs
from tests.lab.rig import class_on, device_of, lv_of, noise, write
from tests.lab.test_host import settings_of
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN, striped

RAID5 = striped("raid5", 2)
LAYOUTS = {
    "raid1": (MIRROR, 2),
    "linear": (LINEAR, 1),
    "raid5": (RAID5, 3),
    "raid10": (striped("raid10", 2), 4),
}


def used_group(rig, *extents):
    group = rig.group(*extents)
    for seed, disk in enumerate(group.disks):
        write(disk.path, noise(MIB, seed) * (disk.size_bytes // MIB - 1), MIB)
    return group


def raw(driver, id_):
    return driver.stage(id_, "block") / "headroom-device"


@pytest.mark.long
@pytest.mark.parametrize(("layout", "legs"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_raw_volume_reads_zeros_when_new_grown_or_restored(rig, layout, legs):
    group = used_group(rig, *[20] * legs)
    driver = rig.driver({"main": class_on(group, layout)})
    total, _ = driver.figures()
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    assert raw(driver, id_).read_bytes() == bytes(2 * EXTENT)
    write(raw(driver, id_), SECRET)
    assert driver.expand(id_, 4 * EXTENT) == 4 * EXTENT
    assert driver.figures() == (total, total - 4 * EXTENT)
    copy = driver.create("copy", 6 * EXTENT, "block", source=id_).volume_id
    await_healthy(driver, id_, copy)
    rig.reboot(driver, group.disks[0].fail if legs > 1 else None)
    assert raw(driver, id_).read_bytes() == SECRET.ljust(4 * EXTENT, b"\0")
    assert raw(driver, copy).read_bytes() == SECRET.ljust(6 * EXTENT, b"\0")


@pytest.mark.everywhere
def test_wiped_extents_are_known_until_someone_else_has_had_them(rig):
    group, size = rig.group(40), 40 * EXTENT
    (disk,), driver = group.disks, rig.driver({"main": class_on(group)})

    def recreated():
        """The device of a new raw volume, and how much was read to make it."""
        before = disk.counts().read
        id_ = driver.create("v", size, "block").volume_id
        return id_, disk.counts().read - before

    def wipe(id_):
        driver.delete(id_)
        eventually(lambda: not group.volumes())
        driver.await_available(size)

    id_, read = recreated()
    assert read >= size
    wipe(id_)
    driver.stop()
    for number in range(3):
        run("lvm", "vgchange", f"--addtag=harmless{number}", group.name)
    driver.start()
    id_, read = recreated()
    assert read < size // 4
    wipe(id_)

    # The driver never sees this volume.
    driver.stop()
    group.add_foreign("brief", 2, f"{disk.path}:17-18")
    write(device_of(group, "brief"), SECRET * (2 * EXTENT // len(SECRET)))
    run("lvm", "lvremove", "--yes", f"{group.name}/brief")
    driver.start()
    assert not raw(driver, recreated()[0]).read_bytes().strip(b"\0")


def test_a_disk_that_has_been_in_another_group_is_not_known_to_be_zeros(rig):
    group, size = rig.group(10, 10), 20 * EXTENT
    driver = rig.driver({"main": class_on(group)})
    # The driver follows the commits on one of the two.
    for disk in group.disks:
        driver.delete(driver.create("v", size, "block").volume_id)
        eventually(lambda: not group.volumes())
        driver.await_available(size)
        driver.stop()
        run("lvm", "vgsplit", group.name, "other", disk.path)
        run("lvm", "lvcreate", "--yes", "--extents=10", "--name=theirs", "other")
        write("/dev/mapper/other-theirs", SECRET * (size // 2 // len(SECRET)))
        run("lvm", "vgremove", "--yes", "other")
        run("lvm", "vgextend", group.name, disk.path)
        driver.start()
        id_ = driver.create("v", size, "block").volume_id
        assert not raw(driver, id_).read_bytes().strip(b"\0")
        driver.unstage(id_)


def test_extents_that_lvm_has_discarded_are_not_taken_for_zeros(rig):
    """The lab's disk returns zeros for them, which not every disk does. So this goes by the disk's counts."""
    group, size = used_group(rig, 12), 12 * EXTENT
    (disk,), environment = group.disks, settings_of(rig, "devices { issue_discards=1 }")
    driver = rig.driver({"main": class_on(group)}, environment=environment)
    id_ = driver.create("v", EXTENT, "block").volume_id
    raw(driver, id_)
    driver.expand(id_, size)
    assert raw(driver, id_).read_bytes() == bytes(size)
    assert disk.discarded_bytes() == 0
    driver.unstage(id_)
    driver.delete(id_)
    eventually(lambda: not group.volumes())
    assert disk.discarded_bytes() == size
    before = disk.counts().read
    driver.create("v", size, "block")
    assert disk.counts().read - before >= size


def test_a_filesystem_does_not_wait_and_free_space_is_not_written_to(rig):
    group = used_group(rig, 12)
    driver, before = rig.driver({"main": class_on(group)}), group.disks[0].counts().written
    id_ = driver.create("v", 6 * EXTENT).volume_id
    driver.stage(id_)
    driver.expand(id_, 8 * EXTENT)
    assert group.disks[0].counts().written - before < 4 * EXTENT
    with open(group.disks[0].path, "rb") as file:  # noqa: PTH123
        file.seek(MIB + 8 * EXTENT)
        assert file.read() == noise(MIB, 0) * (4 * EXTENT // MIB)


@pytest.mark.long
def test_zeroing_that_a_reboot_cuts_off_goes_on(rig):
    group = used_group(rig, 12)
    classes = {"main": class_on(group)}
    driver = rig.driver(classes, groups={group.name: {"backgroundRate": "1Mi"}})
    with pytest.raises(Exception, match="being zeroed"):
        driver.create("v", 10 * EXTENT, "block", timeout=4)
    assert not driver.volumes()
    driver.groups = None
    driver.configure(classes)
    rig.reboot(driver)
    assert raw(driver, driver.create("v", 10 * EXTENT, "block").volume_id).read_bytes() == bytes(10 * EXTENT)


@pytest.mark.long
def test_an_xfs_and_its_copy_grow_onto_nothing_that_the_other_has_left(rig):
    size = 75 * EXTENT
    group, driver = rig.serve(260, wipe="none")
    source = driver.create("source", size, "xfs").volume_id
    driver.stage(source, "xfs")
    first = driver.create("first", size, "xfs", source=source).volume_id
    write(device_of(group, first), SECRET, 3 * EXTENT)
    driver.delete(first)
    eventually(lambda: len(group.volumes()) == 1)
    driver.expand(source, size + 8 * EXTENT)
    with device_of(group, source).open("rb") as file:
        file.seek(size)
        assert SECRET not in file.read()
    assert not group.disks[0].holds(SECRET)


@pytest.mark.long
def test_a_pool_s_metadata_grows_while_the_extents_for_its_data_are_zeroed(rig):
    group = used_group(rig, 64, 64)

    def classes(share, **thin):
        return {"main": class_on(group, THIN | {"backing": MIRROR} | thin, share=share)}

    def sizes():
        rows = lvs("--all", group.name, fields="lv_name,lv_size")
        return {row["lv_name"].strip("[]"): int(row["lv_size"]) for row in rows}

    driver = rig.driver(classes("20%"))
    await_healthy(driver, driver.create("v", eventually(lambda: driver.figures()[1]), "block").volume_id)
    before = sizes()
    driver.groups = {group.name: {"backgroundRate": "2Mi"}}
    driver.restart(classes("100%"))
    eventually(lambda: "zeroes the extents that pool is" in driver.log)
    # An empty pool's own tables fill a tenth of its metadata.
    driver.restart(classes("100%", threshold=12))
    eventually(lambda: sizes()["pool_tmeta"] > before["pool_tmeta"])
    assert sizes()["pool"] == before["pool"]
    driver.groups = None
    driver.restart(classes("100%"))
    eventually(lambda: sizes()["pool"] > before["pool"])
    check_when_healthy(driver, *driver.volumes(), thin=True)


def pool_node(rig, share):
    group = used_group(rig, 16, 16, 16)

    def classes(share):
        return {"main": class_on(group, THIN | {"backing": RAID5}, share=share)}

    driver = rig.driver(classes(share))
    id_ = driver.create("first", eventually(lambda: driver.figures()[1]), "block").volume_id
    await_healthy(driver, id_)
    return group, driver, classes, id_


def fill_and_lose_a_disk(rig, group, driver, id_, size):
    """With writes of less than a stripe, which keep wrong parity wrong."""
    device = raw(driver, id_)
    pieces = {at: write(device, noise(4096, at), at) for at in range(0, size, 256 << 10)}
    await_healthy(driver, id_)
    rig.reboot(driver, group.disks[0].fail)
    expected = b"".join(piece.ljust(256 << 10, b"\0") for piece in pieces.values())
    assert raw(driver, id_).read_bytes()[:size] == expected


@pytest.mark.long
def test_a_parity_pool_that_has_grown_survives_a_disk(rig):
    group, driver, classes, id_ = pool_node(rig, "40%")
    before, _ = driver.figures()
    assert {each["state"] for each in as_json(driver, "scrub")} == {"equal"}
    driver.restart(classes("80%"))
    total = eventually(lambda: (now := driver.figures()[0]) > before and now)
    raw(driver, id_)
    driver.expand(id_, total)
    fill_and_lose_a_disk(rig, group, driver, id_, total)


@pytest.mark.long
def test_a_parity_pool_that_another_has_grown_is_mended_before_it_is_called_healthy(rig):
    """As the last release has left its pools: grown onto old bytes, and with no word on their parity."""
    group, driver, classes, id_ = pool_node(rig, "40%")
    driver.stop()
    pool = f"{group.name}/pool"
    (tag,) = (each for each in lvs(pool, fields="lv_tags")[0]["lv_tags"].split(",") if "agreed" in each)
    run("lvm", "lvchange", f"--deltag={tag}", pool)
    for disk in group.disks:
        disk.crawl(60)
    run("lvm", "lvextend", "--extents=+6", pool)
    for disk in group.disks:
        disk.recover()
    driver.configure(classes("100%"))
    await_healthy(driver.start(), id_)
    assert "have left the legs of pool unequal" in driver.log
    raw(driver, id_)
    fill_and_lose_a_disk(rig, group, driver, id_, driver.expand(id_, driver.figures()[0] // 2))


@pytest.mark.long
def test_a_mirror_that_is_suspended_just_after_its_growth_ends_with_equal_legs(rig):
    group = used_group(rig, 12, 12)
    driver = rig.driver({"main": class_on(group, MIRROR)})
    id_ = driver.create("v", 2 * EXTENT).volume_id
    driver.stage(id_)
    await_healthy(driver, id_)
    run("lvm", "lvchange", "--maxrecoveryrate=64k", "--minrecoveryrate=64k", lv_of(group, id_))
    driver.expand(id_, 8 * EXTENT)
    for verb in ("suspend", "resume"):
        dmsetup(verb, device_name(group, id_))
    run("lvm", "lvchange", "--maxrecoveryrate=0k", "--minrecoveryrate=0k", lv_of(group, id_))
    driver.unstage(id_)
    await_healthy(driver, id_)
    assert set(raid_legs().values()) == {"AA"}
    legs = (f"/dev/mapper/{device_name(group, id_)}_rimage_{number}" for number in range(2))
    run("cmp", *legs)
