"""The crash harness for the thin pools that the driver makes and grows."""

from collections import Counter

import grpc
import pytest

from tests.lab.commands import as_json
from tests.lab.contents import read
from tests.lab.disks import dmsetup, lvs, run
from tests.lab.driver import eventually, patiently
from tests.lab.faults import PATIENCE, READS, Injector, to_try
from tests.lab.legs import check_when_healthy
from tests.lab.mishaps import SECRET
from tests.lab.rig import class_on, write
from tests.lab.test_own_pools import thorough
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN, striped


class PoolWorld:
    """A pool in a share is made and grown by the reconciler, with no call. So the driver
    is started with the faults armed."""

    def __init__(self, rig, backing, legs):
        self.injector, self.fault = Injector(rig.directory / "faults"), None
        # Each leg spans two disks, and so is built in steps.
        self.group = rig.group(*[10] * 2 * legs, noisy=True)
        self.rig, self.backing, self.id, self.tenant = rig, backing, None, None
        self.driver = rig.driver({"main": {}}, False, environment=self.injector.environment, options=PATIENCE)

    def settle(self, share, fault, **thin):
        """Start the driver with this share, and again if it is killed. Returns the pool's total."""
        layout = THIN | {"backing": self.backing} | thin
        self.driver.stop()
        self.driver.configure(
            {
                "main": class_on(self.group, layout, share=f"{share}%"),
                "plain": class_on(self.group, share="10%"),
            }
        )
        self.injector.arm(fault)
        self._power_is_due = bool(fault) and fault.kind == "power-cut"
        self._starts = 0
        eventually(lambda: self._is_settled() and self._is_past(fault))
        self.injector.disarm()
        self.found = [each for each in self.injector.faults_in_trace() if each.command not in READS]
        if self.tenant and not self.rig.mounts():
            self.stage()
            self.tenant.start()
        self.group.check_legs_apart()
        others = {name for name in self.group.volumes() if not name.startswith("vol_")} - {"pool"}
        if others:  # LVM's unfinished spare has no tag, so the driver names it and leaves it.
            assert (others, fault.command) == ({"lvol0"}, "shell lvconvert")
            assert "lvol0 seems to be a spare" in self.driver.log
        return self.driver.figures()[0]

    def stage(self):
        return patiently(lambda: self.driver.stage(self.id, "block")) / "headroom-device"

    def move_in(self):
        """A volume in the pool, with a secret behind what its tenant writes."""
        self.id = patiently(lambda: self.driver.create("v", EXTENT, "block")).volume_id
        write(self.stage(), bytes(EXTENT))
        self.tenant = self.rig.tenant(self.stage(), MIB)
        write(self.tenant.path, SECRET, MIB)

    def check_the_data(self):
        self.tenant.check()
        assert read(self.tenant.path).startswith(SECRET, MIB)

    def check_the_pool(self):
        if not self.tenant:
            self.move_in()
        if self.backing != LINEAR:
            check_when_healthy(self.driver, self.id, thin=True)
        self.check_the_data()

    def _is_settled(self):
        if self._power_is_due and self.injector.fired and not self.driver.running:
            self._power_is_due = False
            self.rig.power_off()
        try:
            if not self.driver.running:
                # With no driver, this shows the neighbour as the crash has left it.
                self._check_neighbour()
                self._starts += 1
                self.driver.start()
            self.driver.figures()
        except (AssertionError, grpc.RpcError):
            assert self.injector.fired, self.driver.log
            eventually(lambda: not self.driver.running)
            return False
        main = self._check_neighbour()
        if not main["total"] or "yet to" in (main["note"] or "") or self.injector.hanging:
            return False
        # That is the last step of making a pool on RAID.
        (pool,) = lvs(f"{self.group.name}/pool", fields="lv_autoactivation")
        return self.backing == LINEAR or not pool["lv_autoactivation"]

    def _is_past(self, fault):
        """The disks can show the work as done just before the driver is killed."""
        return not fault or (self.injector.fired and (self._starts > 1 or not fault.kills))

    def _check_neighbour(self):
        main, plain = as_json(self.driver, "capacity")
        if (plain["total"], plain["available"]) != (len(self.group.disks) * EXTENT,) * 2:
            pytest.fail(f"the neighbour's figures have moved: {plain}")
        return main

    def sizes(self):
        rows = lvs("--all", self.group.name, fields="lv_name,lv_size")
        names = (row["lv_name"].strip("[]").removesuffix("_pmspare") for row in rows)
        sizes = zip(names, (row["lv_size"] for row in rows), strict=True)
        return sorted((name, size) for name, size in sizes if not name.startswith("vol_"))

    def clear(self):
        """The disks are as at first. Extents that had been zeroed would spare the driver some steps."""
        self.rig.power_off()
        self.id = self.tenant = None
        self.rig.clear_records()
        run("lvm", "vgcreate", self.group.name, *(disk.fill_with_noise().path for disk in self.group.disks))


def make_a_pool(world):
    total = world.settle(50, world.fault)
    world.check_the_pool()
    return total


def grow_a_pool(world):
    world.settle(50, None)
    world.move_in()
    # An empty pool's own tables fill a tenth of its metadata, so that grows too. The volume fills enough
    # of its data for it to spread to the disks that it has not needed yet.
    total = world.settle(90, world.fault, threshold=12)
    pool = dmsetup("table", f"{world.group.name.replace('-', '--')}-pool-tpool")
    assert int(pool.split()[1]) * 512 == total
    world.check_the_pool()
    return total


@pytest.mark.long
@pytest.mark.parametrize(
    ("scenario", "backing", "legs"),
    [
        pytest.param(make_a_pool, MIRROR, 2, id="make-mirror"),
        pytest.param(grow_a_pool, LINEAR, 1, id="grow-linear"),
        pytest.param(make_a_pool, LINEAR, 1, id="make-linear", marks=thorough),
        pytest.param(grow_a_pool, MIRROR, 2, id="grow-mirror"),
        pytest.param(grow_a_pool, striped("raid5", 2), 3, id="grow-raid5"),
    ],
)
def test_a_pool_ends_as_if_nothing_had_happened(rig, scenario, backing, legs, record_count):
    world = PoolWorld(rig, backing, legs)
    before = scenario(world), world.sizes()
    faults, counts = to_try(world.found), Counter()
    for world.fault in faults:
        print(world.fault)
        world.clear()
        assert (scenario(world), world.sizes()) == before
        assert world.injector.fired
        counts[world.fault.kind] += 1
    if backing != LINEAR:
        world.group.disks[0].fail()
        world.check_the_data()
    for what, count in counts.items():
        record_count(f"faults, {what}", count)
