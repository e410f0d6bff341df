import os
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from csi_driver.errors import Unavailable
from csi_driver.lvm.changes import commands
from tests.lab.commands import as_json, headroom
from tests.lab.disks import lvs, run, settle
from tests.lab.driver import Code, refused
from tests.lab.rig import checksum, class_on, device_of, lv_of, noise, write
from tests.pools import EXTENT, LINEAR, MIRROR, THIN, layout_id, striped

APPLY = ("--node-id", "node-1", "--apply")


def made_by_hand(rig, group, name, *flags):
    """A logical volume with a file on it."""
    run("lvm", "lvcreate", "--yes", "--name", name, "--addtag=theirs", *flags, group.name)
    files = rig.directory / "files"
    files.mkdir(exist_ok=True)
    (files / "file").write_bytes(b"their data")
    run("mkfs.ext4", "-q", "-d", files, f"/dev/{group.name}/{name}")
    settle()  # udev opens a device that has been written to.
    return f"{group.name}/{name}"


def tags_of(lv):
    return lvs(lv, fields="lv_tags")[0]["lv_tags"]


@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        pytest.param(layout, flags, id=layout_id(layout))
        for layout, flags in [
            (LINEAR, ["-l4"]),
            (MIRROR, ["-l4", "--type=raid1", "-m1"]),
            (striped("raid5", 2), ["-l4", "--type=raid5", "-i2"]),
            (THIN | {"size": "40Mi"}, ["-V16m", "--thinpool=pool"]),
        ]
    ],
)
def test_an_adopted_volume_is_read_grown_and_given_back(rig, layout, flags):
    group, driver = rig.serve(20, 20, 20, layout=layout)
    assert driver.figures()[0]  # This waits for a thin pool.
    lv = made_by_hand(rig, group, "pvc-old", *flags)
    contents, sequence = checksum(f"/dev/{lv}"), group.sequence()
    run("lvm", "lvchange", "-an", lv)
    plan = as_json(driver, "adopt", lv)
    assert "add --apply" in headroom(driver, "adopt", lv).stderr
    assert (plan["applied"], group.sequence(), driver.volumes()) == (False, sequence, {})

    printed = headroom(driver, "adopt", lv, "--claim", "shop/no", *APPLY).stdout
    assert "name: 'no'" in printed
    assert headroom(driver, "adopt", lv, *APPLY).stdout == printed
    spec = YAML(typ="safe").load(printed)["spec"]
    id_ = spec["csi"]["volumeHandle"]
    assert (spec["csi"]["fsType"], spec["capacity"]["storage"]) == ("ext4", str(4 * EXTENT))
    assert spec["csi"]["volumeAttributes"] == dict(driver.volumes()[id_].volume_context)
    assert checksum(device_of(group, id_)) == contents
    assert driver.figures() == (plan["after"]["total"], plan["after"]["available"])
    assert driver.figures()[1] == driver.figures()[0] - 4 * EXTENT

    assert (driver.attach(id_) / "file").read_bytes() == b"their data"
    assert driver.expand(id_, 6 * EXTENT) == 6 * EXTENT
    group.check_legs_apart()
    assert "in use" in headroom(driver, "adopt", "--undo", id_, "--apply", status=1).stderr
    driver.detach(id_)
    headroom(driver, "adopt", "--undo", id_)
    assert id_ in driver.volumes()
    headroom(driver, "adopt", "--undo", id_, "--apply")
    assert (tags_of(lv), driver.volumes()) == ("theirs", {})
    assert run("debugfs", "-R", "cat /file", f"/dev/{lv}") == "their data"
    assert len(set(driver.figures())) == 1


def test_what_holds_no_filesystem_is_never_formatted(rig):
    group, driver = rig.serve(10)
    group.add_foreign("raw", 2)
    lv = f"{group.name}/raw"
    write(device_of(group, "raw"), noise(2 * EXTENT))
    contents = checksum(f"/dev/{lv}")
    assert "--as block" in headroom(driver, "adopt", lv, *APPLY, status=1).stderr
    assert "not xfs" in headroom(driver, "adopt", lv, "--as", "xfs", *APPLY, status=1).stderr
    result = as_json(driver, "adopt", lv, "--as", "block", *APPLY)
    assert result["persistentVolume"]["spec"]["volumeMode"] == "Block"
    with refused(Code.FAILED_PRECONDITION, "will not be formatted"):
        driver.stage(result["id"])
    assert checksum(driver.attach(result["id"], "block")) == contents
    assert "in use" in headroom(driver, "adopt", "--undo", lv, "--apply", status=1).stderr


def test_refusals_change_nothing(rig):
    group = rig.group(30, 30, 30)
    run("lvm", "pvchange", "--addtag=ssd", group.disks[0].path)
    driver = rig.driver(
        {"safe": class_on(group, MIRROR, maxVolumes=1), "ssd": class_on(group, diskTag="ssd")}
    )
    ours = driver.create("ours", EXTENT).volume_id
    first, second = (disk.path for disk in group.disks[:2])
    for name, *flags in (
        ("striped", "-i2"),
        ("three", "-m2"),
        ("mirror", "-m1"),
        ("together", "-m1", "--alloc=anywhere", first),
        ("elsewhere", second),
        ("frozen", "-pr", first),
        ("origin", first),
        ("busy", first),
    ):
        group.add_foreign(name, 2, *flags)
    device_of(group, "origin")
    run("lvm", "lvcreate", "-s", "-l1", "-n", "snap", f"{group.name}/origin")
    sequence = group.sequence()
    with device_of(group, "busy").open("rb"):
        for name, why in {
            "striped": "it is striped",
            "three": "it has 3 legs",
            "mirror": "limit of 1 volumes",
            "together": "share a disk",
            "elsewhere": "may not use",
            "frozen": "read-only",
            "origin": "has the snapshot snap",
            "snap": "classic snapshot",
            "busy": "in use",
            "--help; reboot": "has no logical volume",
            ours.partition(".")[0]: "already",
        }.items():
            assert why in headroom(driver, "adopt", f"{group.name}/{name}", *APPLY, status=1).stderr
    assert "not adopted" in headroom(driver, "adopt", "--undo", ours, "--apply", status=1).stderr
    assert group.sequence() == sequence


def test_either_way_can_be_cut_short_and_repeated(rig, monkeypatch):
    group, driver = rig.serve(10)
    lv = made_by_hand(rig, group, "old", "-l2")

    def cut_short_at(step, *arguments):
        def fail(*_):
            raise Unavailable("cut short")

        with monkeypatch.context() as patch:
            patch.setattr(commands, step, fail)
            headroom(driver, "adopt", *arguments, *APPLY, status=1)
        assert (driver.volumes(), group.volumes()) == ({}, {"old"})

    cut_short_at("rename", lv)
    id_ = as_json(driver, "adopt", lv, *APPLY)["id"]
    assert set(driver.volumes()) == {id_}
    cut_short_at("retag", "--undo", id_)
    headroom(driver, "adopt", "--undo", id_, "--apply")
    assert tags_of(lv) == "theirs"


def test_every_way_to_name_a_volume(rig):
    group, other = rig.group(20), rig.group(5)
    driver = rig.driver({"main": class_on(group), "other": class_on(other)})
    lv = made_by_hand(rig, group, "pg-old", "-l1")
    node = Path("/dev/mapper", lv.replace("-", "--").replace("/", "-"))
    kernels = f"/dev/dm-{os.minor(node.stat().st_rdev)}"
    for name in (f"/dev/{lv}", node, node.name, kernels, "pg-old", f"  {lv}/"):
        assert as_json(driver, "adopt", name)["source"] == lv
    assert "not one of Headroom's" in headroom(driver, "explain", node, status=1).stderr
    assert "the nearest is 'pg-old'" in headroom(driver, "adopt", "PG_old", status=1).stderr
    assert "group 'no-such'" in headroom(driver, "adopt", "/dev/mapper/no--such-old", status=1).stderr
    other.add_foreign("pg-old", 1)
    said = headroom(driver, "adopt", "pg-old", *APPLY, status=1).stderr
    assert (lv in said, f"{other.name}/pg-old" in said) == (True, True)

    id_ = as_json(driver, "adopt", node, "--claim", "shop/postgres-0", *APPLY)["id"]
    assert as_json(driver, "adopt", node, *APPLY)["id"] == id_
    for name in ("postgres-0", "shop/postgres-0", lv_of(group, id_), kernels, node):
        assert id_ in headroom(driver, "explain", name).stdout
    assert "nearest is 'shop/postgres-0'" in headroom(driver, "explain", "postgres-1", status=1).stderr
    assert "nearest is 'main'" in headroom(driver, "explain", "MAIN", status=1).stderr
    claim = {"csi.storage.k8s.io/pvc/name": "postgres-0", "csi.storage.k8s.io/pvc/namespace": "test"}
    driver.create("second", EXTENT, parameters=claim)
    assert "(test/postgres-0)" in headroom(driver, "explain", "postgres-0", status=1).stderr
    assert as_json(driver, "adopt", "--undo", node, "--apply")["source"] == lv


def test_a_thin_pool_is_not_adopted(rig):
    group, driver = rig.serve(10, layout=THIN | {"size": "16Mi"})
    assert driver.figures()[0]
    run("lvm", "lvcreate", "-V4m", "-n", "inner", f"--thinpool={group.name}/pool")
    said = headroom(driver, "adopt", f"{group.name}/pool", *APPLY, status=1).stderr
    assert "{type: thin, pool: pool}, and adopt the volumes in it: inner" in said
