import json

from tests.lab.disks import lvs, run
from tests.lab.driver import Code, refused
from tests.lab.rig import class_on, lv_of
from tests.pools import EXTENT, MIRROR, THIN

KAFKA = "group=kafka +apart=@kafka"


def create(driver, name, extents, hints, of="main", **fields):
    return driver.create(name, extents * EXTENT, parameters={"class": of, "hints": hints}, **fields).volume_id


def extents_for(driver, hints, of="main"):
    reply = driver.call("GetCapacity", parameters={"class": of, "hints": hints})
    assert reply.maximum_volume_size.value == reply.available_capacity
    return reply.available_capacity / EXTENT


def disks_of(group, id_):
    """Their numbers, from LVM's own listing."""
    rows = lvs("--all", group.name, fields="lv_name,devices")
    devices = " ".join(row["devices"] for row in rows if id_.partition(".")[0] in row["lv_name"])
    return {number for number, disk in enumerate(group.disks) if f"{disk.path}(" in devices}


def test_a_brokers_volumes_lie_apart_and_stay_so(rig):
    group, driver = rig.serve(10, 20, 30, maxVolumes=8, wipe="none")
    assert extents_for(driver, KAFKA) == 60
    first, second = (create(driver, name, 2, KAFKA) for name in "ab")
    assert (disks_of(group, first), disks_of(group, second)) == ({0}, {1})
    assert extents_for(driver.restart(), KAFKA) == 30
    with refused(Code.RESOURCE_EXHAUSTED, 30 * EXTENT, "+apart=@kafka"):
        create(driver, "c", 31, KAFKA)
    third = create(driver, "c", 2, KAFKA)
    assert disks_of(group, third) == {2}
    assert (extents_for(driver, KAFKA), extents_for(driver, "apart=@kafka")) == (0, 54)

    driver.stage(first)
    with refused(Code.OUT_OF_RANGE, "+apart=@kafka"):
        driver.expand(first, 11 * EXTENT)
    driver.delete(third)
    assert driver.expand(first, 11 * EXTENT) == 11 * EXTENT
    assert 1 not in disks_of(group, first)
    assert driver.figures() == (60 * EXTENT, 47 * EXTENT)


def test_hints_choose_within_each_leg(rig):
    group, driver = rig.serve(10, 10, 10, 10, layout=MIRROR)
    first = create(driver, "a", 3, "")
    assert extents_for(driver, f"+apart={first}") == 9
    second = create(driver, "b", 9, f"+apart={first}")
    assert disks_of(group, first) | disks_of(group, second) == {0, 1, 2, 3}
    assert not disks_of(group, first) & disks_of(group, second)
    group.check_legs_apart()


def test_wishes_are_met_where_they_can_be(rig):
    group, driver = rig.serve(10, 20, 30, maxVolumes=8)
    run("lvm", "pvchange", "--addtag=ssd", group.disks[2].path)
    tagged = create(driver, "a", 1, "diskTag=ssd group=db frobnicate=yes")
    assert disks_of(group, tagged) == disks_of(group, create(driver, "b", 1, "+near=@db")) == {2}
    loner = create(driver, "c", 1, "apart=@web")
    assert disks_of(group, create(driver, "d", 1, "group=web")) != disks_of(group, loner)
    assert extents_for(driver, "+diskTag=ssd") == 28
    assert len(disks_of(group, create(driver, "e", 40, "diskTag=ssd apart=@db location=elsewhere"))) > 1


def test_hints_about_the_node(rig):
    classes = {"main": class_on(rig.group(10)), "thin": class_on(rig.group(9), THIN | {"size": "20Mi"})}
    driver = rig.driver(classes, options=["--location", "rack7.dc1.example"])
    for hints in ("+location=dc2.example", "+location=c1.example", "+near=@db", "+diskTag=ssd"):
        for of in classes:
            assert extents_for(driver, hints, of) == 0
            with refused(Code.RESOURCE_EXHAUSTED, hints):
                create(driver, "v", 1, hints, of)
    id_ = create(driver, "v", 1, "+location=dc1.example group=db", "thin")
    assert (extents_for(driver, "+near=@db"), extents_for(driver, f"+near={id_}")) == (10, 10)
    assert (extents_for(driver, "+apart=@db"), extents_for(driver, "+apart=@db", "thin")) == (10, 0)


def test_hints_are_stored_whole_and_checked(rig):
    group, driver = rig.serve(10)
    wordy = " ".join(f"diskTag={'#' * 118}{number}" for number in range(4))
    id_ = create(driver, "v", 1, wordy)
    assert json.loads(driver.restart().volumes()[id_].volume_context["info"])["hints"] == wordy.split()
    assert create(driver, "v", 1, wordy) == id_
    with refused(Code.ALREADY_EXISTS, "hints"):
        create(driver, "v", 1, "+apart=@other")
    with refused(Code.INVALID_ARGUMENT, "+frobnicate"):
        create(driver, "w", 1, "+frobnicate=yes")
    with refused(Code.INVALID_ARGUMENT, "+near"):
        extents_for(driver, "+near=$(id)")
    assert [f"{group.name}/{name}" for name in group.volumes()] == [lv_of(group, id_)]
