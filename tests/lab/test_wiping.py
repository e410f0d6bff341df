"""No volume reads what an earlier one wrote."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.disks import lvs
from tests.lab.driver import Code, eventually, refused
from tests.lab.rig import checksum, class_on, write
from tests.lab.shims import Gate, shim
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN, layout_id, striped

SECRET = b"a tenant's data."


def fill(driver, id_, size):
    write(driver.attach(id_, "block"), SECRET * (size // len(SECRET)))
    driver.detach(id_)


@pytest.mark.parametrize("wipe", ["zero", "discard"])
@pytest.mark.parametrize(
    "layout", [LINEAR, MIRROR, striped("raid5", 2), THIN | {"size": "24Mi", "threshold": 100}], ids=layout_id
)
def test_the_next_owner_reads_none_of_the_old_bytes(rig, layout, wipe):
    group, driver = rig.serve(6, 6, 6, layout=layout, wipe=wipe, maxVolumes=1)
    total, _ = driver.figures()
    old = driver.create("v", total, "block").volume_id
    fill(driver, old, total)
    driver.delete(old)
    # At once, and under the same name: the create waits for the space.
    device = driver.attach(driver.create("v", total, "block").volume_id, "block")
    for offset in range(0, total, MIB):
        write(device, bytes(512), offset)
    assert checksum(device) == hashlib.sha256(bytes(total)).hexdigest()
    if layout["type"] != "thin":
        assert not any(disk.holds(SECRET) for disk in group.disks)


def test_a_copy_leaves_none_of_the_source_in_its_temporary_snapshot(rig):
    group, gate = rig.group(20), Gate(rig)
    environment = shim(rig, dmsetup=f'if [ "$1" = status ]; then {gate.script}; fi')
    driver = rig.driver({"main": class_on(group)}, environment=environment)
    id_ = driver.create("v", 3 * EXTENT, "block").volume_id
    fill(driver, id_, 3 * EXTENT)
    gate.close()
    snapshot = driver.snapshot("s", id_, wait=False).snapshot_id
    eventually(gate.reached)
    fill(driver, id_, 3 * EXTENT)
    driver.delete(id_)
    driver.delete(snapshot)
    gate.open()
    driver.await_available(20 * EXTENT)
    assert not group.disks[0].holds(SECRET)


def test_a_slow_wipe_holds_its_space_and_resumes_after_a_restart(rig):
    size = 80 * EXTENT
    group, driver = rig.serve(81)
    id_ = driver.create("v", size, "block").volume_id
    fill(driver, id_, size)
    group.disks[0].crawl(600)
    driver.delete(id_)
    assert not driver.volumes()
    assert driver.figures() == (81 * EXTENT, EXTENT)
    with refused(Code.ABORTED, "once a wipe or a copy ends"):
        driver.create("v", size, timeout=3)
    with refused(Code.RESOURCE_EXHAUSTED):
        driver.create("v", 82 * EXTENT)

    def checkpoint():
        return re.search(r"headroom.wiped=(\d+)", lvs(group.name, fields="lv_tags")[0]["lv_tags"])

    assert 0 < int(eventually(checkpoint)[1]) < size
    driver.stop()
    group.disks[0].recover()
    assert group.disks[0].holds(SECRET)
    assert driver.start().create("v", size).capacity_bytes == size
    assert not group.disks[0].holds(SECRET)


def test_a_delete_that_arrives_during_the_create_leaks_nothing(rig):
    group, gate = rig.group(10), Gate(rig)
    group.disks[0].use_first_extent()
    driver = rig.driver({"main": class_on(group)}, environment=shim(rig, wipefs=gate.script))
    gate.close()
    with ThreadPoolExecutor() as pool:
        created = pool.submit(driver.create, "v", EXTENT)
        eventually(gate.reached)
        id_ = f"{group.volumes().pop()}.node-1"
        assert not driver.volumes()
        assert driver.figures() == (10 * EXTENT, 10 * EXTENT)
        with refused(Code.ABORTED):
            driver.delete(id_)
        with refused(Code.ABORTED, "another call"):
            driver.create("v", EXTENT)
        gate.open()
        assert created.result().volume_id == id_
    driver.delete(id_)
    eventually(lambda: not group.volumes())
