"""Groups that released versions wrote must open in this one. Add a fixture for a new format; change none."""

import re
from pathlib import Path

from tests.lab.disks import VolumeGroup, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.rig import device_of
from tests.lab.write_fixture import DISKS, classes
from tests.pools import EXTENT

FIXTURES = Path(__file__).with_name("fixtures")


def restore(file):
    """The metadata alone, on blank disks. A thin pool's own is not in there, so it stays inactive."""
    group = VolumeGroup("fixture", DISKS, create=False)
    for disk, uuid in zip(group.disks, re.findall(r'pv\d+ {\s+id = "(.+)"', file.read_text()), strict=True):
        run("lvm", "pvcreate", "--uuid", uuid, "--restorefile", file, disk.path)
    run("lvm", "vgcfgrestore", "--yes", "--force", "--file", file, group.name)
    return group


def test_format_1(rig):
    file = FIXTURES / "format-1.vg"
    group = restore(file)
    sharings = set(re.findall(r'headroom\.sharing=[^"]+', file.read_text()))
    driver = rig.driver(classes(group), node="another-node")
    eventually(lambda: len(group.volumes()) == 8)
    assert set(run("lvm", "vgs", "--noheadings", "-o", "vg_tags", group.name).strip().split(",")) == sharings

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
