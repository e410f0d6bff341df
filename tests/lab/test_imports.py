"""`headroom import`, and disks that two nodes can see."""

import itertools
import threading

import pytest

from csi_driver.host import locks
from csi_driver.lvm import roll_call
from tests.lab import faults
from tests.lab.commands import as_json, headroom
from tests.lab.disks import disk_of, mapped_devices, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.fleet import fit, lose_node, namesake_of, other_node
from tests.lab.mishaps import await_healthy, has_data, with_data
from tests.lab.rig import SECRETS, STATE, checksum, class_on, node_of, noise, write
from tests.lab.shims import shim
from tests.lab.test_host import settings_of
from tests.lab.test_lvm_files import problems
from tests.lab.upkeep import group_tags, members
from tests.pools import EXTENT, MIB, MIRROR, THIN


@pytest.fixture
def no_wait(monkeypatch):
    """For a node that is known to be gone."""
    monkeypatch.setattr(roll_call, "WAIT_SECONDS", 0.1)


def classes_on(group):
    return {
        "safe": class_on(group, MIRROR, share="50%", maxVolumes=5, encrypted=True),
        "thin": class_on(group, THIN | {"backing": MIRROR}, share="50%", maxVolumes=8),
    }


def start(driver):
    driver.secrets = SECRETS
    return driver


def used(driver, of):
    total, available = driver.figures(of)
    return total - available


def test_a_second_node_refuses_the_disks_until_the_first_has_let_go(rig):
    group = rig.blank_group(6, 6)
    classes = {"main": class_on(group, MIRROR)}
    first = other_node(rig, classes, groups=group.listed)
    id_, paths = with_data(first, "v", EXTENT), [disk.path for disk in group.disks]
    await_healthy(first, id_)
    first.unstage(id_)
    sequence = group.sequence()

    second = rig.driver(classes, groups=group.listed)
    assert second.figures() == (0, 0)
    for call in (lambda: second.stage(id_), lambda: second.delete(id_), lambda: second.create("w", EXTENT)):
        with refused(Code.FAILED_PRECONDITION, "belongs to node node-2", f"headroom import {paths[0]}"):
            call()
    assert "belongs to node node-2" in problems(second, 1)
    assert "belongs to node node-2" in headroom(second, "disks").stdout
    heads = [checksum(path, MIB) for path in paths]
    assert as_json(second, "import", *paths)["formerNode"] == "node-2"
    assert "node node-2 still serves" in headroom(second, "import", *paths, "--apply", status=1).output
    assert [checksum(path, MIB) for path in paths] == heads
    assert group.sequence() == sequence
    assert has_data(first, id_)

    rig.reboot(second)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(roll_call, "WAIT_SECONDS", 0.1)
        assert as_json(second, "import", *paths, "--apply")["done"]
    assert "nothing to do" in headroom(second, "import", *paths, "--apply").stdout
    assert has_data(second, id_)
    assert used(second, "main") == EXTENT
    with refused(Code.FAILED_PRECONDITION, "belongs to node node-1"):
        first.start().delete(id_)

    # With its group away since the start, the node still knows that the volume is its own.
    rig.reboot(second, lambda: [disk.fail() for disk in group.disks])
    with refused(Code.UNAVAILABLE, "the device is gone"):
        second.delete(id_)


def test_a_node_keeps_its_group_under_a_new_name(rig):
    group, driver = rig.serve(4)
    id_, driver.node = with_data(driver, "v", EXTENT), "renamed"
    assert has_data(driver.restart(), id_)
    driver.figures()
    assert "headroom.owner=renamed" in group_tags(group)
    assert [row["id"] for row in as_json(driver, "volumes")] == [id_]


def test_pods_that_write_while_their_driver_is_down_keep_their_disks(rig, monkeypatch):
    monkeypatch.setattr(roll_call, "WAIT_SECONDS", 2)
    group = rig.group(4)
    first = other_node(rig, {"main": class_on(group)})
    first.create("v", EXTENT, "block")
    rig.power_off()
    (disk,), done = group.disks, threading.Event()

    def keep_writing():
        """Straight to the disk, as another kernel's writes arrive."""
        for seed in itertools.count():
            write(disk.path, noise(4096, seed), MIB)
            if done.wait(0.2):
                return

    (writer := threading.Thread(target=keep_writing)).start()
    try:
        second = rig.driver({"main": class_on(group)}, start=False)
        assert "still writes" in headroom(second, "import", disk.path, "--apply", status=1).output
    finally:
        done.set()
        writer.join()
    assert "headroom.owner=node-2" in group_tags(group)


@pytest.mark.parametrize("own_pool", ["empty", pytest.param("in use", marks=pytest.mark.everywhere)])
def test_a_group_of_the_same_name_is_merged(rig, no_wait, own_pool):
    theirs = rig.group(36, 36, noisy=True)
    other = start(other_node(rig, classes_on(theirs)))
    ids = {of: with_data(other, of, EXTENT, of=of) for of in ("safe", "thin")}
    old_snapshot = other.snapshot("old", ids["thin"]).snapshot_id
    await_healthy(other, *ids.values())
    alone = {of: other.figures(of)[0] for of in ids}
    lose_node(rig, theirs)

    ours = namesake_of(theirs, 36, 36)
    driver = start(rig.driver(classes_on(ours)))
    own = [
        with_data(driver, f"own {of}", EXTENT, of=of) for of in ["safe", "thin"][: 1 + (own_pool == "in use")]
    ]
    tenant = rig.tenant(driver.stage(own[-1]) / "busy", MIB // 4)
    paths = fit(theirs)
    before = [checksum(path) for path in paths]
    plan = as_json(driver, "import", *paths)
    assert {each["id"] for each in plan["volumes"]} == {*ids.values(), old_snapshot}
    assert ("copy" in [step["action"] for step in plan["steps"]]) == (own_pool == "in use")
    assert [checksum(path) for path in paths] == before

    assert as_json(driver, "import", *paths, "--apply")["done"]
    tenant.stop()
    tenant.check()
    assert members(ours) == {disk.path for disk in (*ours.disks, *theirs.disks)}
    assert not [name for name in mapped_devices() if "import" in name]
    eventually(lambda: not any(name.startswith("tmp_") for name in ours.volumes()))
    assert (used(driver, "safe"), used(driver, "thin")) == (2 * EXTENT, (1 + len(own)) * EXTENT)
    assert driver.figures("safe")[0] == plan["classes"][0]["after"]["total"] >= 2 * alone["safe"]
    assert driver.figures("thin")[0] >= 2 * alone["thin"]
    restored = driver.create("restored", 0, of="thin", source=old_snapshot).volume_id
    assert has_data(driver, restored)
    for of, id_ in ids.items():
        assert has_data(driver, id_)
        before = used(driver, of)
        assert driver.expand(id_, 2 * EXTENT) == 2 * EXTENT
        driver.snapshot(of, id_)
        eventually(lambda of=of, before=before: used(driver, of) == before + 3 * EXTENT)
    await_healthy(driver, *ids.values(), *own)
    ours.check_legs_apart()
    rig.reboot(driver, theirs.disks[0].fail)
    assert all(has_data(driver, id_) for id_ in (*ids.values(), *own))


def two_groups(rig, layout=THIN | {"size": "24Mi"}, **options):
    """Theirs is fitted beside ours, and each has a volume."""
    theirs = rig.group(8, 8)
    classes = {"main": class_on(theirs, layout)}
    id_ = with_data(other_node(rig, classes), "theirs", EXTENT)
    lose_node(rig, theirs)
    ours = namesake_of(theirs, 8, 8)
    driver = rig.driver(classes, **options)
    own = with_data(driver, "ours", EXTENT)
    fit(theirs)
    return theirs, ours, driver, [id_, own]


def assert_merged(theirs, ours, driver, ids):
    eventually(lambda: not list(STATE.glob("imports/*")))
    assert set(driver.volumes()) == set(ids)
    assert all(has_data(driver, id_) for id_ in ids)
    assert used(driver, "main") == 2 * EXTENT
    rows = run("lvm", "pvs", "--noheadings", "-o", "vg_name,pv_name").split()
    assert sorted(rows[1::2]) == sorted(disk.path for disk in (*ours.disks, *theirs.disks))
    assert set(rows[::2]) == {ours.name}


def test_the_driver_is_killed_at_every_commit_of_an_import(rig, no_wait):
    countdown = faults.Countdown(rig.directory)
    theirs, ours, driver, ids = two_groups(rig, environment=countdown.environment)
    driver.stop()
    paths = [disk.path for disk in theirs.disks]
    assert not as_json(driver, "import", *paths, "--apply", "--no-wait")["done"]
    # A copy that is cut off begins again, so each turn is let go further than the last.
    for commits in (1, 1, 2, 3, 4, 5, 6, 1, 1):
        with locks.try_lock(f"import.{ours.name}"):
            countdown.start(commits, driver.start().pid)
        eventually(lambda: not driver.running or not list(STATE.glob("imports/*")))
        countdown.end(0)
        rig.power_off()
        if not list(STATE.glob("imports/*")):
            break
    assert countdown.cuts >= 5
    assert_merged(theirs, ours, driver.start(), ids)


def cut_commit(rig, driver, name, missed):
    """The driver dies at the commit to the group of this name, which the `missed` disks do not keep."""
    save = [
        f"dd bs=1M count=1 status=none iflag=direct if={it} of=/run/head{n}" for n, it in enumerate(missed)
    ]
    back = [f"dd bs=1M status=none oflag=direct of={it} if=/run/head{n}" for n, it in enumerate(missed)]
    script = f'case "$*" in "vgcfgrestore "*" "{name}" --devices"*) {"; ".join(save)}; $REAL "$@"; '
    driver.environment = shim(rig, lvm=f"{script}{'; '.join(back)}; kill -KILL $PPID; exit 1;; esac")
    driver.restart()
    driver.environment = {}


@pytest.mark.parametrize("commit", ["rename", "merge"])
def test_a_power_cut_leaves_a_commit_on_only_some_of_the_disks(rig, no_wait, commit):
    theirs, ours, driver, ids = two_groups(rig, MIRROR)
    paths = [disk.path for disk in theirs.disks]
    if commit == "rename":
        cut_commit(rig, driver, "headroom_import_*", paths[1:])
    else:
        cut_commit(rig, driver, ours.name, [ours.disks[1].path, *paths])
    headroom(driver, "import", *paths, "--apply", "--no-wait")
    eventually(lambda: not driver.running)
    assert_merged(theirs, ours, rig.reboot(driver), ids)


def test_with_no_driver_the_command_does_the_work_and_an_import_can_be_cancelled(rig, no_wait):
    theirs, ours, driver, ids = two_groups(rig)
    paths = [disk.path for disk in theirs.disks]
    driver.environment = shim(
        rig, lvm=f'case "$*" in "vgcfgrestore "*" {ours.name} --devices"*) exit 5;; esac'
    )
    driver.restart()
    assert "cannot go on" in headroom(driver, "import", *paths, "--apply", status=1).stdout
    assert "an import is under way" in problems(driver)
    assert any(name.startswith("tmp_") for name in ours.volumes())
    headroom(driver, "import", *paths, "--cancel", "--apply")
    assert not any(name.startswith("tmp_") for name in ours.volumes())
    assert set(driver.volumes()) == {ids[1]}
    driver.stop()
    assert as_json(driver, "import", *paths, "--apply")["done"]
    driver.environment = {}
    assert_merged(theirs, ours, driver.start(), ids)


def test_bad_imports_change_nothing(rig, no_wait):
    theirs, ours, driver, (_, own) = two_groups(rig)
    paths, blank, large = [disk.path for disk in theirs.disks], disk_of(2), disk_of(4)
    run("lvm", "vgcreate", "--physicalextentsize=1m", "odd", large.path)
    driver.stage(own)
    driver.expand(own, 6 * EXTENT)
    before = [checksum(path) for path in (*paths, large.path)]

    def refusal(*arguments):
        return headroom(driver, "import", *arguments, "--apply", status=1).output

    assert "is not a block device" in refusal("/dev/nothing")
    assert "has no LVM label" in refusal(blank.path, *paths)
    assert "the logical volume" in refusal(node_of(ours, own))
    assert "2 volume groups" in refusal(*paths, large.path)
    assert "its extents have 1048576 bytes" in refusal(large.path)
    assert "only a part of group" in refusal(paths[0])
    assert "which has room for 0" in refusal(*paths)
    assert "no import of these disks" in refusal(*paths, "--cancel")
    for classes, words in (
        ({"other": class_on(ours, THIN)}, "volumes of class main, which is not configured"),
        ({"main": class_on(ours, MIRROR)}, "but here that is raid1:2"),
    ):
        driver.configure(classes)
        assert words in refusal(*paths)
    theirs.disks[1].fail()
    assert "is missing the disk" in refusal(paths[0], "--partial")
    theirs.disks[1].recover()
    assert [checksum(path) for path in (*paths, large.path)] == before
    assert not list(STATE.glob("imports/*"))


def test_half_a_mirror_is_imported_only_on_the_operator_s_word(rig, no_wait):
    group = rig.group(6, 6, noisy=True)
    classes = {"main": class_on(group, MIRROR)}
    other = other_node(rig, classes)
    await_healthy(other, id_ := with_data(other, "v", EXTENT))
    lose_node(rig, group)
    (left := group.disks[0]).replug()
    driver = rig.driver(classes)
    assert "--partial" in headroom(driver, "import", left.path, "--apply", status=1).output
    headroom(driver, "import", left.path, "--partial", "--apply")
    assert has_data(driver, id_)
    headroom(driver, "replace", "missing", disk_of(6).path, "--apply")
    await_healthy(driver, id_)
    assert has_data(rig.reboot(driver, left.fail), id_)


@pytest.mark.parametrize(
    "leaves", ["exported", pytest.param("with a system ID", marks=pytest.mark.everywhere)]
)
def test_a_group_of_another_name_from_a_host_of_other_settings(rig, no_wait, monkeypatch, leaves):
    theirs = rig.group(4, 4, sector_bytes=4096)
    id_ = with_data(other_node(rig, {"main": class_on(theirs)}), "v", EXTENT)
    rig.power_off()
    run(
        "lvm",
        *(["vgexport"] if leaves == "exported" else ["vgchange", "--yes", "--systemid=old"]),
        theirs.name,
    )
    host = 'global { system_id_source="lvmlocal" } local { system_id="new" } devices { use_devicesfile=1 }'
    environment = settings_of(rig, host)
    (rig.directory / "devices").mkdir()
    (rig.directory / "devices/system.devices").write_text("VERSION=1.1.1\n")
    ours = rig.group(create=False)
    driver = rig.driver({"main": class_on(ours)}, environment=environment)
    monkeypatch.setenv("LVM_SYSTEM_DIR", str(rig.directory))
    headroom(driver, "import", *(disk.path for disk in theirs.disks), "--apply")
    assert has_data(driver, id_)
    assert driver.expand(id_, 8 * EXTENT) == 8 * EXTENT
    assert run("lvm", "vgs", "--noheadings", "-o", "vg_name,systemid").split() == [ours.name, "new"]
