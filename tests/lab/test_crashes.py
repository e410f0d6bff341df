"""Kill the driver before and after each program of each changing call, and make each fail once.

A command for an lvm shell counts as a program. The shell itself is also killed before and after each, and
hung at a scenario's last. A command is also cut off at each of its commits, with and without a reboot.

A scenario runs once without a fault, which finds its programs, and then once for every fault that `to_try`
picks.
"""

import os
from collections import Counter

import pytest

from csi_driver.host import luks
from tests.lab.crash_world import World
from tests.lab.driver import patiently
from tests.lab.faults import READS, SHELL_MODES, THOROUGH, to_try
from tests.lab.rig import SECRETS, checksum, device_of, fs_bytes, write
from tests.pools import EXTENT, MIB

SECRET = b"a tenant's secret"


def create(world):
    volume = world.made(lambda: world.driver.create("new", 6 * EXTENT))
    assert volume.capacity_bytes == 6 * EXTENT
    world.remove(volume.volume_id)


def delete(world):
    id_ = patiently(lambda: world.driver.create("new", 2 * EXTENT, "block")).volume_id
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
    id_ = world.driver.create("new", EXTENT).volume_id
    path = world.driver.stage(id_)
    world.attempt(lambda: world.driver.unstage(id_))
    assert str(path) not in world.rig.mounts()
    world.remove(id_)


def attach_raw_read_only(world):
    driver = world.driver
    id_ = patiently(lambda: driver.create("new", EXTENT, "block")).volume_id

    def call():
        driver.stage(id_, "block")
        return driver.publish(id_, "block", readonly=True)

    assert checksum(world.made(call)) == checksum(driver.staging(id_) / "headroom-device")
    driver.detach(id_)
    world.remove(id_)


def detach_raw_read_only(world):
    driver = world.driver
    id_ = patiently(lambda: driver.create("new", EXTENT, "block")).volume_id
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
    world.move_in(id_)
    assert world.made(lambda: world.driver.expand(id_, 6 * EXTENT)) == 6 * EXTENT
    world.move_out(id_)
    assert ((path / "file").read_bytes(), fs_bytes(path) > 4 * EXTENT) == (b"kept", True)
    world.driver.unstage(id_)
    world.remove(id_)


def snapshot(world):
    answers = world.attempt(lambda: world.driver.snapshot("new", world.source, wait=False))
    # The disks show that the copy is ready a moment before the driver's command returns.
    last = world.driver.snapshot("new", world.source)
    for each in answers:
        assert (each.snapshot_id, each.creation_time) == (last.snapshot_id, last.creation_time)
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
    source, between = world.kept_snapshot
    id_ = world.made(lambda: world.driver.create("new", 2 * EXTENT, source=source)).volume_id
    world.check_copy(id_, between)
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
    play(World(rig, kind), scenario, record_count)


@pytest.mark.long
@pytest.mark.skipif(THOROUGH, reason="every scenario then meets them all")
def test_a_create_meets_each_kind_of_fault(rig, record_count):
    kinds = [[kind] for kind in (*SHELL_MODES, "cut", "power-cut")]
    play(World(rig, "mirror"), create, record_count, kinds)


def play(world, scenario, record_count, kinds=(None,)):
    scenario(world)
    volumes, mounts, devices = world.state()
    faults, counts = [fault for each in kinds for fault in to_try(world.found, each)], Counter()
    for world.fault in faults:
        print(world.fault)
        # Extents that the last round has wiped would spare the driver some steps.
        if not world.thin:
            world.group.soil_the_free_space()
        scenario(world)
        *now, devices_now = world.state()
        # A reboot leaves inactive what nobody uses.
        assert (now, devices_now - devices) == ([volumes, mounts], set())
        # The scrub that follows a growth suspends the array too, and may begin long after the call.
        is_a_scrub_s = scenario is expand and world.fault.command == "dmsetup suspend" and world.fault.nth > 1
        assert world.injector.fired or world.fault.command in READS or is_a_scrub_s
        counts[world.fault.kind if world.injector.fired else "not reached"] += 1
    world.lose_a_disk()
    for what, count in counts.items():
        record_count(f"faults, {what}", count)
