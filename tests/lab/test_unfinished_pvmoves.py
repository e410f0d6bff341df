"""Version 0.2 moved extents with pvmove. Its work goes on, at whichever commit it was cut off."""

import os
import subprocess

import pytest

from tests.lab.disks import run
from tests.lab.driver import eventually
from tests.lab.faults import cut_at
from tests.lab.mishaps import await_healthy
from tests.lab.rig import class_on
from tests.lab.test_moving import Writer, filled, meanwhile
from tests.lab.upkeep import assert_tidy, await_no_order, members
from tests.pools import EXTENT, LINEAR, MIRROR, THIN

LAYOUTS = {"linear": LINEAR, "raid1": MIRROR, "thin": THIN | {"size": "12Mi"}}


def cut_off_a_pvmove(group, old, new, commits):
    """With the tags and the command of that version."""
    uuid = run("lvm", "pvs", "--noheadings", "-o", "pv_uuid", old.path).strip()
    tags = f"--addtag=headroom.order:{uuid}=drain::{old.path}", f"--addtag=headroom.unwiped:{uuid}:0:8=-"
    run("lvm", "vgchange", *tags, group.name)
    flags = "--atomic", "--alloc=anywhere", "--interval=1", "--config=global{use_lvmpolld=0}"
    done = subprocess.run(
        ["lvm", "pvmove", *flags, f"{old.path}:1-1", f"{new.path}:0-0"], env=os.environ | cut_at(commits)
    )
    assert done.returncode == -9


@pytest.mark.long
@pytest.mark.parametrize("reboots", [False, True], ids=["kill", "reboot"])
@pytest.mark.parametrize("commits", [1, 2, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pvmove_of_the_last_release_is_brought_to_an_end(rig, layout, commits, reboots):
    group = rig.group(*[8] * (1 + (layout == "raid1")))
    driver = rig.driver({"main": class_on(group, LAYOUTS[layout])})
    eventually(lambda: driver.figures()[1])
    id_, device, contents = filled(driver, 2 * EXTENT)
    before, old, writer = driver.figures(), group.disks[0], Writer(contents)
    driver.stop()
    new = group.add_disk(8)
    if reboots:
        with meanwhile(device, writer):
            eventually(lambda: writer.acknowledged)
        cut_off_a_pvmove(group, old, new, commits)
        rig.reboot(driver)
        assert driver.figures()[0] == before[0]
        await_no_order(group)
    else:
        with meanwhile(device, writer):
            eventually(lambda: writer.acknowledged)
            cut_off_a_pvmove(group, old, new, commits)
            driver.start()
            await_no_order(group)
    assert (writer.refused, old.path in members(group), driver.figures()) == ({}, False, before)
    assert not [name for name in group.volumes() if "pvmove" in name]
    await_healthy(driver, id_)
    assert_tidy(group)
    rig.reboot(driver, lambda: [disk.fail() for disk in group.disks[:-1]])
    writer.check(driver.stage(id_, "block") / "headroom-device")
