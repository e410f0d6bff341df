"""LVM is killed between the two commits with which it gives an array a new leg."""

import pytest

from tests.lab.commands import headroom
from tests.lab.disks import lvs, used_disk_of
from tests.lab.driver import eventually, patiently
from tests.lab.faults import Fault, Injector
from tests.lab.legs import check_when_healthy
from tests.lab.mishaps import disks_of
from tests.lab.rig import class_on
from tests.lab.upkeep import assert_tidy, await_no_order
from tests.pools import EXTENT, MIB, MIRROR, THIN, striped

LAYOUTS = {
    "raid1": (MIRROR, 2),
    "raid5": (striped("raid5", 2), 3),
    "pool": (THIN | {"backing": MIRROR}, 2),
}


@pytest.mark.long
@pytest.mark.parametrize("reboots", [False, True], ids=["kill", "power-cut"])
@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_repair_that_was_cut_off_leaves_a_leg_that_can_stand_in(rig, kind, reboots):
    (layout, legs), thin = LAYOUTS[kind], kind == "pool"
    group = rig.group(*[12] * legs, noisy=True)
    driver = rig.driver({"main": class_on(group, layout, **{"share": "60%"} if thin else {})})
    eventually(lambda: driver.figures()[1])
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    tenant = rig.tenant(driver.stage(id_, "block") / "headroom-device", MIB)
    check_when_healthy(driver, id_, thin)
    array = "pool_tdata" if thin else id_.partition(".")[0]
    # The new leg takes the first place, under a name that sorts last.
    (old,), (other,) = (disks_of(group, f"{array}_rimage_{leg}") for leg in (0, 1))
    new, injector = used_disk_of(12), Injector(rig.directory / "faults")
    driver.environment = injector.environment
    driver.restart()
    injector.arm(Fault("cut-1", 1, "shell lvconvert"))
    old.fail()
    headroom(driver, "replace", "missing", new.path, "--apply", "--no-wait")
    eventually(lambda: not driver.running)
    if reboots:
        rig.power_off()
    driver.environment = {}
    driver.start()
    await_no_order(group)
    patiently(lambda: driver.stage(id_, "block"))
    check_when_healthy(driver, id_, thin)
    tenant.start().check()
    assert_tidy(group)
    assert "completing the repair" in driver.log
    assert not [row for row in lvs("--all", group.name) if f"_rimage_{legs}" in row["lv_name"]]

    rig.reboot(driver, other.fail)
    driver.stage(id_, "block")
    tenant.start().check()
