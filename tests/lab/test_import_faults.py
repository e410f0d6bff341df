"""Imports that meet a fault, a cancel or a new volume halfway."""

import contextlib

import grpc
import pytest

from csi_driver.lvm import roll_call
from tests.lab import faults
from tests.lab.commands import headroom
from tests.lab.contents import read
from tests.lab.disks import disk_of, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.fleet import fit, lose_node, namesake_of, other_node
from tests.lab.mishaps import SECRET, copy_gate, has_data, secrets_in_a_new_volume, with_data, with_secret
from tests.lab.rig import STATE, class_on, lv_of, noise, write
from tests.lab.shims import Gate, shim
from tests.lab.test_imports import cut_commit, two_groups
from tests.lab.test_lvm_files import problems
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN

LATER = noise(MIB // 4, 7)


@pytest.fixture(autouse=True)
def no_wait(monkeypatch):
    monkeypatch.setattr(roll_call, "WAIT_SECONDS", 0.1)


def soon(check):
    return eventually(check, 60)


def import_on_the_other(other, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADROOM_STATE_DIR", other.environment["HEADROOM_STATE_DIR"])
        headroom(other, "import", *arguments, "--apply")


def test_an_import_waits_if_a_new_volume_has_taken_its_room(rig):
    gate = Gate(rig)
    gate.close()
    script = f'case "$*" in "vgcfgrestore "*headroom_import_*) {gate.script};; esac'
    theirs, _, driver, ids = two_groups(rig, environment=shim(rig, lvm=script))
    headroom(driver, "import", *(disk.path for disk in theirs.disks), "--apply", "--no-wait")
    soon(gate.reached)
    size = driver.figures()[1]
    ids.append(driver.create("new", size, "block").volume_id)
    gate.open()
    soon(lambda: "which has room for 0" in problems(driver))
    assert write(target := driver.attach(ids[2], "block"), noise(size)) == target.read_bytes()
    with refused(Code.UNAVAILABLE, "being imported"):
        driver.delete(ids[0])
    driver.detach(ids[2])
    driver.delete(ids[2])
    headroom(driver, "import", *(disk.path for disk in theirs.disks), "--apply")
    assert all(has_data(driver, id_) for id_ in ids[:2])


def test_a_mirror_that_loses_a_disk_during_its_import_can_still_be_imported(rig):
    theirs, ours, driver, ids = two_groups(rig, MIRROR)
    paths = [disk.path for disk in theirs.disks]
    cut = f'case "$*" in "vgcfgrestore "*" {ours.name} --devices"*) exit 5;; esac'
    driver.environment = shim(rig, lvm=cut)
    headroom(driver.restart(), "import", *paths, "--apply", status=1)
    theirs.disks[1].fail()
    headroom(driver, "import", paths[0], "--cancel", "--apply")
    lose_node(rig, ours)
    other = other_node(rig, {"main": class_on(theirs, MIRROR)}, start=False)
    for record in STATE.glob("of-node-2/groups/*"):  # A third node, which has never had the group.
        record.unlink()
    import_on_the_other(other.start(), paths[0], "--partial")
    assert has_data(other, ids[0])


def test_groups_that_both_have_a_classic_snapshot_are_merged(rig):
    def snapshot(group, id_, name):
        run("lvm", "lvcreate", "--snapshot", "-l1", "-n", name, lv_of(group, id_))

    theirs = rig.group(8)
    classes = {"main": class_on(theirs)}
    snapshot(theirs, id_ := with_data(other_node(rig, classes), "theirs", EXTENT), "monday")
    lose_node(rig, theirs)
    ours = namesake_of(theirs, 8)
    driver = rig.driver(classes)
    snapshot(ours, own := with_data(driver, "ours", EXTENT), "tuesday")
    headroom(driver, "import", *fit(theirs), "--apply")
    assert has_data(driver, id_)
    assert has_data(driver, own)


def test_copies_that_a_cancel_left_are_not_taken_for_the_volume(rig):
    theirs, ours, driver, (id_, _) = two_groups(rig)
    paths = [disk.path for disk in theirs.disks]
    cut = f'case "$*" in "vgcfgrestore "*" {ours.name} --devices"*) exit 5;; esac'
    driver.environment = shim(rig, lvm=cut)
    headroom(driver.restart(), "import", *paths, "--apply", status=1)
    driver.environment = {}
    lose_node(rig, ours)
    headroom(driver, "import", *paths, "--cancel", "--apply")

    other = rig.drivers[0]
    for record in STATE.glob("of-node-2/groups/*"):  # A third node, which has never had the group.
        record.unlink()
    import_on_the_other(other.start(), *paths)
    write(other.stage(id_) / "later", LATER)
    other.unstage(id_)
    lose_node(rig, theirs)

    fit(ours)
    driver.start().figures()
    soon(lambda: not any(name.startswith("tmp_") for name in ours.volumes()))
    headroom(driver, "import", *fit(theirs), "--apply")
    assert has_data(driver, id_)
    assert (driver.staging(id_) / "later").read_bytes() == LATER


def test_an_import_that_has_exactly_the_room_ends(rig):
    theirs = rig.group(10)
    classes = {"main": class_on(theirs, THIN | {"size": "24Mi"})}
    id_ = with_secret(other_node(rig, classes), "theirs", 3 * EXTENT)
    lose_node(rig, theirs)
    namesake_of(theirs, 10)
    driver = rig.driver(classes)
    with_secret(driver, "ours", 3 * EXTENT)
    headroom(driver, "import", *fit(theirs), "--apply")
    assert id_ in driver.volumes()


def test_an_import_that_is_cancelled_after_half_a_rename_can_be_made_again(rig):
    theirs, _, driver, ids = two_groups(rig, MIRROR)
    paths = [disk.path for disk in theirs.disks]
    cut_commit(rig, driver, "headroom_import_*", paths[1:])
    headroom(driver, "import", *paths, "--apply", "--no-wait")
    soon(lambda: not driver.running)
    rig.reboot(driver, theirs.disks[1].fail)
    headroom(driver, "import", paths[0], "--cancel", "--apply")
    theirs.disks[1].recover()
    assert has_data(driver, ids[1])
    headroom(driver, "import", *paths, "--apply")
    assert all(has_data(driver, id_) for id_ in ids)


def test_the_disk_that_a_partial_import_lacked_does_not_bring_its_metadata_back(rig):
    group = rig.group(8, 8)
    classes, (left, absent) = {"main": class_on(group, MIRROR)}, group.disks
    with_data(other_node(rig, classes), "v", EXTENT)
    left.fail()
    for n in range(25):  # The former node goes on without that disk.
        run("lvm", "vgchange", f"--addtag=day{n}", group.name)
    lose_node(rig, group)
    left.replug()
    driver = rig.driver(classes)
    headroom(driver, "import", left.path, "--partial", "--apply")
    headroom(driver, "replace", "missing", disk_of(8).path, "--apply")
    soon(lambda: driver.figures()[1])
    new = with_data(driver, "new", EXTENT)
    assert has_data(rig.reboot(driver, absent.replug), new)


def start_other_node(rig, classes, environment):
    other = other_node(rig, classes, start=False)
    other.environment |= environment
    return other.start()


def import_beside_a_volume(rig, theirs, classes):
    lose_node(rig, theirs)
    namesake_of(theirs, 10)
    driver = rig.driver(classes)
    own = with_data(driver, "ours", EXTENT)
    headroom(driver, "import", *fit(theirs), "--apply")
    assert has_data(driver, own)
    return driver


@pytest.mark.parametrize(
    ("layout", "call", "commit"),
    [
        *(("thin", call, commit) for call in ("create", "clone", "delete") for commit in (1, 2)),
        ("linear", "clone", 2),
        ("linear", "delete", 2),
    ],
)
def test_a_node_that_was_lost_in_the_middle_of_a_call_is_imported(rig, layout, call, commit):
    theirs, countdown = rig.group(10), faults.Countdown(rig.directory)
    classes = {
        "main": class_on(theirs, THIN | {"size": "24Mi"} if layout == "thin" else LINEAR, maxVolumes=6)
    }
    other = start_other_node(rig, classes, countdown.environment)
    id_, secret = with_data(other, "theirs", EXTENT), with_secret(other, "secret", EXTENT)
    countdown.start(commit, other.pid)
    with contextlib.suppress(grpc.RpcError):
        if call == "delete":
            other.delete(secret)
        else:
            other.create("half", EXTENT, source=id_ if call == "clone" else None)
    countdown.end(5)
    driver = import_beside_a_volume(rig, theirs, classes)
    assert has_data(driver, id_)
    if call == "clone":
        assert has_data(driver, driver.create("half", EXTENT, source=id_).volume_id)
    driver.delete(secret)
    soon(lambda: not theirs.disks[0].holds(SECRET))
    assert not secrets_in_a_new_volume(driver)
    assert countdown.cuts


def test_a_snapshot_that_was_being_copied_keeps_its_moment_through_an_import(rig):
    theirs, gate = rig.group(12), copy_gate(rig)
    classes = {"main": class_on(theirs, maxVolumes=6)}
    other = start_other_node(rig, classes, gate.environment)
    id_ = with_data(other, "theirs", 2 * EXTENT)
    snapshot = other.snapshot("s", id_, wait=False).snapshot_id
    soon(gate.reached)
    write(other.stage(id_) / "file", LATER)
    driver = import_beside_a_volume(rig, theirs, classes)
    soon(lambda: driver.snapshots()[snapshot].ready_to_use)
    assert has_data(driver, driver.create("restored", 0, source=snapshot).volume_id)
    assert read(driver.stage(id_) / "file").startswith(LATER)
