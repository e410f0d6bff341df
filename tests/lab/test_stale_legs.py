"""A leg that has missed writes is never served unasked, and is brought into step when its disk returns."""

import contextlib
import os
import time
from pathlib import Path

import pytest

from csi_driver.errors import WrongState
from csi_driver.lvm.cache.view import View
from csi_driver.lvm.changes import activation
from tests.lab.commands import as_json, headroom
from tests.lab.disks import disk_of, lvs, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import await_healthy, has_data, no_disk_taken_back, raid_legs, with_data
from tests.lab.rig import STATE, class_on, lv_of, node_of, noise, write
from tests.lab.upkeep import await_no_order, members
from tests.pools import EXTENT, MIB, MIRROR, THIN, striped

LATER = noise(MIB // 4)


def boot_with_the_stale_leg(rig, restarts=0, **settings):
    """The first disk drops out under a write. The node then boots with that disk alone. Each of the
    `restarts` before that raises the other leg's count of events."""
    group, driver = rig.serve(12, 12, **{"layout": MIRROR} | settings)
    eventually(lambda: driver.figures()[1])
    id_, (stale, newer) = with_data(driver, "v", EXTENT), group.disks
    path = driver.stage(id_)
    stale.fail()
    write(path / "later", LATER)
    eventually(lambda: any(STATE.glob("stale/*.json")))
    for _ in range(restarts):
        rig.reboot(driver)
        write(driver.stage(id_) / "later", LATER)
    rig.reboot(driver, lambda: (stale.recover(), newer.fail()))
    return group, driver, id_


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [pytest.param({}, marks=pytest.mark.everywhere), {"layout": THIN | {"backing": MIRROR}, "share": "100%"}],
    ids=["raid1", "pool"],
)
def test_a_stale_leg_is_not_served_and_never_wins(rig, settings):
    group, driver, id_ = boot_with_the_stale_leg(rig, **settings)
    stale, newer = group.disks
    with refused(Code.FAILED_PRECONDITION, "is stale", "--stale"):
        driver.stage(id_)
    assert driver.condition(id_).message.startswith("partial: its leg on the disk")
    assert "may have missed writes" in headroom(driver, "rejoin", stale.path, "--apply", status=1).output
    assert "--lose" not in headroom(driver, "forget", "missing", status=1).stdout
    newer.recover()
    headroom(driver, "rejoin", newer.path, "--apply")
    assert (driver.stage(id_) / "later").read_bytes() == LATER
    await_healthy(driver, id_)
    rig.reboot(driver, newer.fail)
    assert (driver.stage(id_) / "later").read_bytes() == LATER


@pytest.mark.long
@pytest.mark.parametrize(
    "settings", [{}, {"layout": THIN | {"backing": MIRROR}, "share": "100%"}], ids=["raid1", "pool"]
)
def test_once_a_stale_leg_is_accepted_the_other_does_not_come_back_over_it(rig, settings):
    group, driver, id_ = boot_with_the_stale_leg(rig, restarts=3, **settings)
    stale, newer = group.disks
    headroom(driver, "rejoin", stale.path, "--stale", "--apply")
    assert has_data(driver, id_)
    write(driver.staging(id_) / "since", LATER)
    newer.recover()
    assert "Take that disk out" in headroom(driver, "rejoin", newer.path, "--apply", status=1).output
    rig.reboot(driver)
    with refused(Code.FAILED_PRECONDITION, newer.path, "Take that disk out"):
        driver.stage(id_)
    newer.fail()
    assert (driver.stage(id_) / "since").read_bytes() == LATER
    headroom(driver, "replace", "missing", disk_of(12).path, "--apply")
    await_healthy(driver, id_)
    rig.reboot(driver, stale.fail)
    assert (driver.stage(id_) / "since").read_bytes() == LATER


def test_no_snapshot_is_removed_while_that_would_bring_an_overruled_leg_back(rig):
    group, driver = rig.serve(12, 12, layout=MIRROR)
    id_, (stale, newer) = with_data(driver, "v", EXTENT), group.disks
    path = driver.stage(id_)
    run("lvm", "lvcreate", "--snapshot", "-l2", "-n", "moment", lv_of(group, id_), stale.path)
    stale.fail()
    write(path / "later", LATER)
    eventually(lambda: any(STATE.glob("stale/*.json")))
    rig.reboot(driver, lambda: (stale.recover(), newer.fail()))
    headroom(driver, "rejoin", stale.path, "--stale", "--apply")
    write(driver.stage(id_) / "since", LATER)
    newer.recover()
    vg = View(group.name).read(report=True)
    with pytest.raises(WrongState, match="Take that disk out"):
        activation.remove(vg, vg.volumes["moment"])
    rig.reboot(driver, newer.fail)
    assert (driver.stage(id_) / "since").read_bytes() == LATER


@pytest.mark.long
def test_a_stale_leg_that_the_host_has_started_does_not_win(rig):
    group, driver, id_ = boot_with_the_stale_leg(rig)
    stale, newer = group.disks
    for _ in range(8):  # Each start counts, until the kernel takes that leg for the newer one.
        run("lvm", "lvchange", "-an", lv_of(group, id_))
        run("lvm", "lvchange", "-ay", lv_of(group, id_))
    with refused(Code.FAILED_PRECONDITION, "is stale"):
        driver.stage(id_)
    rig.reboot(driver, newer.recover)
    with refused(Code.FAILED_PRECONDITION, stale.path, "Take that disk out"):
        driver.stage(id_)
    stale.fail()
    assert (driver.stage(id_) / "later").read_bytes() == LATER


@pytest.mark.long
@pytest.mark.parametrize(
    "settings", [{}, {"layout": THIN | {"backing": MIRROR}, "share": "100%"}], ids=["raid1", "pool"]
)
def test_the_host_starts_no_array_at_boot_even_one_that_an_earlier_version_made(rig, settings):
    group, driver = rig.serve(12, 12, **{"layout": MIRROR} | settings)
    eventually(lambda: driver.figures()[1])
    id_, (stale, newer) = with_data(driver, "v", EXTENT), group.disks

    def autoactivated():
        return [
            row for row in lvs(group.name, fields="lv_name,lv_autoactivation") if row["lv_autoactivation"]
        ]

    def boot(*steps):
        rig.reboot(driver, lambda: [step() for step in (*steps, lambda: run("lvm", "vgchange", "-aay"))])

    eventually(lambda: not autoactivated())
    driver.stop()
    run("lvm", "lvchange", "--setautoactivation=y", group.name)
    driver.start()
    eventually(lambda: not autoactivated())
    path = driver.stage(id_)
    stale.fail()
    write(path / "later", LATER)
    eventually(lambda: any(STATE.glob("stale/*.json")))
    boot(stale.recover, newer.fail)
    assert not raid_legs()
    boot(newer.recover)
    assert (driver.stage(id_) / "later").read_bytes() == LATER


def events_on(disk):
    """The kernel's count in the superblock of the leg that begins this disk."""
    with Path(disk.path).open("rb") as device:
        os.posix_fadvise(device.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return int.from_bytes(os.pread(device.fileno(), 8, MIB + 16), "little")


@pytest.mark.long
def test_a_stale_leg_does_not_win_a_tie(rig):
    group, driver, id_ = boot_with_the_stale_leg(rig)
    stale, newer = group.disks

    def tie():
        newer.recover()
        count = events_on(newer)
        newer.fail()
        run("lvm", "lvchange", "-ay", lv_of(group, id_))
        run("lvm", "lvchange", "-an", lv_of(group, id_))
        # Whether starts by hand end on the very same count is chance.
        write(stale.path, count.to_bytes(8, "little"), MIB + 16)
        newer.recover()
        assert events_on(stale) == events_on(newer) > 0

    rig.reboot(driver, tie)
    with refused(Code.FAILED_PRECONDITION, stale.path, "Take that disk out"):
        driver.stage(id_)
    stale.fail()
    assert (driver.stage(id_) / "later").read_bytes() == LATER


def test_a_leg_on_a_renumbered_disk_is_on_record_before_the_kernel_drops_it(rig):
    group, driver = rig.serve(12, 12, layout=MIRROR)
    id_, (stale, newer) = with_data(driver, "v", EXTENT), group.disks
    with no_disk_taken_back():
        stale.replug()
        assert driver.condition(id_).message.startswith("degraded")
        driver.stop()
    write(node_of(group, id_), LATER, 2 * MIB)
    rig.reboot(driver, newer.fail)
    with refused(Code.FAILED_PRECONDITION, stale.path, "is stale"):
        driver.stage(id_)


def swap_roles_unseen(rig):
    """The first leg is on record as stale. With no driver running, it catches up and the second drops out."""
    group, driver = rig.serve(12, 12, layout=MIRROR)
    id_, (first, second) = with_data(driver, "v", EXTENT), group.disks
    path = driver.stage(id_)
    first.fail()
    write(path / "later", LATER)
    eventually(lambda: any(STATE.glob("stale/*.json")))
    driver.stop()
    first.recover()
    run("lvm", "lvchange", "--refresh", lv_of(group, id_))
    eventually(lambda: set(raid_legs().values()) == {"AA"})
    second.fail()
    write(path / "newest", LATER)
    return driver, id_, first, second


@pytest.mark.long
@pytest.mark.parametrize("in_between", ["nothing", "a boot with the other leg"])
def test_a_leg_that_caught_up_unseen_is_not_taken_for_the_stale_one(rig, in_between):
    driver, id_, first, second = swap_roles_unseen(rig)
    if in_between != "nothing":
        driver.start()
        eventually(lambda: any('"doubted":[]' not in each.read_text() for each in STATE.glob("stale/*.json")))
        rig.reboot(driver, lambda: (second.recover(), first.fail()))
        with refused(Code.FAILED_PRECONDITION, second.path, "is stale"):
            driver.stage(id_)
    rig.reboot(driver, lambda: (first.recover(), second.recover()))
    assert (driver.stage(id_) / "newest").read_bytes() == LATER
    await_healthy(driver, id_)
    rig.reboot(driver, first.fail)
    assert (driver.stage(id_) / "newest").read_bytes() == LATER


@pytest.mark.long
def test_a_disk_that_returns_is_taken_back_by_default_even_after_a_forget(rig):
    group = rig.group(8, 8)
    driver = rig.driver({"mirror": class_on(group, MIRROR), "plain": class_on(group)})
    mirror, (disk, other) = with_data(driver, "m", EXTENT), group.disks
    path = driver.stage(mirror)
    disk.fail()
    write(path / "later", LATER)
    disk.recover()
    await_healthy(driver, mirror)
    await_no_order(group)
    rig.reboot(driver, other.fail)
    assert (driver.stage(mirror) / "later").read_bytes() == LATER
    other.recover()
    await_healthy(driver, mirror)

    plain = with_data(driver, "p", 8 * EXTENT, of="plain")
    disk.fail()
    assert [each["name"] for each in as_json(driver, "forget", "missing", "--apply", status=1)["left"]] == [
        plain
    ]
    disk.recover()
    assert "has been taken back" in headroom(driver, "rejoin", disk.path, "--apply").stdout
    assert has_data(driver, plain)
    await_healthy(driver, mirror)
    assert driver.figures("plain")[1]
    rig.reboot(driver, other.fail)
    assert (driver.stage(mirror) / "later").read_bytes() == LATER


@pytest.mark.long
def test_the_time_until_a_repair_outlasts_restarts(rig):
    group, spare = rig.group(6, 6), disk_of(6)
    listed = {group.name: {"standby": [spare.path], "repairAfter": "12s"}}
    driver = rig.driver({"main": class_on(group, MIRROR)}, groups=listed)
    id_ = with_data(driver, "v", EXTENT)
    group.disks[0].fail()
    for _ in range(12):
        with contextlib.suppress(AssertionError):
            eventually(lambda: "is replaced with" in driver.log, 8)
            break
        driver.restart()
    assert "is replaced with" in driver.log
    eventually(lambda: members(group) == {group.disks[1].path, spare.path})
    assert has_data(driver, id_)


@pytest.mark.long
def test_a_first_sync_of_parity_goes_on_after_a_boot_and_a_snapshot_waits_for_it(rig):
    group = rig.group(16, 16, 16, noisy=True)
    classes = {"main": class_on(group, striped("raid5", 2))}
    driver = rig.driver(classes)
    source = with_data(driver, "source", 4 * EXTENT)
    driver.groups = {group.name: {"backgroundRate": "1Mi"}}
    driver.restart(classes)
    volume = driver.create("v", 8 * EXTENT).volume_id
    snapshot = driver.snapshot("s", source, wait=False).snapshot_id
    time.sleep(2)
    driver.groups = None
    driver.configure(classes)
    rig.reboot(driver, group.disks[0].fail)
    assert "the kernel will not start it" in driver.condition(volume).message
    assert not driver.snapshots()[snapshot].ready_to_use
    driver.delete(snapshot)

    rig.reboot(driver, group.disks[0].recover)
    await_healthy(driver, volume)
    eventually(lambda: len(group.volumes()) == 2)
    group.soil_the_free_space()
    for disk in group.disks:
        disk.crawl(20)
    snapshot = driver.snapshot("again", source).snapshot_id
    assert set(raid_legs().values()) == {"AAA"}
    for disk in group.disks:
        disk.recover()
    rig.reboot(driver, group.disks[1].fail)
    run("lvm", "lvchange", "-ay", lv_of(group, snapshot), lv_of(group, volume))
    device = "/dev/mapper/" + lv_of(group, snapshot).replace("-", "--").replace("/", "-")
    run("debugfs", "-R", f"dump /file {rig.directory}/file", device)
    assert (rig.directory / "file").read_bytes() == noise(MIB)
