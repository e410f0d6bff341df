"""Creating, finding and deleting volumes."""

import json
from unittest.mock import ANY

from csi_driver import TOPOLOGY_KEY
from tests.lab.disks import lvs, mapped_devices, run
from tests.lab.driver import Code, Mode, capability, refused
from tests.lab.rig import class_on, device_of, lv_of
from tests.pools import EXTENT, MIB

ABSENT = "vol_" + "0" * 24


def test_the_same_name_gives_the_same_volume_or_a_conflict(rig):
    one, other = rig.group(100), rig.group(10)
    driver = rig.driver({"a": class_on(one), "b": class_on(other)})
    volume = driver.create("v", 5 * MIB)
    with refused(Code.ALREADY_EXISTS, "in class a"):
        driver.create("v", 5 * MIB, of="b")
    assert dict(volume.volume_context) == {"class": "a", "volumeGroup": one.name, "info": ANY}
    assert [dict(each.segments) for each in volume.accessible_topology] == [{TOPOLOGY_KEY: "node-1"}]
    assert ":" not in volume.volume_id
    assert driver.create("v", 8 * MIB) == driver.create("v", 0, kind="") == volume
    assert driver.restart().create("v", 1) == volume
    for different in ({"size": 9 * MIB}, {"size": 1, "limit": 4 * MIB}, {"kind": "block"}):
        with refused(Code.ALREADY_EXISTS):
            driver.create("v", **{"size": 5 * MIB} | different)
    driver.delete(volume.volume_id)
    again = driver.create("v", 5 * MIB)
    driver.delete(volume.volume_id)
    assert list(driver.volumes()) == [again.volume_id] != [volume.volume_id]


def test_bad_requests_get_their_status_and_change_nothing(rig):
    group, driver = rig.serve(100)
    sequence = group.sequence()
    elsewhere = {"requisite": [{"segments": {TOPOLOGY_KEY: "node-2"}}]}
    shared = [capability(mode=Mode.MULTI_NODE_READER_ONLY)]
    for code, word, fields in [
        (Code.INVALID_ARGUMENT, "name is required", {"name": ""}),
        (Code.INVALID_ARGUMENT, "128 bytes", {"name": "é" * 65}),
        (Code.INVALID_ARGUMENT, "control character", {"name": "a\0"}),
        (Code.INVALID_ARGUMENT, "negative", {"size": -1}),
        (Code.INVALID_ARGUMENT, "valid: class", {"parameters": {"type": "raid1"}}),
        (Code.INVALID_ARGUMENT, "'capacity'", {"parameters": {"capacity": "total"}}),
        (Code.INVALID_ARGUMENT, "mutable", {"mutable_parameters": {"iops": "1"}}),
        (Code.INVALID_ARGUMENT, "volume_capabilities", {"volume_capabilities": []}),
        (Code.INVALID_ARGUMENT, "single-node", {"volume_capabilities": shared}),
        (Code.INVALID_ARGUMENT, "ext4, xfs, btrfs", {"kind": "ntfs"}),
        (Code.OUT_OF_RANGE, "steps of", {"size": 5 * MIB, "limit": 7 * MIB}),
        (Code.OUT_OF_RANGE, "limit", {"size": 8 * MIB, "limit": 4 * MIB}),
        (Code.OUT_OF_RANGE, 300 * MIB, {"kind": "xfs", "limit": 100 * MIB}),
        (Code.RESOURCE_EXHAUSTED, 100 * EXTENT, {"size": 2**63 - 1}),
        (Code.RESOURCE_EXHAUSTED, "no class 'other'", {"of": "other"}),
        (Code.RESOURCE_EXHAUSTED, "topology", {"accessibility_requirements": elsewhere}),
        (Code.RESOURCE_EXHAUSTED, "node-2", {"source": f"{ABSENT}.node-2"}),
        (Code.NOT_FOUND, ABSENT, {"source": f"{ABSENT}.node-1"}),
        (Code.NOT_FOUND, "not the ID", {"source": "snapshot"}),
    ]:
        with refused(code, word):
            driver.create(**{"name": "v", "size": EXTENT} | fields)
    with refused(Code.INVALID_ARGUMENT, "valid: class, hints, infoFile", "capacity"):
        driver.call("GetCapacity", parameters={"clas": "main"})
    for id_ in ("malformed", f"{ABSENT}.node-1"):
        driver.delete(id_)
        with refused(Code.NOT_FOUND):
            driver.condition(id_)
    with refused(Code.UNIMPLEMENTED):
        driver.call("ControllerPublishVolume")
    assert group.sequence() == sequence


def test_names_stay_text(rig):
    group, driver = rig.serve(10, maxVolumes=9)
    names = ["--help", "a,b=c #25 %41 ~", "$(reboot); `id` \"'\\", "line\nbreak", "данные/💾", "x" * 128]
    claim = {"csi.storage.k8s.io/pvc/name": "data-0", "csi.storage.k8s.io/pvc/namespace": "db, prod"}
    volumes = [driver.create(name, 1, parameters=claim, secrets={"key": "hunter2"}) for name in names]
    driver.restart()
    assert [driver.create(name, 1) for name in names] == volumes
    assert len(group.volumes()) == len(names)
    assert "headroom.claim=data-0" in json.dumps(lvs(group.name, fields="lv_tags"))
    assert "hunter2" not in driver.log
    assert all(line.startswith("20") for line in driver.log.splitlines())


def test_listing_pages_while_volumes_come_and_go(rig):
    group, driver = rig.serve(10, maxVolumes=9, wipe="none")
    group.add_foreign("foreign", 1)
    ids = sorted(driver.create(f"v{index}", 1).volume_id for index in range(5))
    first = driver.call("ListVolumes", max_entries=2)
    driver.delete(ids[1])
    rest = driver.call("ListVolumes", max_entries=3, starting_token=first.next_token)
    assert [entry.volume.volume_id for entry in (*first.entries, *rest.entries)] == ids
    assert not rest.next_token
    with refused(Code.ABORTED, "starting_token"):
        driver.call("ListVolumes", starting_token="2")


def test_validating_capabilities(rig):
    _, driver = rig.serve(100)
    id_ = driver.create("v", 300 * MIB).volume_id
    driver.stage(id_)

    def ask(wanted, **fields):
        return driver.call(
            "ValidateVolumeCapabilities", volume_id=id_, volume_capabilities=[wanted], **fields
        )

    assert list(ask(capability()).confirmed.volume_capabilities) == [capability()]
    assert ask(capability("block")).HasField("confirmed")
    for reply, word in [
        (ask(capability("xfs")), "holds ext4"),
        (ask(capability(mode=Mode.MULTI_NODE_MULTI_WRITER)), "single-node"),
        (ask(capability(), parameters={"class": "other"}), "class main"),
    ]:
        assert word in reply.message
        assert not reply.HasField("confirmed")


def test_a_volume_in_use_is_not_deleted(rig):
    group, driver = rig.serve(10)
    id_ = driver.create("v", EXTENT).volume_id
    for kind in ("ext4", "block"):
        driver.stage(id_, kind)
        with refused(Code.FAILED_PRECONDITION, "in use"):
            driver.delete(id_)
        driver.unstage(id_)
    with device_of(group, id_).open("rb"), refused(Code.FAILED_PRECONDITION, "open"):
        driver.delete(id_)
    run("lvm", "lvcreate", "-s", "-l1", "-n", "backup", lv_of(group, id_))
    with refused(Code.FAILED_PRECONDITION, "backup"):
        driver.delete(id_)
    run("lvm", "lvremove", "-y", f"{group.name}/backup")
    driver.delete(id_)
    driver.await_available(10 * EXTENT)
    assert mapped_devices() == {group.disks[0].name}


def test_only_volumes_with_our_tags_are_touched(rig):
    group, driver = rig.serve(10, wipe="none")
    group.add_foreign(ABSENT, 1)
    renamed, newer = (driver.create(name, EXTENT).volume_id for name in ("renamed", "newer"))
    run("lvm", "lvrename", lv_of(group, renamed), "mine-now")
    run("lvm", "lvchange", "--deltag=headroom.format=1", "--addtag=headroom.format=3", lv_of(group, newer))
    driver.delete(f"{ABSENT}.node-1")
    driver.delete(renamed)
    with refused(Code.FAILED_PRECONDITION, "format 3"):
        driver.delete(newer)
    assert len(group.volumes()) == 3
    assert not driver.volumes()
    assert driver.figures() == (7 * EXTENT, 7 * EXTENT)


def test_disks_move_to_a_node_of_another_name(rig):
    group, driver = rig.serve(10)
    id_ = driver.create("v", EXTENT).volume_id
    (driver.attach(id_) / "file").write_text("moved")
    driver.detach(id_)
    driver.stop()
    long_name = "n" * 60 + ".example" * 24
    other = rig.driver({"main": class_on(group)}, node=long_name)
    info = other.call("NodeGetInfo")
    assert info.node_id == long_name
    assert len(info.accessible_topology.segments[TOPOLOGY_KEY]) <= 63
    assert list(other.volumes()[id_].accessible_topology) == [info.accessible_topology]
    assert (other.attach(id_) / "file").read_text() == "moved"
    assert len(other.create("clone", 0, source=id_).volume_id) <= 128
