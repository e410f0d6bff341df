"""What the tests of the disk commands share."""

import re

from tests.lab.commands import as_json
from tests.lab.disks import mapped_devices, run
from tests.lab.driver import eventually
from tests.lab.mishaps import (
    await_healthy,
    copy_gate,
    disks_of,
    has_data,
    make_mirrored_pool,
    raid_legs,
    temporary_snapshot,
    with_data,
)
from tests.lab.rig import class_on, noise, write
from tests.pools import EXTENT, MIB, MIRROR, THIN, striped

# With the number of their legs.
RAID_LAYOUTS = {
    "raid1": (MIRROR, 2),
    "raid5": (striped("raid5", 2), 3),
    "raid10": (striped("raid10", 2), 4),
    "raid6": (striped("raid6", 3), 5),
}


def members(group):
    return set(run("lvm", "vgs", "--noheadings", "-o", "pv_name", group.name).split())


def group_tags(group):
    return run("lvm", "vgs", "--noheadings", "-o", "vg_tags", group.name).strip().split(",")


def await_no_order(group):
    eventually(lambda: not any(tag.startswith("headroom.order") for tag in group_tags(group)))


def state_of(driver, disk):
    (entry,) = (each for each in as_json(driver, "disks")["disks"] if each["path"] == disk.path)
    return entry


def assert_tidy(group):
    """Nothing of the work is left, and no disk holds two legs of a volume."""
    group.check_legs_apart()
    assert not [
        tag
        for tag in group_tags(group)
        if re.match(r"headroom\.(order|lose|move|reuse|rebuilding|stuck)", tag)
    ]
    assert not [
        name for name in mapped_devices() if re.search("missing|pvmove|extracted|headroom.move", name)
    ]
    assert "headroom_move" not in group.volumes()


class Busy:
    """A mirror and a volume in a mirrored pool. `disk` has LVM's spare, and gets the temporary snapshot."""

    EXTENTS = 24

    def __init__(self, rig, tag=None):
        self.rig, self.group, self.gate = rig, rig.group(self.EXTENTS - 3, self.EXTENTS), copy_gate(rig)
        self.other, self.disk = self.group.disks
        tagged = {"diskTag": tag} if tag else {}
        if tag:
            run("lvm", "pvchange", f"--addtag={tag}", self.other.path, self.disk.path)
        make_mirrored_pool(self.group, 3)
        assert disks_of(self.group, "lvol0_pmspare") == [self.disk]
        classes = {"mirror": class_on(self.group, MIRROR, **tagged), "thin": class_on(self.group, THIN)}
        self.driver = rig.driver(classes, environment=self.gate.environment)
        self.ids = self.mirror, self.thin = [with_data(self.driver, of, EXTENT, of=of) for of in classes]

    def start_snapshot(self):
        """Its copy waits until `gate` is opened."""
        self.snapshot = self.driver.snapshot("s", self.mirror, wait=False).snapshot_id
        eventually(self.gate.reached)
        assert self.disk in disks_of(self.group, temporary_snapshot(self.group))

    def write_later(self):
        for id_ in self.ids:
            write(self.driver.stage(id_) / "later", noise(MIB // 4))

    def survives_the_loss_of(self, *disks):
        assert set(raid_legs().values()) == {"AA"}
        await_healthy(self.driver, *self.ids)
        assert self.driver.figures("mirror")[1]
        self.rig.reboot(self.driver, lambda: [disk.fail() for disk in disks])
        for id_ in self.ids:
            assert has_data(self.driver, id_)
            assert (self.driver.staging(id_) / "later").read_bytes() == noise(MIB // 4)
