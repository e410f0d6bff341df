"""The released versions beside today's. `make clients` unpacks their source."""

import os
import subprocess

import pytest

from csi_driver import VERSION
from tests.lab.disks import disk_of, dmsetup
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import await_healthy, has_data, with_data
from tests.lab.rig import checksum, class_on, device_of
from tests.lab.setting import CACHE
from tests.lab.slow_moves import slow_down
from tests.lab.test_formats import restore_encrypted
from tests.lab.test_moving import Writer, filled, meanwhile
from tests.lab.upkeep import assert_tidy, await_no_order, members
from tests.pools import EXTENT, LINEAR, MIRROR, THIN, striped

LAYOUTS = {
    "linear": (LINEAR, 1),
    "raid1": (MIRROR, 2),
    "raid5": (striped("raid5", 2), 3),
    "thin": (THIN | {"size": "24Mi"}, 1),
}


def launch(driver, commit):
    driver.environment = {"PYTHONPATH": str(CACHE / f"source-{commit}")}
    driver.launch()
    assert driver.call("GetPluginInfo").vendor_version != VERSION


def test_the_released_version_refuses_format_2(rig):
    group, used, blank = restore_encrypted()
    before = [checksum(device_of(group, each)) for each in (used, blank)]
    driver = rig.driver({"linear": class_on(group)}, start=False)
    launch(driver, "0c932c3")
    for id_ in (used, blank):
        for call in (driver.stage, driver.delete):
            with refused(Code.FAILED_PRECONDITION, "format 2"):
                call(id_)
    assert [checksum(device_of(group, each)) for each in (used, blank)] == before


@pytest.mark.long
@pytest.mark.parametrize(("layout", "legs"), LAYOUTS.values(), ids=LAYOUTS)
def test_an_upgrade_in_the_middle_of_a_replacement(rig, layout, legs):
    group, new = rig.group(*[12] * legs), disk_of(12)
    driver, old = rig.driver({"main": class_on(group, layout)}, start=False), group.disks[0]
    launch(driver, "01c1838")
    eventually(lambda: driver.figures()[1])
    files = with_data(driver, "files", 2 * EXTENT)
    id_, device, contents = filled(driver, 2 * EXTENT)
    before, writer = driver.figures(), Writer(contents)
    slow_down(new, 300)
    with meanwhile(device, writer):
        command = [
            "headroom",
            "replace",
            old.path,
            new.path,
            "--apply",
            "--no-wait",
            "--config",
            driver.config,
        ]
        subprocess.run(command, env=os.environ | driver.environment, check=True)
        eventually(lambda: "pvmove" in dmsetup("ls"))
        driver.environment = {}
        driver.restart()
        new.recover()
        await_no_order(group)
    assert (writer.refused, old.path in members(group), driver.figures()) == ({}, False, before)
    await_healthy(driver, id_, files)
    assert_tidy(group)
    rig.reboot(driver, lambda: [disk.fail() for disk in group.disks[:2]])
    assert has_data(driver, files)
    writer.check(driver.stage(id_, "block") / "headroom-device")
