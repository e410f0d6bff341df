"""Background work beside tenants. How much it leaves them is for tests/bench/yielding.py to say."""

import contextlib
import re
import subprocess

import pytest

from csi_driver.host import targets
from csi_driver.waiting import poll
from tests.lab.commands import as_json, headroom
from tests.lab.disks import lvs, run
from tests.lab.driver import eventually
from tests.lab.mishaps import SECRET, device_name, with_secret
from tests.lab.rig import checksum, class_on, lv_of, noise, write
from tests.lab.test_scrubs import scrubbed
from tests.pools import EXTENT, MIB, MIRROR

SIZE = 32 * EXTENT


@contextlib.contextmanager
def busy(device):
    """A tenant that reads without a pause."""
    loop = f"while dd if='{device}' of=/dev/null bs=4k iflag=direct status=none; do :; done"
    with subprocess.Popen(["timeout", "600", "sh", "-c", loop]) as tenant:
        try:
            yield
            assert tenant.poll() is None
        finally:
            tenant.terminate()


def node(rig, extents=80):
    group = rig.group(extents, extents)
    driver = rig.driver({"main": class_on(group, MIRROR)})
    tenant = driver.create("tenant", EXTENT, "block").volume_id
    return group, driver, driver.stage(tenant, "block") / "headroom-device"


def await_a_pause(group, id_):
    """Between its pauses the check runs for some hundredths of a second, which `eventually` can miss."""
    name = device_name(group, id_)
    assert poll(lambda: targets.raid(name).action == "check", 120, pause=0.005)
    assert poll(lambda: targets.raid(name).action == "idle", 120, pause=0.005)
    assert not scrubbed(group, id_)


@pytest.mark.long
@pytest.mark.parametrize(
    "where", [None, 0.01, pytest.param(0.6, marks=pytest.mark.everywhere)], ids=["nowhere", "early", "late"]
)
def test_a_scrub_that_pauses_misses_no_difference(rig, where):
    group, driver, device = node(rig)
    id_ = with_secret(driver, "v", SIZE)
    if where:
        (row,) = lvs("--all", f"{lv_of(group, id_)}_rimage_1", fields="seg_pe_ranges")
        path, first = re.fullmatch(r"(.*):(\d+)-\d+", row["seg_pe_ranges"]).groups()
        write(path, b"rot!" * 128, MIB + int(first) * EXTENT + int(where * SIZE) // 512 * 512)
    run("lvm", "lvchange", "--maxrecoveryrate=16m", lv_of(group, id_))
    with busy(device):
        headroom(driver, "scrub", id_, "--no-wait")
        if where == 0.01:
            eventually(lambda: scrubbed(group, id_))
        else:
            await_a_pause(group, id_)
    assert bool(int(eventually(lambda: scrubbed(group, id_))[2])) == bool(where)


@pytest.mark.long
def test_a_scrub_ends_after_a_kill_or_a_snapshot_in_a_pause(rig):
    group, driver, device = node(rig, 110)
    id_ = with_secret(driver, "v", SIZE)
    run("lvm", "lvchange", "--maxrecoveryrate=32m", lv_of(group, id_))
    with busy(device):
        headroom(driver, "scrub", id_, "--no-wait")
        await_a_pause(group, id_)
        driver.restart()
        await_a_pause(group, id_)
        driver.snapshot("snapshot", id_, wait=False)
    assert as_json(driver, "scrub", id_)[0]["state"] == "equal"


@pytest.mark.long
def test_a_copy_and_a_wipe_end_beside_a_tenant_who_never_pauses(rig):
    group, driver, device = node(rig)
    id_ = with_secret(driver, "v", 4 * EXTENT)
    with busy(device):
        snapshot = driver.snapshot("snapshot", id_).snapshot_id
        copy = driver.create("copy", 0, "block", source=snapshot).volume_id
        assert (driver.stage(copy, "block") / "headroom-device").read_bytes().count(SECRET) == MIB
        driver.unstage(copy)
        for each in (id_, snapshot, copy):
            driver.delete(each)
        eventually(lambda: len(group.volumes()) == 1)
    assert not any(disk.holds(SECRET) for disk in group.disks)


@pytest.mark.long
def test_a_copy_does_not_give_way_until_its_temporary_snapshot_overflows(rig):
    """There is room for half of the source, which its tenant writes over in about a quarter of a minute."""
    size = 64 * EXTENT
    group, driver = rig.serve(160)
    source = driver.create("source", size, "block").volume_id
    device = driver.stage(source, "block") / "headroom-device"
    write(device, noise(MIB) * (size // MIB))
    before = checksum(device)
    snapshot = driver.snapshot("snapshot", source, wait=False).snapshot_id
    for at in range(0, size, 32 << 10):
        write(device, SECRET * 256, at)
        if at % EXTENT == 0 and driver.snapshots()[snapshot].ready_to_use:
            break
    driver.snapshot("snapshot", source)
    driver.unstage(source)
    driver.delete(source)
    restored = driver.create("restored", 0, "block", source=snapshot).volume_id
    assert checksum(driver.stage(restored, "block") / "headroom-device") == before
    assert len(group.volumes()) == 2
