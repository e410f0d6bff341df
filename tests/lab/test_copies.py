"""Snapshots, restores and clones."""

import itertools
import os
import threading
import time

import pytest

from tests.lab.disks import lvs, mapped_devices, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.rig import checksum, class_on, device_of, fs_bytes, noise, write
from tests.lab.shims import Gate, shim
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THICK_LAYOUTS, THIN, layout_id

CHECKS = {"ext4": ("e2fsck", "-fn"), "xfs": ("xfs_repair", "-n"), "btrfs": ("btrfs", "check", "--readonly")}


@pytest.fixture
def gate(rig):
    """Holds every copy from a volume after its first chunk, where it first checks its temporary snapshot."""
    gate = Gate(rig)
    gate.environment = shim(rig, dmsetup=f'if [ "$1" = status ]; then {gate.script}; fi')
    gate.close()
    return gate


def filled(driver, size, name="source"):
    id_ = driver.create(name, size, "block").volume_id
    write(driver.attach(id_, "block"), noise(size))
    return id_, checksum(driver.target(id_))


def restored(driver, source):
    id_ = driver.create(f"from {source}", 0, "block", source=source).volume_id
    return checksum(driver.attach(id_, "block"))


@pytest.mark.parametrize("layout", [*THICK_LAYOUTS, THIN | {"size": "200Mi"}], ids=layout_id)
def test_a_snapshot_outlives_its_source_on_every_layout(rig, layout):
    group, driver = rig.serve(*[30] * 5, layout=layout)
    total, _ = driver.figures()
    size = 6 * EXTENT
    id_, before = filled(driver, size)
    asked = time.time()
    snapshot = driver.snapshot("s", id_)
    assert (snapshot.size_bytes, snapshot.source_volume_id) == (size, id_)
    assert asked - 1 <= snapshot.creation_time.seconds <= time.time()
    assert driver.figures() == (total, total - 2 * size)
    kinds = {row["segtype"] for row in lvs(group.name, fields="lv_name,segtype") if row["lv_name"] != "pool"}
    assert kinds == {layout["type"]}
    write(driver.target(id_), noise(size, seed=1))
    driver.detach(id_)
    driver.delete(id_)
    driver.await_available(total - size)
    assert driver.snapshot("s", id_) == snapshot
    assert restored(driver, snapshot.snapshot_id) == before
    assert driver.figures() == (total, total - 2 * size)
    group.check_legs_apart()


@pytest.mark.parametrize(("kind", "size"), [("ext4", 16 * MIB), ("xfs", 300 * MIB), ("btrfs", 256 * MIB)])
def test_a_larger_clone_in_another_class_mounts_beside_its_source(rig, kind, size):
    one, other = rig.group(100), rig.group(320)
    driver = rig.driver({"one": class_on(one, wipe="none"), "other": class_on(other, wipe="none")})
    source = driver.create("source", size, kind).volume_id
    data = write(driver.attach(source, kind) / "file", noise(MIB))
    clone = driver.create("clone", 2 * size, "", of="other", source=source)
    assert (clone.capacity_bytes, clone.content_source.volume.volume_id) == (2 * size, source)
    assert driver.figures("one") == (400 * MIB, 400 * MIB - size)
    target = driver.attach(clone.volume_id, kind)
    assert (target / "file").read_bytes() == data
    assert fs_bytes(target) > size
    write(target / "file", b"changed")
    driver.detach(source)
    assert (driver.attach(source, kind) / "file").read_bytes() == data

    second = driver.create("clone of the clone", 0, kind, of="other", source=clone.volume_id).volume_id
    assert (driver.attach(second, kind) / "file").read_bytes().startswith(b"changed")
    driver.detach(second)
    run(*CHECKS[kind], device_of(other, second))


@pytest.mark.parametrize(
    ("layout", "kind"),
    [(MIRROR, "ext4"), *((THIN | {"size": "400Mi", "overprovision": 3}, kind) for kind in CHECKS)],
    ids=lambda value: value if isinstance(value, str) else layout_id(value),
)
def test_a_snapshot_under_continuous_writes(rig, layout, kind):
    group, driver = rig.serve(110, 110, layout=layout)
    id_ = driver.create("v", 64 * MIB, kind).volume_id
    target, synced, stop = driver.attach(id_, kind), [], threading.Event()

    def keep_writing():
        directory = os.open(target, os.O_RDONLY)
        for index in itertools.takewhile(lambda _: not stop.wait(0.02), range(3000)):
            write(target / "churn", noise(256 << 10, index), index % 32 * (256 << 10))
            write(target / str(index), noise(4096, index))
            os.fsync(directory)
            synced.append(index)
        os.close(directory)

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        eventually(lambda: len(synced) > 20)
        before = list(synced)
        snapshot = driver.snapshot("s", id_)
    finally:
        stop.set()
        writer.join()
    assert len(synced) > len(before)
    copy = driver.create("copy", 0, kind, source=snapshot.snapshot_id).volume_id
    files = driver.attach(copy, kind)
    assert all((files / str(index)).read_bytes() == noise(4096, index) for index in before)
    driver.detach(copy)
    run(*CHECKS[kind], device_of(group, copy))


@pytest.mark.everywhere
def test_a_running_copy(rig, gate):
    group = rig.group(40)
    driver = rig.driver({"main": class_on(group, maxVolumes=2, spare="40Mi")}, environment=gate.environment)
    id_, before = filled(driver, 8 * EXTENT)
    with refused(Code.ABORTED, "still being copied"):
        driver.create("clone", 0, "block", source=id_, timeout=8)
    eventually(gate.reached)
    assert list(driver.volumes()) == [id_]
    with refused(Code.ABORTED, "being copied"):
        driver.expand(id_, 9 * EXTENT, timeout=4)
    write(driver.target(id_), noise(8 * EXTENT, seed=1))

    # Neither a restart nor the end of the source changes the moment that was fixed.
    driver.detach(id_)
    driver.delete(id_)
    driver.stop()
    gate.open()
    clone = driver.start().create("clone", 0, "block", source=id_).volume_id
    assert checksum(driver.attach(clone, "block")) == before
    driver.await_available(22 * EXTENT)


def test_a_temporary_snapshot_s_space_is_borrowed_and_refused_where_there_is_none(rig, gate):
    group = rig.group(20)
    driver = rig.driver({"main": class_on(group)}, environment=gate.environment)
    id_, _ = filled(driver, 5 * EXTENT)
    snapshot = driver.snapshot("s", id_, wait=False)
    assert not snapshot.ready_to_use
    assert driver.figures() == (20 * EXTENT, 4 * EXTENT)
    with refused(Code.ABORTED, "once a wipe or a copy ends"):
        driver.create("rest", 5 * EXTENT, timeout=4)
    with refused(Code.ABORTED, "still being copied"):
        driver.create("restored", 0, "block", source=snapshot.snapshot_id, timeout=4)
    gate.open()
    driver.create("rest", 5 * EXTENT)
    driver.snapshot("s", id_)
    with refused(Code.RESOURCE_EXHAUSTED, "temporary snapshot"):
        driver.snapshot("no room to copy", id_)
    assert driver.figures() == (20 * EXTENT, 5 * EXTENT)
    assert len(group.volumes()) == 3


def test_the_temporary_snapshot_grows(rig, gate):
    group = rig.group(600)
    driver = rig.driver({"main": class_on(group, wipe="none")}, environment=gate.environment)
    id_ = driver.create("v", 600 * MIB, "block").volume_id
    device = driver.attach(id_, "block")
    driver.snapshot("s", id_, wait=False)
    eventually(gate.reached)
    assert driver.figures()[1] == (2400 - 1200 - 512) * MIB
    run("dd", "if=/dev/zero", f"of={device}", "bs=4M", "count=50", "oflag=direct")
    gate.open()
    assert driver.snapshot("s", id_).ready_to_use
    assert "temporary snapshot of" in driver.log
    assert driver.figures()[1] == 1200 * MIB


def test_an_overflow_is_final_and_leaves_nothing(rig, gate):
    group = rig.group(17)
    driver = rig.driver({"main": class_on(group)}, environment=gate.environment)
    id_, _ = filled(driver, 8 * EXTENT)
    snapshot = driver.snapshot("s", id_, wait=False).snapshot_id
    eventually(gate.reached)
    write(driver.target(id_), noise(8 * EXTENT, seed=1))
    gate.open()
    eventually(lambda: f"copy of {snapshot} ended" in driver.log)
    moment = driver.snapshots()[snapshot].creation_time
    for _ in range(2):
        # Kubernetes' snapshotter takes this code as final.
        with refused(Code.FAILED_PRECONDITION, "changed more than", "Delete snapshot"):
            driver.snapshot("s", id_)
        with refused(Code.FAILED_PRECONDITION, "changed more than"):
            driver.create("restored", 0, "block", source=snapshot)
        failed = driver.snapshots()[snapshot]
        assert (failed.ready_to_use, failed.creation_time) == (False, moment)
        driver.restart()
    driver.delete(snapshot)
    driver.await_available(9 * EXTENT)
    assert len(mapped_devices()) == 2


def test_deleting_a_snapshot_cancels_its_copy(rig, gate):
    group = rig.group(40)
    driver = rig.driver({"main": class_on(group)}, environment=gate.environment)
    id_, _ = filled(driver, 8 * EXTENT)
    snapshot = driver.snapshot("s", id_, wait=False).snapshot_id
    eventually(gate.reached)
    driver.delete(snapshot)
    assert not driver.snapshots()
    gate.open()
    driver.await_available(32 * EXTENT)
    assert f"copy of {snapshot} stopped" in driver.log
    assert len(group.volumes()) == 1


def test_listing_and_refusing_snapshots(rig):
    _, driver = rig.serve(200, layout=THIN | {"size": "40Mi", "overprovision": 20}, maxVolumes=6)
    one, other = (driver.create(name, 2 * EXTENT).volume_id for name in "ab")
    driver.stage(one)
    ids = [driver.snapshot(f"s{index}", source).snapshot_id for index, source in enumerate([one, one, other])]
    assert set(driver.snapshots(source_volume_id=one)) == set(ids[:2])
    assert list(driver.snapshots(snapshot_id=ids[2])) == ids[2:]
    assert not driver.snapshots(snapshot_id=ids[2], source_volume_id=one)
    token = driver.call("ListSnapshots", max_entries=2).next_token
    assert list(driver.snapshots(starting_token=token)) == [max(ids)]
    assert set(driver.volumes()) == {one, other}

    with refused(Code.ALREADY_EXISTS):
        driver.snapshot("s0", other)
    with refused(Code.NOT_FOUND):
        driver.stage(ids[0])
    with refused(Code.OUT_OF_RANGE):
        driver.create("smaller", 0, source=ids[0], limit=EXTENT)
    with refused(Code.INVALID_ARGUMENT, "holds ext4"):
        driver.create("other filesystem", 0, "xfs", source=ids[0])
    with refused(Code.RESOURCE_EXHAUSTED, "node-2"):
        driver.snapshot("elsewhere", "vol_" + "0" * 24 + ".node-2")
    driver.call("DeleteVolume", volume_id=ids[0])
    assert driver.create("rounded up", 1, source=ids[0]).capacity_bytes == 2 * EXTENT
    with refused(Code.RESOURCE_EXHAUSTED, "limit of 6"):
        driver.snapshot("one too many", one)


def test_a_clone_of_an_unused_volume_can_be_formatted(rig):
    _, driver = rig.serve(20, layout=LINEAR)
    clone = driver.create("clone", 0, source=driver.create("blank", EXTENT).volume_id).volume_id
    assert [entry.name for entry in driver.attach(clone).iterdir()] == ["lost+found"]


@pytest.mark.parametrize("layout", [LINEAR, THIN | {"size": "56Mi"}], ids=layout_id)
def test_a_snapshot_can_report_its_source_s_request_and_is_restored_whole_at_that_size(rig, layout):
    group = rig.group(20)
    driver = rig.driver(
        {"main": class_on(group, layout, maxVolumes=8)}, options=["--snapshot-size=requested"]
    )
    id_ = driver.create("v", 5_000_000, "block").volume_id
    write(driver.attach(id_, "block"), noise(2 * EXTENT))
    snapshot = driver.snapshot("s", id_)
    assert snapshot.size_bytes == 5_000_000
    restored = driver.create("restored", snapshot.size_bytes, "block", source=snapshot.snapshot_id)
    assert checksum(device_of(group, restored.volume_id)) == checksum(driver.target(id_))
    for number, size in enumerate((6_000_000, 10_000_000)):
        driver.expand(id_, size)
        assert driver.snapshot(f"grown-{number}", id_).size_bytes <= size
    driver.options.clear()
    assert driver.restart().snapshots()[snapshot.snapshot_id].size_bytes == 2 * EXTENT
