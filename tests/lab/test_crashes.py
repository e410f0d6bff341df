"""Kill the driver before and after each program of each changing call, and make each fail once.

A command for an lvm shell counts as a program. The shell itself is also killed before and after each, and
hung at a scenario's last.

A scenario runs once without a fault, which finds its programs, and then once for every fault. A program that
only reads changes nothing, so the kill after it also stands for the kill before it. Without
HEADROOM_THOROUGH only a sample is tried: a kill after every third program that changes something, and for
the first scenario each fault of the shell at its first command.
"""

import functools
import os
from collections import Counter

import grpc
import pytest

from tests.lab.commands import as_json
from tests.lab.disks import dmsetup, lvs, mapped_devices, run
from tests.lab.driver import eventually
from tests.lab.faults import SHELL_MODES, Injector
from tests.lab.rig import checksum, class_on, device_of, fs_bytes, noise, write
from tests.lab.test_own_pools import thorough
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN

SLOTS = 4
# How many of these run varies: a shell or a report may be there already, and background work needs some.
READS = ("lvm fullreport", "lvm lvmconfig", "shell formats")
PATIENCE = ["--command-timeout", "15"]
SECRET = b"a tenant's secret"


class World:
    def __init__(self, rig, thin):
        self.rig, self.injector, self.fault = rig, Injector(rig.directory / "faults"), None
        self.thin = thin
        if thin:
            self.group = rig.group(70)
            settings = class_on(self.group, THIN | {"size": "240Mi", "overprovision": 8}, maxVolumes=SLOTS)
        else:
            # Whatever is over 5 extents spans two disks in each leg, and so is built in steps.
            self.group = rig.group(*[6] * 4)
            settings = class_on(self.group, MIRROR, maxVolumes=SLOTS)
        self.driver = rig.driver({"main": settings}, environment=self.injector.environment, options=PATIENCE)
        self.source = self.driver.create("source", EXTENT).volume_id
        self.data = write(self.driver.attach(self.source) / "file", noise(MIB // 4).hex().encode())
        self.total = self.driver.figures()[0]

    def attempt(self, call):
        """Make the call under the fault, and retry as an orchestrator would until all work is done."""
        self.injector.arm(self.fault)
        result = self._persist(call)
        eventually(self._is_quiet)
        self.injector.disarm()
        self.found = self.injector.faults_in_trace()
        again = self._persist(call)
        self._check_ledger()
        return result, again

    def _persist(self, call):
        errors = []
        while len(errors) < 3:
            self._revive()
            try:
                return call()
            except grpc.RpcError as error:
                errors.append(error.details())
                assert self.injector.fired, errors
                if self.fault.mode.startswith("kill"):
                    eventually(lambda: not self.driver.running)
        raise AssertionError(errors)

    def _revive(self):
        if not self.driver.running:
            self.driver.start()

    def _is_quiet(self):
        self._revive()
        # The disks show a hung command's work before the driver can know that it has ended.
        hung = self.injector.hanging
        rows = [row for row in lvs(self.group.name, fields="lv_name,lv_tags") if row["lv_name"] != "pool"]
        if hung or self.injector.hanging:
            return False
        return all("state=ready" in row["lv_tags"] and not row["lv_name"].startswith("tmp") for row in rows)

    def _check_ledger(self):
        def look():
            sizes = [volume.capacity_bytes for volume in self.driver.volumes().values()]
            sizes += [snapshot.size_bytes for snapshot in self.driver.snapshots().values()]
            return sizes, self.driver.figures()

        sizes, figures = self._persist(look)
        assert figures == (self.total, self.total - sum(sizes) if len(sizes) < SLOTS else 0)
        assert len(self.group.volumes() - {"pool"}) == len(sizes)
        self.group.check_legs_apart()

    def made(self, call):
        first, again = self.attempt(call)
        assert first == again
        return first

    def remove(self, *ids):
        for id_ in ids:
            self.driver.delete(id_)
        eventually(self._is_quiet)

    def state(self):
        assert (self.driver.target(self.source) / "file").read_bytes() == self.data
        return self.group.volumes(), self.rig.mounts(), mapped_devices()

    def check_copy(self, id_):
        assert run("debugfs", "-R", "cat /file", device_of(self.group, id_)).encode() == self.data

    @functools.cached_property
    def kept_snapshot(self):
        return self.driver.snapshot("kept", self.source).snapshot_id


def create(world):
    volume = world.made(lambda: world.driver.create("new", 6 * EXTENT))
    assert volume.capacity_bytes == 6 * EXTENT
    world.remove(volume.volume_id)


def delete(world):
    id_ = world.driver.create("new", 2 * EXTENT, "block").volume_id
    write(device_of(world.group, id_), SECRET, 2 * EXTENT - 512)
    world.attempt(lambda: world.driver.delete(id_))
    assert id_ not in world.driver.volumes()
    if not world.thin:  # A thin pool zeroes blocks when it next hands them out.
        assert not any(disk.holds(SECRET) for disk in world.group.disks)


def stage(world):
    id_ = world.driver.create("new", EXTENT).volume_id
    write(world.made(lambda: world.driver.stage(id_)) / "file", b"kept")
    world.driver.unstage(id_)
    assert (world.driver.stage(id_) / "file").read_bytes() == b"kept"
    world.driver.unstage(id_)
    world.remove(id_)


def stage_a_larger_copy(world, kind="btrfs", size=256 * MIB):
    driver = world.driver
    source = driver.create("other source", size, kind).volume_id
    write(driver.stage(source, kind) / "file", b"kept")
    id_ = driver.create("new", 2 * size, kind, source=source).volume_id
    path = world.made(lambda: driver.stage(id_, kind))
    assert ((path / "file").read_bytes(), fs_bytes(path) > size) == (b"kept", True)
    for each in (id_, source):
        driver.unstage(each)
    world.remove(id_, source)


def publish(world):
    path = world.made(lambda: world.driver.publish(world.source, pod="new", readonly=True))
    assert os.statvfs(path).f_flag & os.ST_RDONLY
    assert (path / "file").read_bytes() == world.data
    world.driver.unpublish(world.source, "new")


def unpublish(world):
    path = world.driver.publish(world.source, pod="new")
    world.attempt(lambda: world.driver.unpublish(world.source, "new"))
    assert not path.exists()


def unstage(world):
    world.driver.unpublish(world.source)
    world.attempt(lambda: world.driver.unstage(world.source))
    assert not world.rig.mounts()
    world.driver.attach(world.source)


def attach_raw_read_only(world):
    driver = world.driver
    id_ = driver.create("new", EXTENT, "block").volume_id

    def call():
        driver.stage(id_, "block")
        return driver.publish(id_, "block", readonly=True)

    assert checksum(world.made(call)) == checksum(device_of(world.group, id_))
    driver.detach(id_)
    world.remove(id_)


def detach_raw_read_only(world):
    driver = world.driver
    id_ = driver.create("new", EXTENT, "block").volume_id
    driver.stage(id_, "block")
    target = driver.publish(id_, "block", readonly=True)
    world.attempt(lambda: driver.detach(id_))
    assert not target.exists()
    assert not list(driver.staging(id_).iterdir())
    world.remove(id_)


def expand(world):
    id_ = world.driver.create("new", EXTENT).volume_id
    path = world.driver.stage(id_)
    write(path / "file", b"kept")
    assert world.made(lambda: world.driver.expand(id_, 6 * EXTENT)) == 6 * EXTENT
    assert ((path / "file").read_bytes(), fs_bytes(path) > 4 * EXTENT) == (b"kept", True)
    world.driver.unstage(id_)
    world.remove(id_)


def snapshot(world):
    first, last = world.attempt(lambda: world.driver.snapshot("new", world.source, wait=False))
    assert (last.snapshot_id, last.creation_time, last.ready_to_use) == (
        first.snapshot_id,
        first.creation_time,
        True,
    )
    world.check_copy(last.snapshot_id)
    world.remove(last.snapshot_id)


def delete_a_snapshot(world):
    id_ = world.driver.snapshot("new", world.source).snapshot_id
    world.attempt(lambda: world.driver.delete(id_))
    assert not world.driver.snapshots()


def clone(world):
    id_ = world.made(lambda: world.driver.create("new", 2 * EXTENT, source=world.source)).volume_id
    world.check_copy(id_)
    world.remove(id_)


def restore(world):
    source = world.kept_snapshot
    id_ = world.made(lambda: world.driver.create("new", 2 * EXTENT, source=source)).volume_id
    world.check_copy(id_)
    world.remove(id_)


def to_try(found, of_the_shell=False):
    changes = [fault for fault in found if fault.command not in READS]
    faults = [fault for fault in found if fault in changes or fault.mode in ("kill-after", "fail")]
    hangs = [fault for fault in faults if fault.mode == "shell-hangs"]
    faults = [fault for fault in faults if fault not in hangs[:-1]]
    if not os.environ.get("HEADROOM_THOROUGH"):
        faults = [fault for fault in changes if fault.mode == "kill-after"][::-3]
        if of_the_shell:
            faults += [fault for fault in changes if fault.mode in SHELL_MODES][: len(SHELL_MODES)]
    assert faults
    return faults


ON_BOTH = [create, delete, expand, snapshot, clone]
ON_A_MIRROR = [*ON_BOTH, restore, delete_a_snapshot, stage, publish, unpublish, unstage]
ON_A_MIRROR += [attach_raw_read_only, detach_raw_read_only]
ON_THIN = [*ON_BOTH, stage_a_larger_copy]


@pytest.mark.parametrize(
    ("scenario", "thin"),
    [pytest.param(each, False, id=f"mirror-{each.__name__}") for each in ON_A_MIRROR]
    + [pytest.param(each, True, id=f"thin-{each.__name__}") for each in ON_THIN],
)
@pytest.mark.long
def test_the_retry_ends_as_if_nothing_had_happened(rig, scenario, thin, record_count):
    world = World(rig, thin)
    scenario(world)
    before = world.state()
    faults, counts = to_try(world.found, of_the_shell=(scenario, thin) == (create, False)), Counter()
    for world.fault in faults:
        print(world.fault)
        scenario(world)
        assert world.state() == before
        assert world.injector.fired or world.fault.command in READS
        counts[world.fault.mode if world.injector.fired else "not reached"] += 1
    for what, count in counts.items():
        record_count(f"faults, {what}", count)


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
