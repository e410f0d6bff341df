"""Which disks a group takes. No device is looked at."""

from dataclasses import replace
from pathlib import Path

import pytest

from csi_driver.capacity.extents import Run
from csi_driver.capacity.layouts import layout_of
from csi_driver.classes.capacity import metadata_reserve_bytes, volumes_in_metadata
from csi_driver.disks.discovery import plan as sizes
from csi_driver.disks.discovery.blank import Match, names_partitions
from csi_driver.disks.discovery.plan import Answers, Survey, plan
from csi_driver.host.contents import Contents
from csi_driver.host.devices import Device, Holder
from csi_driver.lvm.hidden import Accepted, SeenDisk
from csi_driver.lvm.model import Disk, VolumeGroup
from csi_driver.node.inventory import Inventory
from csi_driver.node.record import Known
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN
from tests.unit.model import storage_class

ZEROS = Contents(starts_with_zeros=True, ends_with_zeros=True)
CLASSES = {"main": storage_class(LINEAR, maxVolumes=4)}
OLD = Disk("old", "/dev/old", frozenset(), True, False, (Run("old", 0, 10),), 10, 41 * MIB)
VG = VolumeGroup((), "vg", "uuid", 1, frozenset(), EXTENT, MIB // 2, 0, True, {"old": OLD}, {})
MEMBER = Accepted("/dev/old", "old", True, "vg", MIB - 4096)


def match(number=1, contents=ZEROS, size=41 * MIB, **facts):
    path = f"/dev/made-up{number}"
    return Match(Device(number, number, Path(path), path, size, **facts), contents=contents)


def labelled(uuid, number=1):
    return match(number, Contents((("LVM2_member", uuid),), ends_with_zeros=True))


def planned(*matches, member=MEMBER, others=(), sightings=(), **facts):
    accepted = {each.device.number: Accepted(each.device.path, each.label) for each in matches}
    accepted |= dict(others) | ({0: member} if facts.get("vg") else {})
    answers = Answers(accepted, sightings=sightings)
    return plan(Survey("vg", CLASSES, matches, sector_sizes=frozenset({512}), answers=answers, **facts))


def due(result):
    return [each.match.device.number for each in result.due]


@pytest.mark.parametrize("vg", [None, VG])
def test_blank_disks_are_due_only_once_lvm_has_been_asked(vg):
    result = planned(match(1), match(2), vg=vg)
    assert due(result) == [1, 2]
    assert due(plan(replace(result.survey, answers=None))) == []


@pytest.mark.parametrize(
    ("unfit", "words"),
    [
        (match(volume="vg-lv"), "logical volume vg-lv"),
        (match(is_partition=True), "is a partition"),
        (match(has_partitions=True), "has partitions"),
        (match(mounted=True), "mounted"),
        (match(holders=(Holder("multipath", "mpatha"),)), "multipath device mpatha"),
        (match(other_paths=("/dev/twin",)), "same disk as /dev/twin"),
        (match(claimed_by_multipath=True), "multipath has claimed"),
        (match(read_only=True), "read-only"),
        (match(awaits_udev=True), "udev"),
        (match(size=0), "no medium"),
        (match(size=9 * MIB - 512), "too small"),
        (match(sector_bytes=4096), "4096"),
        (replace(match(), rivals=("other",)), "group other"),
        (match(contents=None), "does not answer"),
        (match(contents=replace(ZEROS, error="Input/output error")), "cannot be read"),
        (match(contents=replace(ZEROS, busy=True)), "in use"),
        (match(contents=replace(ZEROS, starts_with_zeros=False)), "first 4 MiB"),
        (match(contents=replace(ZEROS, ends_with_zeros=False)), "last 4 MiB"),
        (match(contents=replace(ZEROS, signatures=(("zfs_member", ""),))), "zfs_member"),
        (labelled("theirs"), "LVM2_member"),
        (match(contents=replace(ZEROS, signatures=(("LVM2_member", "ours"), ("dos", "")))), "dos"),
        (match(contents=Contents((("LVM2_member", "ours"),))), "last 4 MiB"),
    ],
)
def test_a_refusal_says_why_and_holds_no_other_disk_up(unfit, words):
    result = planned(unfit, match(2), vg=VG, known=Known(uuid="uuid", labels=("ours",)))
    assert words in result.refused[unfit]
    assert due(result) == [2]


def test_a_label_of_ours_is_taken_up_again_unless_it_is_in_a_group():
    known = Known(disks={"ours": "/dev/was"}, labels=("ours",))
    assert due(planned(labelled("ours"), match(2), known=known)) == [1, 2]
    in_use = {1: Accepted("/dev/made-up1", "ours", in_use=True)}
    result = planned(labelled("ours"), match(2), known=known, others=in_use)
    assert not result.due
    assert "metadata is missing" in result.absence.message


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"known": Known(uuid="uuid", disks={"old": "/dev/was"})}, "here before, on /dev/was"),
        ({"known": Known(disks={"ours": "/dev/was"}, labels=("ours",))}, "began to make it"),
        ({"sightings": (SeenDisk("old", "/dev/old", "", False),)}, "it is on /dev/old"),
        ({"vg": replace(VG, disks={"old": replace(OLD, missing=True)})}, "must stay blank"),
        ({"vg": replace(VG, writable=False)}, "read-only"),
        ({"vg": replace(VG, scope=("/dev/old",))}, "does not answer"),
        ({"vg": VG, "member": MEMBER._replace(exported=True)}, "exported"),
        ({"vg": VG, "member": MEMBER._replace(resizable=False)}, "not resizeable"),
        ({"vg": VG, "member": MEMBER._replace(max_disks=1)}, "limits it"),
    ],
)
def test_a_blank_disk_waits(facts, words):
    result = planned(match(), **facts)
    assert result.fit
    assert not result.due
    assert words in result.obstacle.message


def test_a_new_group_has_the_sector_size_of_the_most_space():
    assert due(planned(match(1), match(2, sector_bytes=4096), match(3, sector_bytes=4096))) == [2, 3]
    assert due(planned(match(1, sector_bytes=4096), match(2))) == [2]


def test_a_new_disk_lowers_no_figure():
    reserve = metadata_reserve_bytes(Inventory(VG), layout_of(CLASSES["main"].layout))
    (reason,) = planned(match(), vg=replace(VG, metadata_free_bytes=reserve)).refused.values()
    assert "would lower the figures of class main" in reason
    (intake,) = planned(match(), vg=VG, member=MEMBER._replace(area_bytes=8 * MIB)).due
    assert intake.head_bytes == 9 * MIB


@pytest.mark.parametrize("layout", [LINEAR, THIN, MIRROR, {"type": "raid6", "stripes": 4}])
@pytest.mark.parametrize("count", [1, 128, 2000])
def test_the_area_holds_max_volumes_of_every_class(layout, count):
    settings = storage_class(layout, maxVolumes=count)
    free = sizes.head_bytes([settings] * 2, 0) // 2 - 16384
    inventory = Inventory(replace(VG, metadata_free_bytes=free))
    assert volumes_in_metadata(inventory, layout_of(settings.layout)) >= 2 * count


@pytest.mark.parametrize(
    ("layout", "count", "disk_bytes", "mib"),
    [
        (LINEAR, 128, 0, 2),
        (MIRROR, 128, 0, 6),
        (MIRROR, 1000, 0, 41),
        (MIRROR, 10**6, 0, 128),
        (LINEAR, 4, 1 << 40, 16),
    ],
)
def test_the_sizes_in_the_manual(layout, count, disk_bytes, mib):
    assert sizes.head_bytes([storage_class(layout, maxVolumes=count)], disk_bytes) == mib * MIB


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("/dev/sda3", True),
        ("/dev/disk/by-id/odd[*]name-part1", True),
        ("/dev/disk/by-partlabel/head*", True),
        ("/dev/sda?", False),
        ("/dev/sd[ab]3", False),
        ("/dev/disk/by-part*/headroom", False),
    ],
)
def test_which_patterns_take_a_partition(pattern, names):
    assert names_partitions(pattern) == names
