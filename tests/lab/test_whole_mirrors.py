"""Arrays that need no sync because their extents are zeros, and learning which those are."""

import shutil

import pytest

from tests.lab.commands import as_json, headroom
from tests.lab.contents import read
from tests.lab.disks import lvs, run, used_disk_of
from tests.lab.driver import eventually
from tests.lab.legs import check_when_healthy, disagreement
from tests.lab.mishaps import SECRET, await_healthy, disks_of, has_data, raid_legs, with_data
from tests.lab.rig import STATE, class_on, device_of, lv_of, noise, write
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN, striped

# With the disks that each needs.
LAYOUTS = {"raid1": (MIRROR, 2), "raid10": (striped("raid10", 2), 4), "raid5": (striped("raid5", 2), 3)}
# More than a create reads by itself.
LARGE = 40 * EXTENT


def cases(everywhere):
    """One of them also runs on the older LVM and kernel."""
    marks = {everywhere: pytest.mark.everywhere}
    return [pytest.param(*case, id=name, marks=marks.get(name, ())) for name, case in LAYOUTS.items()]


def await_read(driver, group, times=1):
    def ends(disk):
        return driver.log.count(f"reading of the free space on {disk.path} ended")

    eventually(lambda: all(ends(disk) >= times for disk in group.disks))


def blank_node(rig, layout, *extents, noisy=True, rate=None, **settings):
    """The disks are blank at their ends. Between those, `noisy` ones have held something."""
    group = rig.blank_group(*extents)
    for disk in group.disks if noisy else ():
        disk.fill_with_noise(blank_ends=True)
    groups = {group.name: group.listed[group.name] | ({"backgroundRate": rate} if rate else {})}
    return group, rig.driver({"main": class_on(group, layout, **settings)}, groups=groups)


def counts(group):
    return [disk.counts() for disk in group.disks]


def most_since(group, before):
    """Read, and written, on the busiest disk."""
    pairs = list(zip(before, counts(group), strict=True))
    return max(new.read - old.read for old, new in pairs), max(
        new.written - old.written for old, new in pairs
    )


def first_extent_at(disk):
    return int(run("lvm", "pvs", "--noheadings", "--units=b", "--nosuffix", "-o", "pe_start", disk.path))


def assert_whole(driver, id_, name=None):
    assert driver.condition(id_).message == "healthy"
    assert disagreement(name or id_.partition(".")[0]) is None


@pytest.mark.long
@pytest.mark.parametrize(("layout", "legs"), cases(everywhere="raid1"))
def test_an_array_on_zeros_is_whole_when_made_grown_and_made_again(rig, layout, legs):
    group, driver = blank_node(rig, layout, *[90] * legs)
    await_read(driver, group)
    total, before = driver.figures()[0], counts(group)
    id_ = driver.create("v", LARGE, "block").volume_id
    assert driver.condition(id_).message == "healthy"
    device = driver.stage(id_, "block") / "headroom-device"
    driver.expand(id_, 2 * LARGE)
    assert driver.condition(id_).message == "healthy"
    read_bytes, written = most_since(group, before)
    assert written < 2 * LARGE // 100
    assert read_bytes < LARGE // 2
    assert_whole(driver, id_)

    # Less than a stripe, which would keep wrong parity wrong.
    for at in (EXTENT, 2 * LARGE - EXTENT):
        write(device, SECRET * 256, at)
    expected = read(device)
    assert expected.replace(SECRET, b"").count(0) == 2 * LARGE - 8192
    rig.reboot(driver, group.disks[0].fail)
    assert read(driver.stage(id_, "block") / "headroom-device") == expected
    rig.reboot(driver, group.disks[0].recover)
    driver.stage(id_, "block")
    await_healthy(driver, id_)
    assert [each["state"] for each in as_json(driver, "scrub")] == ["equal"]

    driver.unstage(id_)
    driver.delete(id_)
    driver.await_available(total)
    assert not any(disk.holds(SECRET) for disk in group.disks)
    await_read(driver, group, times=2)
    before = counts(group)
    again = driver.create("again", driver.figures()[1]).volume_id
    assert max(most_since(group, before)) < LARGE // 8
    assert_whole(driver, again)


@pytest.mark.long
@pytest.mark.parametrize(("layout", "legs"), cases(everywhere="raid5"))
def test_a_pool_on_zeros_is_whole_when_made_and_grown(rig, layout, legs):
    group, driver = blank_node(rig, layout, *[110] * legs)
    await_read(driver, group)

    def serve(share):
        before = counts(group)
        driver.restart({"main": class_on(group, THIN | {"backing": layout}, share=share)})
        total = eventually(lambda: driver.figures()[0])
        id_ = driver.create("v", EXTENT, "block").volume_id
        assert driver.condition(id_).message == "healthy"
        assert most_since(group, before)[1] < 3 * EXTENT
        assert_whole(driver, id_, "-pool_t")
        return total

    assert serve("45%") < serve("90%")


@pytest.mark.long
@pytest.mark.parametrize(("layout", "legs"), cases(everywhere="raid10"))
def test_only_zeros_go_without_a_sync(rig, layout, legs):
    """Left to itself, LVM would skip that of every growth, be it the driver's or an administrator's."""
    group, driver = rig.serve(*[24] * legs, layout=layout)
    ours, theirs = (with_data(driver, name, 2 * EXTENT) for name in "ab")
    assert "R" not in {row["lv_attr"][0] for row in lvs(group.name, fields="lv_attr")}
    group.soil_the_free_space()
    later = driver.create("later", 2 * EXTENT).volume_id
    driver.stage(ours)
    driver.expand(ours, 6 * EXTENT)
    run("lvm", "lvextend", "--extents=+4", lv_of(group, theirs))
    driver.restart()
    for id_ in (later, ours, theirs):
        check_when_healthy(driver, id_)
    rig.reboot(driver, group.disks[0].fail)
    assert has_data(driver, ours)
    assert has_data(driver, theirs)


@pytest.mark.long
@pytest.mark.parametrize(("layout", "legs"), cases(everywhere="raid5"))
def test_an_array_in_many_pieces_is_whole_at_once(rig, layout, legs):
    group = rig.group(*[9] * legs)
    for number, disk in enumerate(group.disks):
        group.add_foreign(f"in{number}", 1, f"{disk.path}:{3 + number % 2}")
    driver = rig.driver({"main": class_on(group, layout, maxVolumes=1)})
    size, before = driver.figures()[1], counts(group)
    id_ = driver.create("v", size, "block").volume_id
    assert_whole(driver, id_)
    assert most_since(group, before)[1] < EXTENT
    data = write(driver.stage(id_, "block") / "headroom-device", noise(size))
    assert [each["state"] for each in as_json(driver, "scrub")] == ["equal"]
    rig.reboot(driver, group.disks[0].fail)
    assert read(driver.stage(id_, "block") / "headroom-device") == data


@pytest.mark.long
@pytest.mark.everywhere
@pytest.mark.parametrize("by_hand", [False, True], ids=["by the driver", "by hand"])
def test_a_leg_that_drops_out_after_a_growth_gets_all_that_it_missed(rig, by_hand):
    group, driver = rig.serve(14, 14, layout=MIRROR)
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    device = driver.stage(id_, "block") / "headroom-device"
    (first,) = disks_of(group, f"{id_.partition('.')[0]}_rimage_0")
    if by_hand:
        driver.stop()
        run("lvm", "lvextend", "--extents=+6", lv_of(group, id_))
    else:
        driver.expand(id_, 8 * EXTENT)
    first.fail()
    data = write(device, noise(8 * EXTENT))
    first.recover()
    check_when_healthy(driver.restart(), id_)
    rig.reboot(driver, next(disk for disk in group.disks if disk is not first).fail)
    assert read(driver.stage(id_, "block") / "headroom-device") == data


@pytest.mark.long
@pytest.mark.parametrize("is_blank", [True, False], ids=["blank", "used"])
def test_a_mirror_on_extents_that_have_not_been_read_is_compared_and_not_copied(rig, is_blank):
    group = rig.blank_group(70, 70)
    if not is_blank:
        group.disks[1].write_noise(20 * EXTENT, 21 * EXTENT)
    slow = {group.name: group.listed[group.name] | {"backgroundRate": "1Mi"}}
    driver, before = rig.driver({"main": class_on(group, MIRROR)}, groups=slow), counts(group)
    id_ = driver.create("v", LARGE).volume_id
    assert driver.condition(id_).message.startswith("syncing: its legs are being compared")
    assert set(raid_legs().values()) == {"AA"}
    driver.groups = group.listed
    driver.configure({"main": class_on(group, MIRROR)})
    rig.reboot(driver)
    check_when_healthy(driver, id_)
    assert most_since(group, before)[1] < 3 * EXTENT
    assert ("have left the legs" in driver.log) != is_blank


def test_a_blank_disk_is_written_only_where_it_holds_something(rig):
    group = rig.blank_group(40)
    (disk,) = group.disks
    write(disk.path, SECRET, 20 * EXTENT)
    before = counts(group)
    driver = rig.driver({"main": class_on(group)}, groups=group.listed)
    await_read(driver, group)
    assert EXTENT <= most_since(group, before)[1] < 2 * EXTENT
    assert not disk.holds(SECRET)

    # What was learned outlasts the driver.
    before = counts(group)
    driver.restart().create("v", driver.figures()[1], "block")
    assert most_since(group, before)[0] < LARGE // 4


@pytest.mark.long
@pytest.mark.parametrize("loses_track", [False, True], ids=["followed", "lost"])
def test_extents_that_someone_else_has_had_are_never_zeroed(rig, loses_track):
    """An administrator may want a volume back that was removed by mistake."""
    group, driver = blank_node(rig, MIRROR, 60, 60, rate="1Mi")
    eventually(lambda: driver.figures()[1])
    driver.stop()
    data, disk = noise(2 * EXTENT, 1), group.disks[0]
    for name, extents in (("stays", "30-31"), ("goes", "40-41")):
        group.add_foreign(name, 2, f"{disk.path}:{extents}")
        write(device_of(group, name), data)
    run("lvm", "lvremove", "--yes", f"{group.name}/goes")
    if loses_track:
        shutil.rmtree(STATE / "zeros")
    driver.groups = group.listed
    driver.configure({"main": class_on(group, MIRROR, maxVolumes=1)})
    await_read(driver.start(), group)
    first, contents = first_extent_at(disk), read(disk.path)
    assert [contents[first + at * EXTENT :][: len(data)] == data for at in (30, 40)] == [True, True]
    assert any(contents[first + 50 * EXTENT :][:EXTENT]) == loses_track
    check_when_healthy(driver, driver.create("v", driver.figures()[1]).volume_id)


@pytest.mark.long
def test_a_replacement_is_learned_and_the_other_disks_stay_known(rig):
    group, driver = blank_node(rig, MIRROR, 60, 60)
    await_read(driver, group)
    for _ in range(2):  # Whichever disk's metadata the driver follows.
        old, (stays,) = group.disks.pop(0), group.disks
        group.disks.append(new := used_disk_of(60))
        before = stays.counts().read
        headroom(driver, "replace", old.path, new.path, "--apply")
        await_read(driver, group)
        assert stays.counts().read - before < LARGE // 2
    assert_whole(driver, driver.create("v", driver.figures()[1]).volume_id)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["ext4", "block"])
def test_a_copy_of_a_mirror_writes_little_more_than_is_used(rig, kind):
    size = 64 * EXTENT
    group, driver = blank_node(rig, MIRROR, 280, 280, noisy=False)
    await_read(driver, group)
    source = driver.create("source", size, kind).volume_id
    name, how = ("file", {"flags": ["noinit_itable"]}) if kind == "ext4" else ("headroom-device", {})
    data = write(driver.stage(source, kind, **how) / name, noise(size // 20))
    before = counts(group)
    snapshot = driver.snapshot("snapshot", source).snapshot_id
    assert most_since(group, before)[1] < size * 0.12
    before = counts(group)
    restored = driver.create("restored", size, kind, source=snapshot).volume_id
    assert most_since(group, before)[1] < size * 0.12
    assert_whole(driver, restored)
    assert disagreement(snapshot.partition(".")[0]) is None
    rig.reboot(driver, group.disks[0].fail)
    assert read(driver.stage(restored, kind) / name).rstrip(b"\0") == data.rstrip(b"\0")


@pytest.mark.long
def test_an_adopted_mirror_that_had_no_first_sync_has_one_when_it_grows(rig):
    group, driver = rig.serve(16, 16, layout=MIRROR)
    run("lvm", "lvcreate", "--yes", "--type=raid1", "--nosync", "--extents=2", "--name=old", group.name)
    run("mkfs.ext4", "-q", device_of(group, "old"))
    group.soil_the_free_space()
    headroom(driver, "adopt", f"{group.name}/old", "--apply")
    (id_,) = driver.volumes()
    driver.stage(id_)
    driver.expand(id_, 6 * EXTENT)
    assert lvs(group.name, fields="lv_attr")[0]["lv_attr"][0] == "r"
    check_when_healthy(driver, id_)


@pytest.mark.long
@pytest.mark.everywhere
def test_the_first_scrub_after_a_growth_begins_at_the_beginning(rig):
    """The kernel would begin where the sync of the growth was stopped."""
    group, driver = rig.serve(30, 30, 30, layout=LAYOUTS["raid5"][0])
    id_ = driver.create("v", 4 * EXTENT, "block").volume_id
    driver.stage(id_, "block")
    driver.expand(id_, 20 * EXTENT)
    (disk,) = disks_of(group, f"{id_.partition('.')[0]}_rimage_1")
    write(disk.path, b"rot!" * 128, first_extent_at(disk) + EXTENT + (64 << 10))
    assert [each["state"] for each in as_json(driver, "scrub", status=1)] == ["differ"]


def restore_another_disk(rig, group):
    """The last disk's UUID goes to one that is full of data."""
    disk, backup = group.disks[-1], rig.directory / "backup"
    uuid = run("lvm", "pvs", "--noheadings", "-o", "pv_uuid", disk.path).strip()
    run("lvm", "vgcfgbackup", "--file", backup, group.name)
    write(disk.path, bytes(MIB) + SECRET * (20 * EXTENT // len(SECRET)))
    run("lvm", "pvcreate", "-ff", "--yes", "--uuid", uuid, "--restorefile", backup, disk.path)
    run("lvm", "vgcfgrestore", "--yes", "--file", backup, group.name)


def change_the_extent_size(rig, group):
    """The old numbers of free extents then name those of a volume that has come and gone."""
    first, last = (disk.path for disk in group.disks)
    group.add_foreign("gone", 2, f"{first}:0-1")
    write(device_of(group, "gone"), SECRET * (2 * EXTENT // len(SECRET)))
    run("lvm", "lvremove", "--yes", f"{group.name}/gone")
    run("lvm", "vgchange", "--physicalextentsize=1m", group.name)
    group.add_foreign("around", 62, f"{first}:0-1:20-79")
    group.add_foreign("beside", 80, last)


@pytest.mark.long
@pytest.mark.parametrize("upheaval", [restore_another_disk, change_the_extent_size])
def test_what_is_known_does_not_outlast_an_upheaval(rig, upheaval):
    group, driver = blank_node(rig, LINEAR, 20, 20, noisy=False)
    await_read(driver, group)
    driver.stop()
    upheaval(rig, group)
    id_ = driver.start().create("v", driver.figures()[1], "block").volume_id
    assert SECRET not in read(driver.stage(id_, "block") / "headroom-device")
