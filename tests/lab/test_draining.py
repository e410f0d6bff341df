"""`drain` and `replace` for a disk that is still there."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.commands import as_json, headroom
from tests.lab.disks import disk_of, run
from tests.lab.driver import eventually
from tests.lab.mishaps import SECRET, disks_of, has_data, with_data, with_secret
from tests.lab.rig import checksum, class_on, device_of, lv_of, noise, write
from tests.lab.slow_moves import await_copy, slow_down
from tests.lab.test_self_description import CLAIM
from tests.lab.upkeep import RAID_LAYOUTS, Busy, assert_tidy, await_no_order, group_tags, members, state_of
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN, striped

LAYOUTS = {"linear": (LINEAR, 1), "striped": (striped("striped", 2), 2), **RAID_LAYOUTS}
WHOLE = SECRET * (EXTENT // len(SECRET))


def raw(driver, id_):
    return driver.stage(id_, "block") / "headroom-device"


@pytest.mark.long
@pytest.mark.parametrize(("layout", "legs"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_disk_is_drained_on_every_layout(rig, layout, legs):
    group, driver = rig.serve(*[10] * legs, layout=layout)
    mounted, inactive = with_data(driver, "a", EXTENT), with_secret(driver, "b", EXTENT)
    before, old, kept = driver.figures(), group.disks[0], checksum(device_of(group, inactive))
    group.add_disk(10)
    rig.reboot(driver)
    file, stop = driver.stage(mounted) / "log", threading.Event()

    def keep_writing():
        count = 0
        while not stop.wait(0.05):
            write(file, b"%7d\n" % count, 8 * count)
            count += 1
        return count

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(keep_writing)
        try:
            report = as_json(driver, "drain", old.path, "--apply")
        finally:
            stop.set()
    assert (report["done"], tuple(report["classes"][0]["after"].values())) == (True, before)
    assert (driver.figures(), old.path in members(group), old.holds(SECRET)) == (before, False, False)
    assert_tidy(group)
    rig.reboot(driver, old.fail)
    assert has_data(driver, mounted)
    assert list(map(int, file.read_text().split())) == list(range(writer.result()))
    assert checksum(device_of(group, inactive)) == kept


@pytest.mark.long
@pytest.mark.everywhere
def test_a_healthy_disk_under_a_copy_and_a_pool(rig):
    node = Busy(rig, tag="fast")
    driver, new = node.driver, disk_of(node.EXTENTS)
    secret = with_secret(driver, "secret", EXTENT)
    before = driver.figures("mirror")
    node.start_snapshot()
    node.write_later()
    headroom(driver, "replace", node.disk.path, new.path, "--apply", "--no-wait")
    eventually(lambda: state_of(driver, new)["state"] == "ok" if new.path in members(node.group) else False)
    assert state_of(driver, node.disk)["reason"] == f"it is being replaced with {new.path}"
    assert driver.figures("mirror")[0] == before[0]
    node.gate.open()
    headroom(driver, "replace", node.disk.path, new.path, "--apply")
    assert driver.snapshots()[node.snapshot].ready_to_use
    assert driver.figures("mirror") == (before[0], before[1] - EXTENT)
    assert (state_of(driver, node.disk)["state"], node.disk.holds(SECRET)) == ("former", False)
    assert_tidy(node.group)
    node.survives_the_loss_of(node.disk, node.other)
    assert raw(driver, secret).read_bytes() == WHOLE


@pytest.mark.long
def test_shares_and_their_pool_end_where_they_began(rig):
    group = rig.blank_group(24)
    classes = {"thin": class_on(group, THIN, share="50%"), "plain": class_on(group, share="50%")}
    driver = rig.driver(classes, groups=group.listed)
    eventually(lambda: driver.figures("thin")[1])
    ids = [with_data(driver, of, EXTENT, of=of) for of in classes]
    before, (old,) = [driver.figures(of) for of in classes], group.disks
    assert (
        "more than the shares allow"
        in headroom(driver, "replace", old.path, disk_of(16).path, status=1).output
    )
    assert "no disk left" in headroom(driver, "drain", old.path, status=1).output
    headroom(driver, "replace", old.path, disk_of(24).path, "--apply")
    rig.reboot(driver)
    assert [driver.figures(of) for of in classes] == before
    assert all(has_data(driver, id_) for id_ in ids)
    # It still matches the group's patterns.
    assert state_of(driver, old)["state"] == "former"


@pytest.mark.long
def test_calls_go_on_during_a_drain_and_a_cancel_leaves_no_old_bytes(rig):
    group = rig.group(12)
    driver = rig.driver(
        {"main": class_on(group, maxVolumes=8)}, groups={group.name: {"backgroundRate": "2Mi"}}
    )
    id_, (old,) = with_secret(driver, "v", 8 * EXTENT), group.disks
    new = group.add_disk(16)
    headroom(driver, "drain", old.path, "--apply", "--no-wait")
    assert driver.figures() == (16 * EXTENT, 8 * EXTENT)
    eventually(lambda: new in disks_of(group, id_.partition(".")[0]))
    driver.stage(id_, "block")
    assert driver.expand(id_, 10 * EXTENT) == 10 * EXTENT
    other = driver.create("other", 6 * EXTENT, "block").volume_id
    assert (disks_of(group, other.partition(".")[0]), driver.figures()) == ([new], (16 * EXTENT, 0))
    assert old in disks_of(group, id_.partition(".")[0])

    headroom(driver, "drain", old.path, "--cancel", "--apply")
    driver.groups = None
    driver.restart({"main": class_on(group, maxVolumes=8)})
    driver.await_available(12 * EXTENT)
    assert SECRET not in raw(driver, driver.create("rest", 12 * EXTENT, "block").volume_id).read_bytes()
    assert raw(driver, id_).read_bytes()[: 8 * EXTENT] == 8 * WHOLE
    assert_tidy(group)


def test_a_drain_that_cannot_be_done_is_refused_whole(rig):
    group, driver = rig.serve(8, 8, layout=MIRROR)
    id_ = driver.create("v", 3 * EXTENT, parameters=CLAIM).volume_id
    sequence, command = group.sequence(), ("drain", group.disks[0].path, "--apply")
    refusal = headroom(driver, *command, status=1).output
    assert f"{id_} (shop/data-0): " in refusal
    assert "two of its legs would be on one disk" in refusal
    assert group.sequence() == sequence
    group.add_disk(3)
    assert f"it needs {4 * EXTENT} bytes" in headroom(driver, *command, status=1).output
    group.add_disk(8).fail()
    assert "is missing too" in headroom(driver, *command, status=1).output
    assert not [tag for tag in group_tags(group) if "order" in tag]


def test_a_foreign_volume_is_moved_only_if_it_is_named(rig):
    group, driver = rig.serve(8)
    id_, (old,) = with_secret(driver, "v", EXTENT), group.disks
    group.add_foreign("theirs", 1)
    data = write(device_of(group, "theirs"), noise(EXTENT))
    new = group.add_disk(8)
    run("lvm", "pvchange", "--allocatable=n", old.path)
    driver.stop()
    assert "--move theirs" in headroom(driver, "drain", old.path, "--apply", status=1).stdout
    assert (disks_of(group, "theirs"), disks_of(group, id_.partition(".")[0])) == ([old], [new])
    assert not old.holds(SECRET)
    assert (
        "has not lost" in headroom(driver, "drain", old.path, "--lose", "theirs", "--apply", status=1).output
    )
    headroom(driver, "drain", old.path, "--move", "theirs", "--apply")
    assert (members(group), device_of(group, "theirs").read_bytes()) == ({new.path}, data)


@pytest.mark.long
@pytest.mark.parametrize("layout", [MIRROR, LINEAR], ids=["raid1", "linear"])
def test_bad_sectors_never_become_a_copy(rig, layout):
    group, driver = rig.serve(*[8] * (1 + (layout is MIRROR)), layout=layout)
    id_, old, new = with_secret(driver, "v", 2 * EXTENT), group.disks[0], disk_of(8)
    old.spoil(MIB + EXTENT + MIB, 64 << 10)
    command = ("replace", old.path, new.path, "--apply")
    assert "take it out of the node" in headroom(driver, *command, status=1).stdout
    if layout is LINEAR:
        assert disks_of(group, id_.partition(".")[0]) == [old]
        old.recover()
    else:
        old.fail()
    headroom(driver, *command)
    assert_tidy(group)
    rig.reboot(driver, lambda: [disk.fail() for disk in group.disks])
    assert raw(driver, id_).read_bytes() == 2 * WHOLE


@pytest.mark.long
@pytest.mark.parametrize("trouble", ["a dropped leg", "a sector that a write mends"])
def test_a_mirror_leaves_a_dying_disk_with_no_help(rig, trouble):
    group, driver = rig.serve(8, 8, layout=MIRROR)
    id_, old, new = with_secret(driver, "v", 2 * EXTENT), group.disks[0], disk_of(8)
    if "leg" in trouble:
        driver.stop()
        old.fail()
        write(device_of(group, id_), WHOLE)
        old.recover()
    else:
        old.wear(MIB + EXTENT + MIB)
    actions = [step["action"] for step in as_json(driver, "replace", old.path, new.path, "--apply")["steps"]]
    assert ("rebuild" in actions, "is scrubbed" in driver.log) == ("leg" in trouble, "sector" in trouble)
    assert not old.holds(SECRET)
    assert_tidy(group)
    rig.reboot(driver, group.disks[1].fail)
    assert raw(driver, id_).read_bytes() == 2 * WHOLE


@pytest.mark.long
@pytest.mark.parametrize("mishap", ["reboot, old disk", "new disk", "reboot", "old disk", "reboot, new disk"])
def test_a_move_that_is_cut_off(rig, mishap):
    group, driver = rig.serve(8, 8, layout=MIRROR)
    id_, before = with_data(driver, "v", 2 * EXTENT), driver.figures()
    (old, other), new = group.disks, disk_of(8)
    path = driver.stage(id_)
    slow_down(new)
    headroom(driver, "replace", old.path, new.path, "--apply", "--no-wait")
    await_copy()
    os.kill(driver.pid, signal.SIGSTOP)
    assert tuple(as_json(driver, "capacity")[0][key] for key in ("total", "available")) == before
    new.recover()
    write(path / "later", noise(MIB // 4))
    if "disk" in mishap:
        (old if "old" in mishap else new).fail()
    if "reboot" in mishap:
        rig.reboot(driver)
    else:
        os.kill(driver.pid, signal.SIGCONT)
    if "new" in mishap:
        headroom(driver, "replace", "missing", (new := disk_of(8)).path, "--apply")
    eventually(lambda: members(group) == {other.path, new.path})
    driver.await_available(before[1])
    await_no_order(group)
    assert_tidy(group)
    rig.reboot(driver, other.fail)
    assert has_data(driver, id_)
    assert (driver.staging(id_) / "later").read_bytes() == noise(MIB // 4)


@pytest.mark.long
@pytest.mark.parametrize("returns", [False, True], ids=["for good", "for a while"])
def test_the_only_disk_of_a_pool_fails_during_its_move(rig, returns):
    group, driver = rig.serve(12, layout=THIN, share="100%")
    total = eventually(lambda: driver.figures()[1])
    id_, (old,), new = with_secret(driver, "v", EXTENT), group.disks, disk_of(12)
    slow_down(new)
    command = ("replace", old.path, new.path, "--apply")
    headroom(driver, *command, "--no-wait")
    await_copy()
    old.fail()
    new.recover()
    assert f"--lose {id_}" in headroom(driver, *command, status=1).stdout
    if returns:
        rig.reboot(driver, old.recover)
        headroom(driver, *command)
        assert raw(driver, id_).read_bytes() == WHOLE
    else:
        headroom(driver, *command, "--lose", id_)
        assert not new.holds(SECRET)
    driver.await_available(total - returns * EXTENT)
    assert_tidy(group)


@pytest.mark.long
def test_a_command_hands_its_work_to_a_driver_that_starts(rig):
    group = rig.group(8)
    driver = rig.driver({"main": class_on(group)})
    id_, (old,), new = with_secret(driver, "v", 3 * EXTENT), group.disks, disk_of(8)
    driver.stop()
    driver.groups = {group.name: {"backgroundRate": "2Mi"}}
    driver.configure({"main": class_on(group)})
    with ThreadPoolExecutor() as pool:
        command = pool.submit(headroom, driver, "replace", old.path, new.path, "--apply")
        eventually(lambda: new.path in run("lvm", "lvs", "-o", "devices", lv_of(group, id_)))
        driver.start()
        assert "to go" in command.result().stderr
    assert "the order to replace" in driver.log
    assert (raw(driver, id_).read_bytes(), old.holds(SECRET)) == (3 * WHOLE, False)
