"""Ceilings on a volume's I/O. How closely they are met is for tests/bench/ceilings.py."""

import contextlib
import os
import subprocess

import pytest

from tests.lab import cgroups
from tests.lab.commands import as_json
from tests.lab.disks import run
from tests.lab.driver import Code, eventually, refused
from tests.lab.rig import class_on, device_of
from tests.pools import EXTENT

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
        slow = driver.create("slow", EXTENT, "block", parameters={"readIOPS": "1"}).volume_id
        free = driver.create("free", EXTENT, "block").volume_id
        held = [driver.attach(slow, "block"), driver.publish(slow, "block", pod="reader", readonly=True)]

        def reads(device):
            return *cgroups.inside(pod), "dd", f"if={device}", "of=/dev/null", "bs=8k", "iflag=direct"

        # At their ceiling they would take eight minutes.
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
        ("readIOPS", "0", "from 1"),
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
