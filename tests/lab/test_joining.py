"""Calls that come between the order of a replacement and its first step, in which the new disk joins."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from csi_driver.host import locks
from csi_driver.metadata.orders import Action, Order
from csi_driver.node import ownership
from tests.lab.disks import disk_of, run
from tests.lab.driver import Code, refused
from tests.lab.mishaps import has_data, with_data
from tests.lab.rig import fs_bytes
from tests.lab.upkeep import assert_tidy, await_no_order, members
from tests.pools import EXTENT, MIRROR


@contextlib.contextmanager
def just_ordered(group, driver, old, new):
    """As within `headroom replace`, which holds this lock until it has given the order."""
    with locks.lock_within(f"disks.{group.name}", 120):
        run("lvm", "pvcreate", new.path)
        disk, onto = (
            run("lvm", "pvs", "--noheadings", "-o", "pv_uuid", it.path).strip() for it in (old, new)
        )
        (tag,) = Order(disk, Action.REPLACE, onto, old.path).tags()
        run("lvm", "vgchange", f"--addtag={tag}", group.name)
        ownership.wake_driver(group.name)
        driver.await_available(0)
        yield


def test_calls_that_will_fit_wait_for_the_new_disk(rig):
    """After FAILED_PRECONDITION, the kubelet would not grow the volume until its pod is restarted."""
    group, driver = rig.serve(16, 16, layout=MIRROR)
    id_, (old, other), new = with_data(driver, "v", EXTENT), group.disks, disk_of(16)
    root = driver.stage(id_)
    with ThreadPoolExecutor() as pool, just_ordered(group, driver, old, new):
        growth = pool.submit(driver.expand, id_, 2 * EXTENT)
        creation = pool.submit(driver.create, "w", EXTENT)
        with refused(Code.ABORTED, "has yet to join"):
            driver.create("impatient", EXTENT, timeout=6)
        with refused(Code.RESOURCE_EXHAUSTED):
            driver.create("too large", 16 * EXTENT)
    assert (growth.result(), creation.result().capacity_bytes) == (2 * EXTENT, EXTENT)
    assert fs_bytes(root) > EXTENT
    await_no_order(group)
    assert members(group) == {other.path, new.path}
    assert_tidy(group)
    assert has_data(driver, id_)


def test_growth_does_not_wait_for_a_new_disk_that_has_failed(rig):
    """After ABORTED, the kubelet would mount the volume for no new pod."""
    group, driver = rig.serve(16, 16, layout=MIRROR)
    id_, new = with_data(driver, "v", EXTENT), disk_of(16)
    driver.stage(id_)
    with just_ordered(group, driver, group.disks[0], new):
        new.fail()
    with refused(Code.FAILED_PRECONDITION, "has yet to join"):
        driver.expand(id_, 2 * EXTENT)
    assert has_data(driver, id_)
