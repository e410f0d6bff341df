"""Ceilings on a volume's I/O. How closely they are met is for tests/bench/ceilings.py."""

import contextlib
import os
import subprocess

import pytest

from tests.lab import cgroups
from tests.lab.commands import as_json
from tests.lab.contents import read
from tests.lab.disks import run
from tests.lab.driver import Code, eventually, refused
from tests.lab.rig import class_on, device_of, fs_bytes, lv_of, noise, write
from tests.pools import EXTENT, MIB, THIN

CEILINGS = {"readIOPS": "100", "writeIOPS": "50", "readBPS": "2Mi", "writeBPS": "1M"}
RULE = "rbps=2097152 wbps=1000000 riops=100 wiops=50"


def rules(cgroup):
    return (cgroup / "io.max").read_text().splitlines()


def rule_for(number):
    return f"{os.major(number)}:{os.minor(number)} {RULE}"


def finding(driver, *options, status=0):
    (row,) = (each for each in as_json(driver, "check", *options, status=status) if "I/O" in each["subject"])
    return row


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
def test_every_pod_is_held_and_a_neighbour_is_not(rig, encrypted):
    _, driver = rig.serve(12, encrypted=encrypted)
    with cgroups.made("kubepods.slice") as pods, cgroups.made("pod", pods) as pod:
        slow = driver.create("slow", EXTENT, "block", parameters={"readIOPS": "2"}).volume_id
        free = driver.create("free", EXTENT, "block").volume_id
        held = [driver.attach(slow, "block"), driver.publish(slow, "block", pod="reader", readonly=True)]

        def reads(device):
            return *cgroups.inside(pod), "dd", f"if={device}", "of=/dev/null", "bs=8k", "iflag=direct"

        # At their ceiling they would take four minutes.
        with contextlib.ExitStack() as stack:
            readers = [stack.enter_context(subprocess.Popen(reads(each))) for each in held]
            for reader in readers:
                stack.callback(reader.kill)
            neighbour = driver.attach(free, "block")
            for _ in range(5):
                run(*reads(neighbour))
            assert [reader.poll() for reader in readers] == [None, None]


def test_they_hold_after_a_restart_and_a_reboot_and_pass_to_no_other_volume(rig):
    group, driver = rig.serve(12, wipe="none")
    with cgroups.made("kubepods") as pods:
        id_ = driver.create("v", EXTENT, parameters=CEILINGS).volume_id
        assert not rules(pods)
        number = driver.stage(id_).stat().st_dev
        assert rules(pods) == [rule_for(number)]
    with cgroups.made("kubepods") as pods:
        driver.restart()
        eventually(lambda: rules(pods) == [rule_for(number)])
        rig.reboot(driver)
        other = driver.create("other", EXTENT).volume_id
        assert driver.stage(other).stat().st_dev == number
        assert not rules(pods)
        number = driver.stage(id_).stat().st_dev
        assert rules(pods) == [rule_for(number)]
        driver.unstage(id_)
        assert not rules(pods)

        # Even if it goes behind the driver's back.
        run("umount", driver.stage(id_))
        run("lvm", "lvchange", "-an", f"{group.name}/{id_.partition('.')[0]}")
        assert device_of(group, driver.create("next", EXTENT).volume_id).stat().st_rdev == number
        assert not rules(pods)


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
def test_a_snapshot_does_not_wait_for_writes_that_are_held(rig, encrypted):
    _, driver = rig.serve(60, encrypted=encrypted)
    with cgroups.made("kubepods") as pods, cgroups.made("pod", pods) as pod:
        id_ = driver.create("v", 16 * EXTENT, parameters={"writeBPS": "4Ki"}).volume_id
        root = driver.stage(id_)
        before = rules(pods)
        # At its ceiling this takes half an hour to write out.
        run(*cgroups.inside(pod), "dd", "if=/dev/zero", f"of={root}/file", "bs=1M", "count=8")
        copy = driver.create("copy", 0, source=id_).volume_id
        assert rules(pods) == before
        assert (driver.stage(copy) / "file").stat().st_size == 8 << 20


def dirty(pod, file, data):
    """Leave the data in the page cache, on the pod's account."""
    subprocess.run([*cgroups.inside(pod), "dd", f"of={file}", "bs=1M", "status=none"], input=data, check=True)
    return data


@pytest.mark.parametrize(
    ("kind", "size", "settings"),
    [("ext4", 32 * MIB, {"encrypted": True}), ("xfs", 300 * MIB, {"layout": THIN | {"size": "640Mi"}})],
    ids=["encrypted-ext4", "thin-xfs"],
)
def test_no_call_waits_behind_them(rig, kind, size, settings):
    """The driver's own pod is in the cgroup too. At these ceilings any of the calls would time out."""
    _, driver = rig.serve(170, wipe="none", **settings)
    slowest = {"readIOPS": "2", "writeIOPS": "2", "readBPS": "4Ki", "writeBPS": "4Ki", "infoFile": "true"}
    with cgroups.made("kubepods") as pods, cgroups.made("pod", pods) as pod:
        with cgroups.made("driver", pods) as own:
            (own / "cgroup.procs").write_text(str(driver.pid))
            id_ = driver.create("v", size, kind, parameters=slowest).volume_id
            root = driver.stage(id_, kind)
            before, files = rules(pods), {}
            for name, call in {
                "publish": lambda: driver.publish(id_, kind),
                "grow": lambda: driver.expand(id_, 2 * size),
                "unpublish": lambda: driver.unpublish(id_),
            }.items():
                files[name] = dirty(pod, root / name, noise(4 * MIB, name))
                call()
                assert rules(pods) == before
            assert fs_bytes(root) > size
            files["unstage"] = dirty(pod, root / "unstage", noise(4 * MIB))
            driver.unstage(id_)
            assert not rules(pods)
            driver.stage(id_, kind)
            assert len(rules(pods)) == 1
        assert {name: read(root / name) for name in files} == files


def test_a_check_does_not_wait_behind_those_of_a_mount_that_has_gone(rig):
    group, driver = rig.serve(12)
    with cgroups.made("kubepods") as pods:
        with cgroups.made("driver", pods) as own:
            id_ = driver.create("v", 8 * EXTENT, parameters={"readBPS": "4Ki"}).volume_id
            data = write(driver.stage(id_) / "file", noise(MIB))
            run("umount", driver.staging(id_))
            run("debugfs", "-w", "-R", "ssv state 0", device_of(group, id_))
            (own / "cgroup.procs").write_text(str(driver.pid))
            root = driver.stage(id_)
        assert len(rules(pods)) == 1
        assert read(root / "file") == data


def test_a_temporary_snapshot_grows_without_waiting_behind_them(rig):
    group = rig.group(20)
    paced = {group.name: {"backgroundRate": "1Mi"}}
    driver = rig.driver({"main": class_on(group, wipe="none")}, groups=paced)
    with cgroups.made("kubepods") as pods, cgroups.made("pod", pods) as pod:
        id_ = driver.create("v", 8 * EXTENT, parameters={"writeBPS": "4Ki"}).volume_id
        root = driver.stage(id_)
        before, captured = rules(pods), write(root / "file", noise(8 * MIB))
        # The temporary snapshot gets only the two extents that this leaves.
        filler = driver.create("filler", 2 * EXTENT).volume_id
        snapshot = driver.snapshot("s", id_, wait=False).snapshot_id
        driver.delete(filler)
        held = dirty(pod, root / "held", noise(MIB, 1))
        write(root / "file", noise(3 * MIB, 2))
        eventually(lambda: "grew the temporary snapshot" in driver.log, 50)
        driver.snapshot("s", id_)
        assert rules(pods) == before
        assert read(root / "held") == held
        driver.unstage(id_)
    driver.delete(id_)
    driver.groups = None
    driver.restart({"main": class_on(group, wipe="none")})
    assert read(driver.stage(driver.create("restored", 0, source=snapshot).volume_id) / "file") == captured


def test_a_stored_ceiling_of_one_is_the_least_that_every_kernel_takes(rig):
    group, driver = rig.serve(4)
    id_ = driver.create("v", EXTENT).volume_id
    run("lvm", "lvchange", "--addtag=headroom.riops=1", lv_of(group, id_))
    with cgroups.made("kubepods") as pods:
        data = write(driver.stage(id_) / "file", noise(MIB))
        assert "riops=2 " in rules(pods)[0]
        assert read(driver.staging(id_) / "file") == data


def test_where_they_cannot_be_enforced_staging_and_check_say_so(rig):
    group, driver = rig.serve(12)
    assert finding(driver)["level"] == "ok"
    id_ = driver.create("v", EXTENT, parameters=CEILINGS).volume_id
    with refused(Code.FAILED_PRECONDITION, "cannot be enforced", "has no cgroup 'kubepods.slice'"):
        driver.stage(id_)
    assert not rig.mounts()
    assert finding(driver, status=1)["level"] == "error"
    with cgroups.made("outer") as outer:
        (outer / "inner").mkdir()
        assert "subtree_control" in finding(driver, "--io-cgroup=/outer/inner", status=1)["message"]
        (outer / "inner").rmdir()
        driver.stop()
        driver = rig.driver({"main": class_on(group)}, options=["--io-cgroup", str(outer)])
        number = driver.stage(id_).stat().st_dev
        assert rules(outer) == [rule_for(number)]
    driver.options = ["--io-cgroup=off"]
    driver.restart().stage(id_)
    assert "cannot be enforced" in driver.log


def test_they_are_checked_and_belong_to_the_volume(rig):
    _, driver = rig.serve(12)
    total = driver.figures()[0]
    assert driver.call("GetCapacity", parameters=CEILINGS).available_capacity == total
    volume = driver.create("v", EXTENT, parameters=CEILINGS)
    assert driver.create("v", EXTENT, parameters=CEILINGS | {"readBPS": "2048Ki"}) == volume
    with refused(Code.ALREADY_EXISTS, "other ceilings"):
        driver.create("v", EXTENT)
    for name, value, words in (
        ("readIOPS", "1", "from 2"),
        ("writeIOPS", "1k", "whole number"),
        ("readBPS", "100", "unit missing"),
        ("writeBPS", "10MB", "could mean"),
        ("writeBPS", "1 wiops=max", "not a size"),
    ):
        with refused(Code.INVALID_ARGUMENT, name, words):
            driver.create("w", EXTENT, parameters={name: value})
        with refused(Code.INVALID_ARGUMENT, name):
            driver.call("GetCapacity", parameters={name: value})
    # A copy has those of its own request.
    driver.stage(driver.create("copy", 0, source=volume.volume_id).volume_id)
