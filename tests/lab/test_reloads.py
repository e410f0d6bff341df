"""An array gets a new table while a write is on its way to failing on one leg."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from tests.lab.commands import headroom
from tests.lab.contents import read
from tests.lab.disks import lvs
from tests.lab.driver import Code, eventually, patiently, refused
from tests.lab.legs import check_when_healthy
from tests.lab.mishaps import await_healthy, disks_of
from tests.lab.rig import class_on, lv_of
from tests.lab.shims import Gate, shim
from tests.lab.test_whole_mirrors import LAYOUTS, first_extent_at
from tests.pools import EXTENT, MIRROR, THIN

OLD, NEW = b"old!" * 1024, b"new!" * 1024


def grow(driver, id_):
    driver.expand(id_, 4 * EXTENT)


def fail_to_grow(driver, id_):
    with refused(Code.FAILED_PRECONDITION, "once its lost leg has been rebuilt"):
        grow(driver, id_)


def scrub(driver, id_):
    headroom(driver, "scrub", id_, "--no-wait")


def snapshot(driver, id_):
    driver.snapshot("snapshot", id_, wait=False)


def write_directly(path, data):
    descriptor = os.open(path, os.O_WRONLY | os.O_DIRECT | os.O_SYNC)
    with os.fdopen(descriptor, "wb", buffering=0) as device, mmap.mmap(-1, len(data)) as aligned:
        aligned.write(data)
        assert device.write(aligned) == len(data)


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "leg", "work"),
    [
        pytest.param("raid1", 0, grow, marks=pytest.mark.everywhere),
        ("raid1", 1, grow),
        ("raid5", 0, fail_to_grow),
        ("raid10", 1, fail_to_grow),
        ("raid1", 0, scrub),
        ("raid10", 1, scrub),
        ("raid1", 0, snapshot),
    ],
)
def test_a_write_that_fails_on_one_leg_during_a_reload_is_kept(rig, layout, leg, work):
    settings, legs = LAYOUTS[layout]
    group, driver = rig.serve(*[16] * legs, layout=settings)
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    device = driver.stage(id_, "block") / "headroom-device"
    write_directly(device, OLD)
    images = [f"{id_.partition('.')[0]}_rimage_{number}" for number in (leg, 1 - leg)]
    (failing,), (other,) = (disks_of(group, image) for image in images)
    (row,) = lvs("--all", f"{lv_of(group, id_)}_rimage_{leg}", fields="seg_pe_ranges")
    extent = int(row["seg_pe_ranges"].rpartition(":")[2].partition("-")[0])
    failing.fail_slowly(first_extent_at(failing) + extent * EXTENT, len(NEW), milliseconds=2000)
    with ThreadPoolExecutor() as pool:
        written = pool.submit(write_directly, device, NEW)
        assert not wait([written], 0.3).done
        patiently(lambda: work(driver, id_))
        written.result()
    failing.recover()
    check_when_healthy(driver, id_)
    assert read(device)[: len(NEW)] == NEW
    rig.reboot(driver, other.fail)
    assert read(driver.stage(id_, "block") / "headroom-device")[: len(NEW)] == NEW


@pytest.mark.long
@pytest.mark.parametrize("work", ["scrub", "growth", "a create after growth"])
def test_a_write_that_fails_on_one_leg_of_a_pool_during_a_reload_is_kept(rig, work):
    group = rig.group(24, 24)
    settings = class_on(group, THIN | {"backing": MIRROR}, share="40%")
    gate = Gate(rig)
    # The first suspend or change of the work waits, until the write is under way.
    at_the_start = f'case "$1" in suspend | lvextend | lvcreate | lvchange) {gate.script};; esac'
    driver = rig.driver({"main": settings}, environment=shim(rig, lvm=at_the_start, dmsetup=at_the_start))
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    device = driver.stage(id_, "block") / "headroom-device"
    write_directly(device, OLD)
    await_healthy(driver, id_)
    larger = {"main": settings | {"share": "90%"}}
    if work == "a create after growth":
        await_healthy(driver.restart(larger), id_)
        driver.figures()
    (failing,), (other,) = (disks_of(group, f"{THIN['pool']}_tdata_rimage_{leg}") for leg in (0, 1))
    failing.fail_slowly(Path(failing.path).read_bytes().index(OLD), len(NEW), milliseconds=3000)
    with ThreadPoolExecutor() as pool:
        if work == "growth":
            gate.close()
            driver.restart(larger)
            eventually(gate.reached)
        written = pool.submit(write_directly, device, NEW)
        assert not wait([written], 0.3).done
        if work == "growth":
            gate.open()
        elif work == "scrub":
            scrub(driver, id_)
        else:
            driver.create("w", EXTENT)
        written.result()
    failing.recover()
    await_healthy(driver, id_)
    rig.reboot(driver, other.fail)
    assert read(driver.stage(id_, "block") / "headroom-device")[: len(NEW)] == NEW
