"""Thin classes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.contents import read
from tests.lab.disks import lvs, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.rig import checksum, class_on, lv_of, noise, write
from tests.pools import EXTENT, MIB, MIRROR, THIN


def make_pool(group, *options):
    run("lvm", "lvcreate", "--type=thin-pool", "-n", "pool", *options, group.name)


@pytest.mark.everywhere
def test_a_pool_that_takes_the_whole_group(rig):
    group = rig.group(30)
    make_pool(group, "-l", "100%FREE")
    size = int(lvs(f"{group.name}/pool", fields="lv_size")[0]["lv_size"])
    run("lvm", "vgchange", "-an", group.name)
    driver = rig.driver({"main": class_on(group, THIN | {"overprovision": 2.5})})
    total = size * 5 // 2 // EXTENT * EXTENT
    assert driver.figures() == (total, total)
    with refused(Code.RESOURCE_EXHAUSTED):
        driver.create("v", total + 1)
    assert driver.create("v", total).capacity_bytes == total
    assert driver.figures() == (total, 0)


def test_a_created_pool_comes_before_any_figure(rig):
    group = rig.group(40, 40)
    driver = rig.driver({"thick": class_on(group, MIRROR), "thin": class_on(group, THIN | {"size": "39Mi"})})
    thick = driver.figures("thick")
    assert "pool" in group.volumes()
    assert driver.figures("thin") == (10 * EXTENT, 10 * EXTENT)
    driver.create("v", 4 * EXTENT, of="thin")
    run("lvm", "lvcreate", "-V", "8M", "-n", "foreign", f"--thinpool={group.name}/pool")
    assert driver.figures("thin") == (8 * EXTENT, 4 * EXTENT)
    assert driver.restart().figures("thick") == thick
    assert driver.create("w", thick[1], of="thick").capacity_bytes == thick[0] < 36 * EXTENT


def test_a_pool_that_is_absent_or_does_not_fit(rig):
    group = rig.group(10)
    large = {"type": "thin", "pool": "large", "size": "60Mi"}
    driver = rig.driver(
        {"absent": class_on(group, THIN), "large": class_on(group, large), "thick": class_on(group)}
    )
    assert [driver.figures(name)[0] for name in ("absent", "large", "thick")] == [0, 0, 10 * EXTENT]
    assert "has no thin pool pool" in driver.log
    assert "no thin pool large, nor room" in driver.log
    group.add_disk(6)  # Enough for its data, but not for its metadata and the spare of that.
    assert [driver.figures(name)[0] for name in ("large", "large", "thick")] == [0, 0, 16 * EXTENT]
    assert driver.log.count("cannot create thin pool") == 1
    group.add_disk(20)
    assert driver.figures("large") == (60 * MIB, 60 * MIB)


def test_lowering_overprovision_gives_zero(rig):
    layout = THIN | {"size": "40Mi"}
    group, driver = rig.serve(20, layout=layout | {"overprovision": 4})
    driver.snapshot("s", driver.create("v", 15 * EXTENT).volume_id)
    assert driver.figures() == (40 * EXTENT, 10 * EXTENT)
    assert driver.restart({"main": class_on(group, layout)}).figures() == (10 * EXTENT, 0)


def test_data_past_the_threshold(rig):
    _, driver = rig.serve(20, layout=THIN | {"size": "40Mi", "overprovision": 4})
    id_ = driver.create("v", 60 * MIB, "block").volume_id
    device = driver.attach(id_, "block")
    write(device, noise(35 * MIB))
    assert driver.figures() == (160 * MIB, 100 * MIB)
    assert not driver.condition(id_).abnormal
    write(device, noise(2 * MIB), 35 * MIB)
    assert driver.figures() == (160 * MIB, 0)
    assert "WARNING class main has nothing available: the data of thin pool pool is past 90%" in driver.log
    assert "nearly full" in driver.stats(id_).volume_condition.message
    assert driver.condition(id_).abnormal
    with refused(Code.RESOURCE_EXHAUSTED, "data of thin pool"):
        driver.create("w", 1)
    with refused(Code.FAILED_PRECONDITION, "data of thin pool"):
        driver.expand(id_, 64 * MIB)
    write(device, noise(MIB), 37 * MIB)


def test_metadata_past_the_threshold_while_data_is_not(rig):
    """An empty pool's own tables fill a tenth of the smallest metadata volume, so the threshold is low."""
    group = rig.group(30)
    make_pool(group, "-L", "80M", "--poolmetadatasize", "4M")
    driver = rig.driver({"main": class_on(group, THIN | {"threshold": 5})})
    assert driver.figures() == (80 * MIB, 0)
    assert "the metadata of thin pool pool is past 5% full" in driver.log


def test_a_pool_that_does_not_zero(rig):
    group = rig.group(20)
    make_pool(group, "-L", "40M", "-Zn")
    driver = rig.driver({"wiped": class_on(group, THIN), "plain": class_on(group, THIN, wipe="none")})
    with refused(Code.RESOURCE_EXHAUSTED, "does not zero"):
        driver.create("v", 1, of="wiped")
    assert driver.figures("wiped") == (0, 0)
    assert driver.figures("plain") == (40 * MIB, 40 * MIB)


@pytest.mark.everywhere
def test_snapshots_are_instant_and_copies_stay_thin(rig):
    group = rig.group(60)
    driver = rig.driver({"thin": class_on(group, THIN | {"size": "100Mi"}), "thick": class_on(group)})
    thick = driver.create("thick", 32 * MIB, "block", of="thick").volume_id
    write(driver.attach(thick, "block"), noise(MIB), 9 * MIB)
    thin = driver.create("thin", 0, "block", source=thick).volume_id
    assert float(lvs(lv_of(group, thin), fields="data_percent")[0]["data_percent"]) < 5
    snapshot = driver.snapshot("s", thin, wait=False)
    assert snapshot.ready_to_use
    assert driver.figures() == (100 * MIB, 36 * MIB)
    driver.delete(thin)
    back = driver.create("back", 0, "block", of="thick", source=snapshot.snapshot_id).volume_id
    assert checksum(driver.attach(back, "block")) == checksum(driver.target(thick))


def test_every_volume_of_a_full_pool_can_be_written_while_one_is_copied_out(rig):
    group, slow = rig.group(20), rig.group(10)
    classes = {
        "thin": class_on(group, THIN | {"size": "24Mi", "threshold": 100}, spare="4Mi"),
        "thick": class_on(slow),
    }
    run_slowly = {slow.name: {"backgroundRate": "1Mi"}}
    driver = rig.driver(classes, groups=run_slowly)
    sizes = {"source": 2 * EXTENT, "neighbour": 2 * EXTENT, "small": EXTENT}
    ids = {name: driver.create(name, size, "block").volume_id for name, size in sizes.items()}
    devices = {name: driver.attach(id_, "block") for name, id_ in ids.items()}
    captured = write(devices["source"], noise(2 * EXTENT))
    assert driver.figures() == (5 * EXTENT, 0)
    with refused(Code.RESOURCE_EXHAUSTED, "temporary snapshot", f"{2 * EXTENT} bytes"):
        driver.create("copy", 0, "block", of="thick", source=ids["source"])
    assert not slow.volumes()

    # One extent now comes from `spare`, and the other from what is available.
    driver.detach(ids["small"])
    driver.delete(ids["small"])
    assert driver.figures() == (5 * EXTENT, EXTENT)
    with ThreadPoolExecutor() as pool:
        copy = pool.submit(driver.create, "copy", 0, "block", of="thick", source=ids["source"])
        eventually(lambda: driver.figures() == (5 * EXTENT, 0))
        written = {name: write(devices[name], noise(2 * EXTENT, name)) for name in ("source", "neighbour")}
        assert read(driver.attach(copy.result().volume_id, "block")) == captured
    for name, data in written.items():
        assert read(devices[name]) == data
    assert driver.figures() == (5 * EXTENT, EXTENT)
