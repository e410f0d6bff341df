"""Expansion."""

import pytest

from tests.lab.contents import read
from tests.lab.disks import lvs, run
from tests.lab.driver import Code, Mode, eventually, refused
from tests.lab.rig import checksum, class_on, fs_bytes, lv_of, noise, write
from tests.lab.shims import shim
from tests.pools import EXTENT, MIB, MIRROR, THICK_LAYOUTS, THIN, layout_id


def size_of(device):
    return int(run("blockdev", "--getsize64", device))


@pytest.mark.parametrize("layout", [*THICK_LAYOUTS, THIN | {"size": "100Mi"}], ids=layout_id)
def test_every_layout_grows_over_all_its_disks(rig, layout):
    group, driver = rig.serve(9, 4, 7, 5, 6, 8, 3, 5, 4, 6, layout=layout, maxVolumes=1)
    total, _ = driver.figures()
    volume = driver.create("v", 1, "block")
    id_, size = volume.volume_id, volume.capacity_bytes
    device, reader = driver.attach(id_, "block"), driver.publish(id_, "block", pod="reader", readonly=True)
    write(device, noise(size))
    before = checksum(device)
    assert driver.expand(id_, size + 1) == 2 * size
    with refused(Code.OUT_OF_RANGE, "no room"):
        driver.expand(id_, total + 1)
    assert driver.expand(id_, total) == size_of(device) == size_of(reader) == total
    assert checksum(device, size) == before
    assert driver.figures() == (total, 0)
    group.check_legs_apart()


@pytest.mark.everywhere
def test_a_mirror_grows_onto_a_new_disk_while_it_syncs(rig):
    group, driver = rig.serve(20, 40, layout=MIRROR, maxVolumes=2)
    group.disks[1].crawl(100)
    id_ = driver.create("v", 18 * EXTENT, "block").volume_id
    run("lvm", "lvchange", "--maxrecoveryrate", "128k", lv_of(group, id_))
    driver.attach(id_, "block")
    group.add_disk(21)
    assert float(lvs(lv_of(group, id_), fields="sync_percent")[0]["sync_percent"]) < 100
    assert driver.expand(id_, 30 * EXTENT) == 30 * EXTENT
    assert "syncing" in driver.condition(id_).message
    assert driver.figures() == (38 * EXTENT, 8 * EXTENT)
    group.check_legs_apart()


@pytest.mark.parametrize(
    ("kind", "size", "program"),
    [("xfs", 300 * MIB, "xfs_growfs"), ("btrfs", 256 * MIB, "btrfs")],
)
def test_a_retry_grows_the_filesystem(rig, kind, size, program):
    broken = rig.directory / "broken"
    driver = rig.driver(
        {"main": class_on(rig.group(200))}, environment=shim(rig, **{program: f"[ ! -e {broken} ] || exit 1"})
    )
    id_ = driver.create("v", size, kind).volume_id
    target = driver.attach(id_, kind)
    data = write(target / "file", noise(MIB))
    broken.touch()
    with refused(Code.INTERNAL, program):
        driver.expand(id_, 2 * size)
    assert fs_bytes(target) <= size
    broken.unlink()
    assert driver.expand(id_, 2 * size) == driver.expand(id_, 2 * size) == 2 * size
    assert fs_bytes(target) > size
    assert (target / "file").read_bytes() == data
    assert driver.figures() == (800 * MIB, 800 * MIB - 2 * size)


def test_nothing_shrinks(rig):
    group, driver = rig.serve(20)
    id_ = driver.create("v", 4 * EXTENT).volume_id
    with refused(Code.NOT_FOUND, "not mounted"):
        driver.expand(id_, 5 * EXTENT)
    driver.stage(id_, mode=Mode.SINGLE_NODE_READER_ONLY)
    with refused(Code.FAILED_PRECONDITION, "read-only"):
        driver.expand(id_, 5 * EXTENT)
    driver.unstage(id_)
    driver.stage(id_)
    sequence = group.sequence()
    assert driver.expand(id_, EXTENT) == driver.expand(id_, 0) == 4 * EXTENT
    with refused(Code.OUT_OF_RANGE, "nothing shrinks"):
        driver.expand(id_, EXTENT, limit=EXTENT)
    assert group.sequence() == sequence


def test_raw_growth_with_the_path_of_a_pod_that_has_left(rig):
    _, driver = rig.serve(8)
    id_ = driver.create("v", EXTENT, "block").volume_id
    left = driver.attach(id_, "block", mode=Mode.SINGLE_NODE_MULTI_WRITER)
    stays = driver.publish(id_, "block", pod="other", mode=Mode.SINGLE_NODE_MULTI_WRITER)
    driver.unpublish(id_)
    request = {"volume_id": id_, "volume_path": str(left), "capacity_range": {"required_bytes": 2 * EXTENT}}
    with refused(Code.NOT_FOUND):
        driver.call("NodeExpandVolume", **request)
    driver.call("NodeExpandVolume", staging_target_path=str(driver.staging(id_)), **request)
    assert len(stays.read_bytes()) == 2 * EXTENT


def test_growth_that_does_not_fit_names_a_size_that_does(rig):
    _, driver = rig.serve(8)
    id_ = driver.create("v", EXTENT, "block").volume_id
    driver.stage(id_, "block")
    with refused(Code.OUT_OF_RANGE, f"at most {8 * EXTENT} bytes"):
        driver.expand(id_, 1 << 40)
    assert driver.expand(id_, 8 * EXTENT) == 8 * EXTENT
    # Kubernetes lowers no request to the present size, and mounts a volume only after this status.
    with refused(Code.FAILED_PRECONDITION, "no room"):
        driver.expand(id_, 9 * EXTENT)


def test_a_filesystem_grows_though_a_read_only_mount_is_listed_first(rig):
    _, driver = rig.serve(300, wipe="none")
    for kind, size in (("ext4", 16 * MIB), ("btrfs", 256 * MIB), ("xfs", 300 * MIB)):
        id_ = driver.create(kind, size, kind).volume_id
        data = write(driver.stage(id_, kind) / "file", noise(MIB))
        reader = driver.publish(id_, kind, readonly=True)
        run("umount", driver.staging(id_))
        driver.stage(id_, kind)
        before = fs_bytes(reader)
        assert driver.expand(id_, size + 64 * MIB) == size + 64 * MIB
        assert fs_bytes(reader) > before + 48 * MIB
        assert read(reader / "file") == data


def test_growth_while_a_disk_is_missing_names_it_and_the_volume_still_mounts(rig):
    group, driver = rig.serve(12, 12, layout=MIRROR)
    id_ = driver.create("v", 2 * EXTENT).volume_id
    data = write(driver.stage(id_) / "file", noise(MIB))
    eventually(lambda: driver.condition(id_).message == "healthy")
    group.disks[1].fail()
    with refused(Code.FAILED_PRECONDITION, "is missing the disk") as caught:
        driver.expand(id_, 4 * EXTENT - 1)
    assert "Lower the request" not in caught.value.details()
    assert "headroom.requested" not in lvs(lv_of(group, id_), fields="lv_tags")[0]["lv_tags"]
    assert read(driver.publish(id_) / "file") == data


def test_a_retry_records_the_request_and_grows_an_ext4(rig):
    group, driver = rig.serve(12)
    id_ = driver.create("v", 2 * EXTENT).volume_id
    root = driver.stage(id_)
    data = write(root / "file", noise(MIB))
    run("lvm", "lvextend", "-l+4", lv_of(group, id_))
    for request in (6 * EXTENT - 1, 6 * EXTENT - 2, EXTENT):
        assert driver.expand(id_, request) == 6 * EXTENT
        assert f"requested={6 * EXTENT - 1}" in lvs(lv_of(group, id_), fields="lv_tags")[0]["lv_tags"]
    assert fs_bytes(root) > 4 * EXTENT
    assert read(root / "file") == data
