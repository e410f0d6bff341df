"""Where the driver puts a thin pool, and what it says when a class's disks do not serve."""

import pytest

from csi_driver.capacity.new_pool import needed_extents
from tests.lab.commands import as_json, headroom
from tests.lab.disks import run
from tests.lab.rig import class_on
from tests.lab.test_host import settings_of
from tests.pools import EXTENT, GIB, MIRROR, THIN


def used_extents(group):
    paths = [disk.path for disk in group.disks]
    lines = run("lvm", "pvs", "--noheadings", "-o", "pv_name,pv_pe_alloc_count", *paths).splitlines()
    used = dict(line.split() for line in lines)
    return [int(used[path]) for path in paths]


@pytest.mark.parametrize(
    ("disks", "size", "untouched"),
    [((20, 20), 10, 1), ((8, 12, 8), 10, 2), ((5, 9, 5, 8), 15, 2), ((60_000, 9), 50_000, 1)],
)
def test_a_pool_goes_on_the_fewest_disks(rig, disks, size, untouched):
    group, driver = rig.serve(*disks, layout=THIN | {"size": size * EXTENT})
    assert driver.figures()[0] == size * EXTENT
    extents = used_extents(group)
    assert extents.count(0) == untouched
    assert sum(extents) == needed_extents(size * EXTENT, EXTENT, has_spare=False)


def test_a_pool_takes_one_more_disk_if_lvm_needs_it(rig):
    group = rig.group(20, 20, 20)
    environment = settings_of(rig, "allocation { thin_pool_metadata_require_separate_pvs=1 }")
    driver = rig.driver({"main": class_on(group, THIN | {"size": 10 * EXTENT})}, environment=environment)
    assert driver.figures()[0] == 10 * EXTENT
    assert used_extents(group).count(0) == 1
    assert sum(used_extents(group)) == 12


def problems(driver):
    findings = as_json(driver, "check", status=1)
    return " ".join(f"{each['message']}. {each['advice']}" for each in findings if each["level"] == "error")


def test_a_pool_that_does_not_fit_its_tagged_disks(rig):
    group = rig.group(10, GIB // EXTENT)
    run("lvm", "pvchange", "--addtag=ssd", group.disks[0].path)
    driver = rig.driver({"main": class_on(group, THIN | {"size": 9 * EXTENT}, diskTag="ssd")}, start=False)
    cause = f"it takes {11 * EXTENT} bytes, and the disks tagged ssd have {10 * EXTENT} free"
    assert cause in problems(driver)
    assert cause in as_json(driver, "capacity")[0]["note"]
    run("lvm", "pvchange", "--addtag=ssd", group.disks[1].path)
    assert "yet to create" in as_json(driver, "capacity")[0]["note"]


def test_a_closed_disk(rig):
    group = rig.group(10, 10)
    closed = group.disks[0].path
    group.add_foreign("old", 1, closed)
    run("lvm", "pvchange", "-xn", closed)
    driver = rig.driver({"safe": class_on(group, MIRROR), "plain": class_on(group)}, start=False)
    advice = f"`pvchange -xy {closed}`"
    assert advice in problems(driver)
    for name in ("safe", "plain"):
        said = headroom(driver, "explain", name).stdout
        assert (said.count(advice), "diskTag" in said) == (1, False)
    assert advice in headroom(driver, "adopt", f"{group.name}/old", status=1).stderr
