"""The crash harness for the thin pools that the driver makes and grows."""

from collections import Counter

import grpc
import pytest

from tests.lab.commands import as_json
from tests.lab.disks import dmsetup, lvs, run
from tests.lab.driver import eventually
from tests.lab.faults import PATIENCE, READS, Injector, to_try
from tests.lab.mishaps import SECRET
from tests.lab.rig import class_on, device_of, write
from tests.lab.test_own_pools import thorough
from tests.pools import EXTENT, LINEAR, MIRROR, THIN


class PoolWorld:
    """A pool in a share is made and grown by the reconciler, with no call. So the driver
    is started with the faults armed."""

    def __init__(self, rig, backing, legs):
        self.injector, self.fault = Injector(rig.directory / "faults"), None
        # Each leg spans two disks, and so is built in steps.
        self.group = rig.group(*[10] * 2 * legs)
        self.backing = backing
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
        eventually(self._is_settled)
        self.injector.disarm()
        self.found = [each for each in self.injector.faults_in_trace() if each.command not in READS]
        self.group.check_legs_apart()
        assert {name for name in self.group.volumes() if not name.startswith("vol_")} == {"pool"}
        return self.driver.figures()[0]

    def _is_settled(self):
        try:
            if not self.driver.running:
                # With no driver, this shows the neighbour as the crash has left it.
                self._check_neighbour()
                self.driver.start()
            self.driver.figures()
        except (AssertionError, grpc.RpcError):
            assert self.injector.fired, self.driver.log
            eventually(lambda: not self.driver.running)
            return False
        main = self._check_neighbour()
        return main["total"] and "yet to" not in (main["note"] or "") and not self.injector.hanging

    def _check_neighbour(self):
        main, plain = as_json(self.driver, "capacity")
        if (plain["total"], plain["available"]) != (len(self.group.disks) * EXTENT,) * 2:
            pytest.fail(f"the neighbour's figures have moved: {plain}")
        return main

    def sizes(self):
        rows = lvs("--all", self.group.name, fields="lv_name,lv_size")
        return sorted(
            (row["lv_name"], row["lv_size"]) for row in rows if not row["lv_name"].startswith("vol_")
        )

    def clear(self):
        self.driver.stop()
        run("lvm", "lvremove", "--yes", "--force", self.group.name)
        if tags := run("lvm", "vgs", "--noheadings", "-o", "vg_tags", self.group.name).strip():
            run("lvm", "vgchange", *(f"--deltag={tag}" for tag in tags.split(",")), self.group.name)


def make_a_pool(world):
    return world.settle(50, world.fault)


def grow_a_pool(world):
    world.settle(50, None)
    id_ = world.driver.create("v", EXTENT, "block").volume_id
    device = device_of(world.group, id_)
    write(device, SECRET)
    # An empty pool's own tables fill a tenth of its metadata, so that grows too.
    total = world.settle(90, world.fault, threshold=12)
    pool = dmsetup("table", f"{world.group.name.replace('-', '--')}-pool-tpool")
    assert int(pool.split()[1]) * 512 == total
    assert device.read_bytes().startswith(SECRET)
    return total


@pytest.mark.long
@pytest.mark.parametrize(
    ("scenario", "backing", "legs"),
    [
        pytest.param(make_a_pool, MIRROR, 2, id="make-mirror"),
        pytest.param(grow_a_pool, LINEAR, 1, id="grow-linear"),
        pytest.param(make_a_pool, LINEAR, 1, id="make-linear", marks=thorough),
        pytest.param(grow_a_pool, MIRROR, 2, id="grow-mirror", marks=thorough),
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
        counts[world.fault.mode] += 1
    for what, count in counts.items():
        record_count(f"faults, {what}", count)
