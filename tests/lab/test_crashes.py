"""Kill the driver before and after each program of each changing call, and make each fail once.

A command for an lvm shell counts as a program. The shell itself is also killed before and after each, and
hung at a scenario's last.

A scenario runs once without a fault, which finds its programs, and then once for every fault that `to_try`
picks.
"""

import functools
import os
from collections import Counter

import grpc
import pytest

from csi_driver.host import luks
from tests.lab.disks import lvs, mapped_devices, run
from tests.lab.driver import eventually
from tests.lab.faults import PATIENCE, READS, Injector, to_try
from tests.lab.rig import SECRETS, checksum, class_on, device_of, fs_bytes, noise, write
from tests.pools import EXTENT, MIB, MIRROR, THIN

SLOTS = 4
SECRET = b"a tenant's secret"


class World:
    def __init__(self, rig, kind):
        self.rig, self.injector, self.fault = rig, Injector(rig.directory / "faults"), None
        self.thin, self.encrypted = kind == "thin", kind == "encrypted"
        if self.encrypted:
            self.group = rig.group(20, 20)
            settings = class_on(self.group, MIRROR, maxVolumes=SLOTS, encrypted=True)
        elif self.thin:
            self.group = rig.group(70)
            settings = class_on(self.group, THIN | {"size": "240Mi", "overprovision": 8}, maxVolumes=SLOTS)
        else:
            # Whatever is over 5 extents spans two disks in each leg, and so is built in steps.
            self.group = rig.group(*[6] * 4)
            settings = class_on(self.group, MIRROR, maxVolumes=SLOTS)
        self.driver = rig.driver({"main": settings}, environment=self.injector.environment, options=PATIENCE)
        self.driver.secrets = SECRETS if self.encrypted else {}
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
        device = device_of(self.group, id_)
        if self.encrypted:
            run("cryptsetup", "open", device, "copy", input=f"{SECRETS['passphrase']}\n")
            device = "/dev/mapper/copy"
            run("e2fsck", "-p", "-E", "journal_only", device)
        assert run("debugfs", "-R", "cat /file", device).encode() == self.data
        if self.encrypted:
            run("cryptsetup", "close", "copy")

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


def change_the_passphrase(world):
    driver = world.driver
    id_ = driver.create("new", EXTENT).volume_id
    write(driver.stage(id_) / "file", b"kept")
    driver.unstage(id_)
    driver.secrets = {"passphrase": "the second", "previousPassphrase": SECRETS["passphrase"]}
    world.made(lambda: driver.stage(id_))
    driver.unstage(id_)
    assert len(luks.read_header(device_of(world.group, id_)).slots) == 1
    driver.secrets = {"passphrase": "the second"}
    assert (driver.stage(id_) / "file").read_bytes() == b"kept"
    driver.unstage(id_)
    driver.secrets = SECRETS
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

    assert checksum(world.made(call)) == checksum(driver.staging(id_) / "headroom-device")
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


ON_BOTH = [create, delete, expand, snapshot, clone]
ON_A_MIRROR = [*ON_BOTH, restore, delete_a_snapshot, stage, publish, unpublish, unstage]
ON_A_MIRROR += [attach_raw_read_only, detach_raw_read_only]
SCENARIOS = {
    "mirror": ON_A_MIRROR,
    "thin": [*ON_BOTH, stage_a_larger_copy],
    "encrypted": [stage, change_the_passphrase, expand, unstage, snapshot, clone, attach_raw_read_only],
}


@pytest.mark.parametrize(
    ("scenario", "kind"),
    [
        pytest.param(each, kind, id=f"{kind}-{each.__name__}")
        for kind in SCENARIOS
        for each in SCENARIOS[kind]
    ],
)
@pytest.mark.long
def test_the_retry_ends_as_if_nothing_had_happened(rig, scenario, kind, record_count):
    world = World(rig, kind)
    scenario(world)
    before = world.state()
    faults, counts = to_try(world.found, of_the_shell=(scenario, kind) == (create, "mirror")), Counter()
    for world.fault in faults:
        print(world.fault)
        scenario(world)
        assert world.state() == before
        assert world.injector.fired or world.fault.command in READS
        counts[world.fault.mode if world.injector.fired else "not reached"] += 1
    for what, count in counts.items():
        record_count(f"faults, {what}", count)
