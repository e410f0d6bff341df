"""ControllerExpandVolume, which grows a volume whether or not it is in use."""

import contextlib
import struct
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.lab import legs
from tests.lab.contents import read
from tests.lab.driver import Code, eventually, refused
from tests.lab.rig import class_on, fs_bytes, noise, write
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN, layout_id, striped

LAYOUTS = [LINEAR, MIRROR, striped("raid5", 2), striped("raid10", 2), THIN | {"size": "48Mi"}]


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_a_raw_volume_grows_onto_zeros_after_a_reboot(rig, layout):
    driver = rig.driver({"main": class_on(rig.group(20, 20, 20, 20, noisy=True), layout, maxVolumes=1)})
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    data = write(driver.attach(id_, "block"), noise(2 * EXTENT))
    eventually(lambda: driver.condition(id_).message == "healthy")
    rig.reboot(driver)
    assert driver.grow(id_, 4 * EXTENT - 1) == driver.grow(id_, EXTENT) == 4 * EXTENT
    rig.reboot(driver)
    assert driver.attach(id_, "block").read_bytes() == data + bytes(2 * EXTENT)
    eventually(lambda: driver.condition(id_).message == "healthy")


@pytest.mark.parametrize(
    ("kind", "size", "encrypted"),
    [("ext4", 16 * MIB, True), ("xfs", 300 * MIB, False), ("btrfs", 256 * MIB, False)],
)
def test_a_filesystem_grows_at_once_if_it_is_mounted_and_else_when_it_next_is(rig, kind, size, encrypted):
    _, driver = rig.serve(140, wipe="none", encrypted=encrypted, maxVolumes=1)
    id_ = driver.create("v", size, kind).volume_id
    root = driver.attach(id_, kind)
    data, before = write(root / "file", noise(MIB)), fs_bytes(root)
    driver.grow(id_, size + 64 * MIB)
    assert fs_bytes(root) > before + 48 * MIB
    driver.detach(id_)
    driver.grow(id_, size + 128 * MIB)
    assert fs_bytes(driver.attach(id_, kind)) > before + 112 * MIB
    assert read(root / "file") == data


def test_a_growth_that_is_refused_or_waits_keeps_nobody_from_mounting(rig):
    group = rig.group(40)
    driver = rig.driver({"main": class_on(group)})
    id_ = driver.create("v", 2 * EXTENT).volume_id
    with refused(Code.OUT_OF_RANGE, f"at most {40 * EXTENT} bytes"):
        driver.grow(id_, 1 << 40)
    other = driver.create("other", 38 * EXTENT, "block").volume_id
    write(driver.attach(other, "block"), noise(38 * EXTENT))
    driver.detach(other)
    driver.groups = {group.name: {"backgroundRate": "1Mi"}}
    driver.restart({"main": class_on(group)})
    # The growth waits for this wipe.
    driver.delete(other)
    with ThreadPoolExecutor(1) as pool:
        growth = pool.submit(driver.grow, id_, 4 * EXTENT, timeout=12)
        eventually(lambda: _is_staged(driver, id_))
        assert not growth.done()
        with refused(Code.ABORTED):
            growth.result()


def _is_staged(driver, id_):
    """It may meet one of the growth's tries."""
    with contextlib.suppress(grpc.RpcError):
        return driver.stage(id_)


def test_a_volume_that_was_never_staged_grows_onto_no_old_signature(rig):
    group, driver = rig.serve(12, wipe="none")
    size = 8 * EXTENT
    old = driver.create("old", size, "block").volume_id
    # That of an array of the oldest format, which is at its device's end.
    write(
        driver.attach(old, "block"),
        struct.pack("<IIII", 0xA92B4EFC, 0, 90, 0).ljust(4096, b"\0"),
        size - 65536,
    )
    driver.detach(old)
    driver.delete(old)
    eventually(lambda: not group.volumes())
    id_ = driver.create("v", size // 2).volume_id
    driver.grow(id_, size)
    assert fs_bytes(driver.stage(id_)) > size // 2


def test_a_refused_growth_does_not_make_an_absent_leg_stale(rig):
    def change_over():
        group.disks[0].recover()
        group.disks[1].fail()

    group, driver = rig.serve(8, 8, layout=MIRROR, maxVolumes=1)
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    data = write(driver.attach(id_, "block"), noise(2 * EXTENT))
    legs.check_when_healthy(driver, id_)
    driver.detach(id_)
    rig.reboot(driver, group.disks[0].fail)
    with refused(Code.FAILED_PRECONDITION, "is missing the disk"):
        driver.grow(id_, 4 * EXTENT)
    rig.reboot(driver, change_over)
    assert read(driver.attach(id_, "block")) == data
