"""Groups that released versions wrote must open in this one. Add a fixture for new tags; change none."""

import base64
import json
import re
import zlib
from pathlib import Path

import pytest

from tests.lab import cgroups
from tests.lab.commands import headroom
from tests.lab.disks import VolumeGroup, lvs, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import SECRET
from tests.lab.rig import class_on, device_of, lv_of, write
from tests.lab.write_fixture import BROKER, DISKS, classes
from tests.pools import EXTENT, MIB, MIRROR

FIXTURES = Path(__file__).with_name("fixtures")


def restore(file):
    """The metadata alone, on blank disks. A thin pool's own is not in there, so it stays inactive."""
    group = VolumeGroup("fixture", DISKS, create=False)
    for disk, uuid in zip(group.disks, re.findall(r'pv\d+ {\s+id = "(.+)"', file.read_text()), strict=True):
        run("lvm", "pvcreate", "--uuid", uuid, "--restorefile", file, disk.path)
    run("lvm", "vgcfgrestore", "--yes", "--force", "--file", file, group.name)
    return group


@pytest.mark.everywhere
def test_format_1(rig):
    file = FIXTURES / "format-1.vg"
    group = restore(file)
    sharings = set(re.findall(r'headroom\.sharing=[^"]+', file.read_text()))
    driver = rig.driver(classes(group), node="another-node")
    eventually(lambda: len(group.volumes()) == 8)
    tags = set(run("lvm", "vgs", "--noheadings", "-o", "vg_tags", group.name).strip().split(","))
    assert tags == sharings | {"headroom.owner=another-node"}

    used, blank = driver.create("used, été", 1), driver.create("blank", 1, of="raid5")
    snapshot = driver.snapshot("snapshot", used.volume_id)
    restored = driver.create("restored", 1, source=snapshot.snapshot_id)
    thin = driver.create("thin", 1, of="thin")
    volumes = [used, blank, restored, thin]
    assert [volume.capacity_bytes // EXTENT for volume in volumes] == [2, 2, 3, 1]
    assert driver.volumes() == {volume.volume_id: volume for volume in volumes}
    assert all(volume.volume_id.endswith(".node-1") for volume in volumes)
    eventually(lambda: [each.ready_to_use for each in driver.snapshots().values()] == [True] * 3)

    (driver.attach(blank.volume_id) / "file").touch()
    with refused(Code.FAILED_PRECONDITION, "will not be formatted"):
        driver.stage(used.volume_id)
    run("mkfs.ext4", "-q", device_of(group, used.volume_id))
    (driver.attach(used.volume_id) / "file").touch()


def test_format_1_with_hints_and_an_adopted_volume(rig):
    group = restore(FIXTURES / "format-1-labels.vg")
    driver = rig.driver({"linear": class_on(group)}, node="another-node")
    broker, adopted = sorted(driver.volumes().values(), key=lambda volume: volume.capacity_bytes)
    assert driver.create("broker", 1, parameters=BROKER) == broker
    info = json.loads((driver.attach(broker.volume_id) / ".headroom.json").read_text())
    assert info["hints"] == BROKER["hints"].split()

    with refused(Code.FAILED_PRECONDITION, "will not be formatted"):
        driver.stage(adopted.volume_id)
    run("lvm", "lvchange", "-an", lv_of(group, adopted.volume_id))
    headroom(driver, "adopt", "--undo", adopted.volume_id, "--apply")
    assert lvs("fixture/pvc-old", fields="lv_tags") == [{"lv_tags": "theirs"}]


def test_format_1_with_unwiped_extents(rig):
    file = FIXTURES / "format-1-unwiped.vg"
    group = restore(file)
    uuid, start = re.search(r"headroom\.unwiped:([\w-]+):(\d+):", file.read_text()).groups()
    path = run("lvm", "pvs", "--noheadings", "-o", "pv_name", "--select", f"pv_uuid={uuid}").strip()
    (disk,) = (each for each in group.disks if each.path == path)
    write(path, SECRET, MIB + int(start) * EXTENT)
    driver = rig.driver({"mirror": class_on(group, MIRROR)})
    total, _ = driver.figures()
    eventually(lambda: len(group.volumes()) == 2)
    driver.await_available(total - 4 * EXTENT)
    assert not disk.holds(SECRET)
    assert "unwiped" not in str(lvs(group.name, fields="lv_tags"))


def test_format_1_with_parity_and_unfinished_zeroing(rig):
    group = restore(FIXTURES / "format-1-zeroing.vg")
    (raw,) = (
        row["lv_name"] for row in lvs(group.name, fields="lv_name,segtype") if row["segtype"] == "linear"
    )
    write(device_of(group, raw), SECRET, 11 * EXTENT)
    driver = rig.driver({name: classes(group)[name] for name in ("raid5", "linear")})
    (driver.attach(driver.create("parity", 1).volume_id) / "file").touch()
    id_ = driver.create("raw", 1, "block", of="linear").volume_id
    assert driver.attach(id_, "block").read_bytes() == bytes(12 * EXTENT)


def restore_encrypted():
    """Returns the group, and the IDs of the used volume and of the blank one."""
    file = FIXTURES / "format-2.vg"
    group = restore(file)
    rows = sorted(lvs(group.name, fields="lv_name,lv_size"), key=lambda row: int(row["lv_size"]))
    used, blank = (f"{row['lv_name']}.node-1" for row in rows)
    device = device_of(group, used)
    for offset, page in re.findall(r"^# page (\d+) (.+)", file.read_text(), re.MULTILINE):
        write(device, zlib.decompress(base64.b64decode(page)), int(offset))
    return group, used, blank


def test_format_2(rig):
    group, used, blank = restore_encrypted()
    driver = rig.driver({"linear": class_on(group)})
    driver.secrets = {"passphrase": "the first one, été"}
    assert [driver.volumes()[each].capacity_bytes for each in (used, blank)] == [EXTENT, 2 * EXTENT]
    with cgroups.made("kubepods") as pods:
        assert driver.attach(used, "block").read_bytes().startswith(b"written in format 2")
        assert "wbps=5242880 riops=900" in (pods / "io.max").read_text()
    assert driver.stage(blank).stat().st_mode & 0o777 == 0o770
