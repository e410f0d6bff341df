"""Copies that leave out a filesystem's free blocks, and that go on where they had stopped."""

import os
import re
from pathlib import Path

import pytest

from csi_driver.host import free_blocks
from tests.lab.disks import lvs, run
from tests.lab.driver import eventually
from tests.lab.rig import checksum, class_on, device_of, lv_of, noise, write
from tests.lab.shims import Gate, shim
from tests.lab.test_copies import CHECKS
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, layout_id

SIZES = {"ext4": 128 * MIB, "xfs": 300 * MIB}
SECRET = b"an earlier tenant's bytes".ljust(4096)
RAID5 = {"type": "raid5", "stripes": 2}


def filled(driver, kind, size):
    """A mounted volume with files in several places, and holes where others were."""
    id_ = driver.create("source", size, kind).volume_id
    target, files = driver.attach(id_, kind), {}
    for number in range(12):
        (target / str(number)).mkdir()
        files[f"{number}/file"] = write(target / f"{number}/file", noise(number * 99_999 + 1, number))
    for name in list(files)[::3]:
        (target / name).unlink()
        del files[name]
    return id_, files


def check_files(driver, group, id_, kind, files):
    target = driver.attach(id_, kind)
    assert {str(each.relative_to(target)): each.read_bytes() for each in target.glob("*/file")} == files
    driver.detach(id_)
    run(*CHECKS[kind], device_of(group, id_))


def soil(group):
    """As a volume of a class that does not wipe leaves the free extents."""
    for disk in group.disks:
        run("lvm", "lvcreate", "-y", "-l100%PVS", "-n", "earlier", group.name, disk.path)
        device = device_of(group, "earlier")
        with device.open("rb") as file:
            size = file.seek(0, 2)
        for offset in range(0, size, MIB):
            write(device, SECRET, offset)
        run("lvm", "lvremove", "-y", f"{group.name}/earlier")


def tag(group, id_, key):
    (row,) = lvs(lv_of(group, id_), fields="lv_tags")
    found = re.search(rf"headroom\.{key}=(\w+)", row["lv_tags"])
    return found and found[1]


@pytest.mark.parametrize("kind", SIZES)
def test_a_snapshot_and_its_restore_write_little_more_than_is_used(rig, kind):
    size = SIZES[kind]
    group, driver = rig.serve(4 * size // EXTENT + 2)
    id_, files = filled(driver, kind, size)
    run("sync")
    before = group.disks[0].counts().written
    snapshot = driver.snapshot("s", id_).snapshot_id
    between = group.disks[0].counts().written
    copy = driver.create("copy", 0, kind, source=snapshot).volume_id
    # The smallest xfs has a log of 64 MiB.
    assert max(between - before, group.disks[0].counts().written - between) < size * 0.3
    assert not any(tag(group, each, key) for each in (snapshot, copy) for key in ("gaps", "flushed"))
    check_files(driver, group, copy, kind, files)


@pytest.mark.parametrize("kind", SIZES)
def test_a_journal_that_was_not_replayed_is_copied_with_all_it_points_to(rig, kind):
    size = SIZES[kind]
    group, driver = rig.serve(3 * size // EXTENT + 2, wipe="none")
    id_, files = filled(driver, kind, size)
    run("sync")
    # Only the journal knows that these blocks are in use.
    files["1/file"] = write(driver.target(id_) / "1/file", noise(20 * MIB))
    run("xfs_io", "-x", "-c", "shutdown -f", driver.target(id_))
    driver.detach(id_)
    copy = driver.create("copy", 0, kind, source=id_).volume_id
    assert "has not been replayed" in driver.log
    assert checksum(device_of(group, copy)) == checksum(device_of(group, id_))
    check_files(driver, group, copy, kind, files)


def test_a_filesystem_that_is_in_doubt_has_no_free_blocks(rig):
    group = rig.group(80)
    group.add_foreign("disk", 75)
    device = device_of(group, "disk")

    def damaged(kind, *command):
        run(f"mkfs.{kind}", "-q", "-F" if kind == "ext4" else "-f", device)
        assert free_blocks.read(device, kind)
        run(*command, device)
        return free_blocks.read(device, kind)

    assert not damaged("ext4", "debugfs", "-w", "-R", "ssv state 3")
    assert not damaged("ext4", "debugfs", "-w", "-R", "freeb 300 50")
    assert not damaged("ext4", "debugfs", "-w", "-R", "zap_block -p 1 2")
    assert not free_blocks.read(device, "xfs")
    spoil = ("-c", "agf 1", "-c", "addr bnoroot", "-c", "write -c recs[1].startblock 3")
    assert not damaged("xfs", "xfs_db", "-x", *spoil)
    assert not free_blocks.read(device, "ext4")
    # With a good checksum, as after a lost write.
    assert not damaged("xfs", "xfs_db", "-x", *spoil[:-1], "write -d recs[1].blockcount 100")


def test_an_xfs_that_is_restored_twice_onto_unwiped_extents_survives_a_crash(rig):
    size = SIZES["xfs"]
    group, driver = rig.serve(4 * size // EXTENT + 2, wipe="none")
    source = driver.create("source", size, "xfs").volume_id
    driver.stage(source, "xfs")
    snapshot = driver.snapshot("s", source).snapshot_id

    def restore(word, commits):
        id_ = driver.create("copy", 0, "xfs", source=snapshot).volume_id
        root = driver.stage(id_, "xfs")
        for _ in range(commits):
            os.utime(root)
            run("sync", root)
        (root / "links").mkdir()
        (root / "links/file").touch()
        for number in range(3000):
            os.link(root / "links/file", root / f"links/{word}{number:0200}")
        run("sync", root / "links")
        return id_, root

    # Its blocks get later sequence numbers than those of the second will.
    first, _ = restore("old", commits=30)
    driver.unstage(first)
    driver.delete(first)
    second, root = restore("new", commits=0)
    run("xfs_io", "-x", "-c", "shutdown -f", root)
    driver.unstage(second)
    assert len(list(driver.stage(second, "xfs").glob("links/new*"))) == 3000
    driver.unstage(second)
    run(*CHECKS["xfs"], device_of(group, second))


@pytest.mark.parametrize("layout", [LINEAR, MIRROR, RAID5], ids=layout_id)
def test_what_is_left_out_shows_no_earlier_bytes(rig, layout):
    one, other = rig.group(40), rig.group(*[21] * (1 if layout == LINEAR else 3))
    soil(other)
    # So slow that an array's first sync has hardly begun when the copy ends.
    pace = {other.name: {"backgroundRate": "40Mi"}}
    driver = rig.driver({"one": class_on(one), "other": class_on(other, layout)}, groups=pace)
    id_, files = filled(driver, "ext4", 64 * MIB)
    copy = driver.create("copy", 0, of="other", source=id_).volume_id
    device = device_of(other, copy)
    # A mirror's legs, and not its metadata.
    under = Path("/sys/block", device.resolve().name, "slaves").iterdir() if layout == MIRROR else ()
    devices = [
        device,
        *(Path("/dev", each.name) for each in under if "rimage" in (each / "dm/name").read_text()),
    ]
    assert not any(SECRET in device.read_bytes() for device in devices)
    check_files(driver, other, copy, "ext4", files)


def test_gaps_are_zeroed_after_a_reboot_too(rig):
    group, gate = rig.group(60), Gate(rig)
    driver = rig.driver({"main": class_on(group)}, start=False)
    driver.environment = shim(rig, lvm=f'if [ "$1" = lvconvert ]; then {gate.script}; fi')
    id_, files = filled(driver.start(), "ext4", 64 * MIB)
    run("lvm", "lvcreate", "-y", "-l100%FREE", "-n", "earlier", group.name)
    write(device_of(group, "earlier"), SECRET * (44 * EXTENT // len(SECRET)))
    run("lvm", "lvremove", "-y", f"{group.name}/earlier")
    gate.close()
    snapshot = driver.snapshot("s", id_, wait=False).snapshot_id
    eventually(gate.reached)
    assert (tag(group, snapshot, "state"), tag(group, snapshot, "gaps")) == ("copied", "true")
    rig.reboot(driver, gate.open)
    driver.snapshot("s", id_)
    assert SECRET not in device_of(group, snapshot).read_bytes()
    check_files(driver, group, driver.create("copy", 0, source=snapshot).volume_id, "ext4", files)


@pytest.mark.parametrize("tools_fail", [False, True], ids=["goes on", "tools fail"])
def test_a_copy_goes_on_after_a_reboot(rig, tools_fail):
    """If its gaps can no longer be found, it copies everything from the start."""
    group = rig.group(100)
    driver = rig.driver({"main": class_on(group)}, groups={group.name: {"backgroundRate": "4Mi"}})
    id_, files = filled(driver, "ext4", SIZES["ext4"])
    files["1/file"] = write(driver.target(id_) / "1/file", noise(70 * MIB))
    snapshot = driver.snapshot("s", id_, wait=False).snapshot_id
    eventually(lambda: tag(group, snapshot, "flushed"))
    driver.groups, driver.environment = None, shim(rig, dumpe2fs="exit 1") if tools_fail else {}
    driver.configure({"main": class_on(group)})
    # ext4 leaves its first KiB alone, so a mark there stays unless that is copied again.
    rig.reboot(driver, lambda: write(device_of(group, snapshot), b"mark"))
    driver.snapshot("s", id_)
    assert device_of(group, snapshot).read_bytes().startswith(b"mark") != tools_fail
    check_files(driver, group, driver.create("copy", 0, source=snapshot).volume_id, "ext4", files)
