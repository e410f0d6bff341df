"""The figures, against real LVM."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from csi_driver import TOPOLOGY_KEY
from tests.lab.disks import lvs, run
from tests.lab.driver import Code, Mode, capability, refused
from tests.lab.rig import class_on, lv_of
from tests.pools import EXTENT, GIB, LINEAR, MIB, MIRROR, THICK_LAYOUTS, WORKED, layout_id, striped


@pytest.mark.parametrize(
    ("layout", "disks", "slots", "total"),
    [pytest.param(*row[:3], row[4] * EXTENT, id=f"{row[0]['type']}{row[1]}") for row in WORKED],
)
def test_worked_pools_are_built_in_full(rig, layout, disks, slots, total):
    group, driver = rig.serve(*disks, layout=layout, maxVolumes=slots, wipe="none")
    reply = driver.capacity()
    assert reply.total_capacity == reply.available_capacity == reply.maximum_volume_size.value == total
    with refused(Code.RESOURCE_EXHAUSTED, total):
        driver.create("too large", total + 1)
    whole = driver.create("whole", total)
    assert [int(row["lv_size"]) for row in lvs(group.name, fields="lv_size")] == [total]
    group.check_legs_apart()
    driver.delete(whole.volume_id)

    step = reply.minimum_volume_size.value
    sizes = [total // slots // step * step] * (slots - 1)
    for index, size in enumerate([*sizes, total - sum(sizes)]):
        assert driver.create(f"part {index}", size).capacity_bytes == size
    assert driver.figures() == (total, 0)
    group.check_legs_apart()


@pytest.mark.parametrize("layout", THICK_LAYOUTS, ids=layout_id)
def test_the_promise_holds_on_shredded_disks(rig, layout):
    """Some legs have no two free extents in a row, so their metadata cannot lie next to their data."""
    group = rig.group(5, 6, 5, 4, 6, 5, 3)
    holes = [f"{disk.path}:1:3" for disk in group.disks[:3]] + [f"{group.disks[4].path}:2"]
    group.add_foreign("foreign", 7, *holes)
    driver = rig.driver({"main": class_on(group, layout, maxVolumes=1, wipe="none")})
    total, available = driver.figures()
    assert driver.create("whole", available).capacity_bytes == total > 0
    group.check_legs_apart()


def test_a_volume_that_fits_one_run_gets_one_and_grows_in_place(rig):
    group, driver = rig.serve(20, 20, layout=MIRROR)
    id_ = driver.create("v", 5 * EXTENT, "block").volume_id
    driver.stage(id_, "block")
    driver.expand(id_, 9 * EXTENT)
    assert {row["seg_count"] for row in lvs("--all", group.name, fields="lv_name,seg_count")} == {"1"}


def test_a_mirror_on_unequal_disks_offers_the_smaller(rig):
    _, driver = rig.serve(25600, 2560, layout=MIRROR, maxVolumes=16)
    total = 10 * GIB - 16 * EXTENT
    assert driver.figures() == (total, total)
    assert driver.create("all", total).capacity_bytes == total


def test_too_few_disks_give_zero_and_a_reason(rig):
    _, driver = rig.serve(9, 9, layout=striped("striped", 3))
    assert driver.figures() == driver.figures() == (0, 0)
    assert driver.log.count("needs 3 disks, and the group has 2") == 1
    with refused(Code.RESOURCE_EXHAUSTED, "needs 3 disks"):
        driver.create("v", EXTENT)


@pytest.mark.parametrize("setting", [{"spare": "1Gi"}, {"quota": "177Mi"}], ids=["spare", "quota"])
def test_spare_and_quota_are_enforced(rig, setting):
    _, driver = rig.serve(300, **setting)
    assert driver.figures() == (44 * EXTENT, 44 * EXTENT)
    driver.create("most", 40 * EXTENT)
    with refused(Code.RESOURCE_EXHAUSTED):
        driver.create("one more", 5 * EXTENT)


def test_outside_changes_show_in_the_next_answer(rig):
    group = rig.group(20, 30, create=False)
    driver = rig.driver({"main": class_on(group, MIRROR, maxVolumes=2)})
    assert driver.figures() == (0, 0)
    with refused(Code.RESOURCE_EXHAUSTED, "is not on this node"):
        driver.create("v", EXTENT)
    run("lvm", "vgcreate", group.name, *(disk.path for disk in group.disks))
    assert driver.figures() == (18 * EXTENT, 18 * EXTENT)
    driver.create("v", 3 * EXTENT)
    group.add_disk(11)
    assert driver.figures() == (28 * EXTENT, 25 * EXTENT)
    group.add_foreign("foreign", 5, group.disks[1].path)
    assert driver.figures() == (23 * EXTENT, 20 * EXTENT)
    run("lvm", "lvremove", "-y", f"{group.name}/foreign")
    assert driver.figures() == (28 * EXTENT, 25 * EXTENT)


def test_the_leg_assignment_lasts_over_the_last_delete_and_a_restart(rig):
    group, driver = rig.serve(10, 10, layout=MIRROR, maxVolumes=1, wipe="none")
    volume = driver.create("v", EXTENT)
    group.add_disk(40)
    assert driver.figures() == (9 * EXTENT, 0)
    driver.delete(volume.volume_id)
    assert driver.restart().figures() == (9 * EXTENT, 9 * EXTENT)


def test_each_class_reports_its_own_disks(rig):
    one, other = rig.group(10), rig.group(20, 30, 40)
    run("lvm", "pvchange", "--addtag", "fast", other.disks[1].path)
    run("lvm", "pvchange", "--allocatable", "n", other.disks[2].path)
    driver = rig.driver({"a": class_on(one), "b": class_on(other), "c": class_on(other, diskTag="fast")})
    assert [driver.figures(name)[0] // EXTENT for name in (None, "a", "b", "c", "absent")] == [
        10,
        10,
        50,
        30,
        0,
    ]
    volume = driver.create("v", 5 * EXTENT, of="c")
    assert other.disks[1].path in lvs(lv_of(other, volume.volume_id), fields="devices")[0]["devices"]
    assert driver.figures("a") == (10 * EXTENT, 10 * EXTENT)


def test_classes_that_share_disks(rig):
    group = rig.group(20, 20)
    driver = rig.driver({"safe": class_on(group, MIRROR, maxVolumes=2), "plain": class_on(group)})
    driver.create("plain", 6 * EXTENT, of="plain")
    assert driver.figures("safe") == (18 * EXTENT, 12 * EXTENT)
    driver.create("safe", 12 * EXTENT, of="safe")
    assert driver.figures("safe") == (18 * EXTENT, 0)
    assert driver.figures("plain") == (40 * EXTENT, 8 * EXTENT)
    driver.create("rest", 8 * EXTENT, of="plain")


@pytest.mark.everywhere
def test_a_full_metadata_area_shows_before_lvm_refuses(rig):
    group = rig.group(200, options=("--metadatasize", "56k", "--dataalignment", "64k"))
    driver = rig.driver({"main": class_on(group, maxVolumes=1000)})
    total, _ = driver.figures()
    made = []
    while driver.figures()[1]:
        made.append(driver.create(f"{len(made):03}" + "%" * 125, EXTENT).volume_id)
    assert 5 < len(made) < 100
    assert driver.figures() == (total, 0)
    with refused(Code.RESOURCE_EXHAUSTED, "metadata area"):
        driver.create("one more", EXTENT)
    driver.stage(made.pop())
    for id_ in made[:3]:
        driver.delete(id_)
    driver.await_available(total - (len(made) - 2) * EXTENT)


def test_the_volume_limit_is_enforced_and_leaves_the_total(rig):
    _, driver = rig.serve(20, maxVolumes=1)
    driver.create("v", EXTENT)
    assert driver.figures() == (20 * EXTENT, 0)
    with refused(Code.RESOURCE_EXHAUSTED, "limit of 1 volumes"):
        driver.create("w", EXTENT)


def test_sizes_round_up_and_the_reply_says_so(rig):
    _, driver = rig.serve(600)
    assert driver.create("odd", 1_000_000_001).capacity_bytes == 956 * MIB
    assert driver.create("unsized", 0).capacity_bytes == GIB
    assert driver.figures() == (2400 * MIB, 420 * MIB)


def test_twenty_creates_at_once_where_twelve_fit(rig):
    group, driver = rig.serve(56, 56, layout=MIRROR, maxVolumes=32)

    def create(index):
        try:
            driver.create(f"v{index}", 2 * EXTENT)
        except grpc.RpcError as error:
            return error.code()
        return Code.OK

    with ThreadPoolExecutor(20) as pool:
        codes = list(pool.map(create, range(20)))
    assert (codes.count(Code.OK), codes.count(Code.RESOURCE_EXHAUSTED)) == (12, 8)
    assert len(group.volumes()) == 12


def test_what_get_capacity_is_asked(rig):
    _, driver = rig.serve(50)
    driver.create("v", 10 * EXTENT)
    raw = {"capacity": "total", "csi.storage.k8s.io/fstype": "xfs"}
    assert driver.call("GetCapacity", parameters=raw).available_capacity == 50 * EXTENT
    for fields, available in [
        ({"accessible_topology": {"segments": {TOPOLOGY_KEY: "node-1", "zone": "z"}}}, 40 * EXTENT),
        ({"accessible_topology": {"segments": {TOPOLOGY_KEY: "node-2"}}}, 0),
        ({"volume_capabilities": [capability("", Mode.UNKNOWN)]}, 40 * EXTENT),
        ({"volume_capabilities": [capability(mode=Mode.MULTI_NODE_MULTI_WRITER)]}, 0),
    ]:
        reply = driver.capacity(**fields)
        assert (reply.available_capacity, reply.total_capacity) == (available, available and 50 * EXTENT)
    xfs = driver.capacity(volume_capabilities=[capability("xfs")])
    assert (xfs.minimum_volume_size.value, xfs.maximum_volume_size.value) == (300 * MIB, 0)


def test_a_class_cannot_change_layout_while_it_has_volumes(rig):
    group, driver = rig.serve(20, 20, layout=LINEAR)
    id_ = driver.create("v", EXTENT).volume_id
    driver.restart({"main": class_on(group, MIRROR)})
    assert driver.figures() == (0, 0)
    with refused(Code.RESOURCE_EXHAUSTED, "still has volumes of layout linear"):
        driver.create("w", EXTENT)
    (driver.attach(id_) / "file").write_text("still works")
    driver.detach(id_)
    driver.delete(id_)
    driver.await_available(16 * EXTENT)
