"""How closely background work keeps to `backgroundRate`, by the kernel's counts for each disk. In the lab."""

import time

from tests.lab.commands import headroom
from tests.lab.disks import disk_of
from tests.lab.driver import eventually
from tests.lab.mishaps import await_healthy
from tests.lab.rig import Rig, class_on
from tests.pools import EXTENT, MIB, MIRROR

RATE = 8 * MIB
SIZE = 320 * MIB
EXTENTS = 4 * SIZE // EXTENT
SETTLE_SECONDS, SECONDS = 4, 20


def measure(what, begin):
    with Rig() as rig:
        group, driver = rig.serve(EXTENTS, EXTENTS, layout=MIRROR)
        ids = [driver.create(name, SIZE, "block").volume_id for name in "ab"]
        await_healthy(driver, *ids)
        driver.groups = {group.name: {"backgroundRate": RATE}}
        driver.restart({"main": class_on(group, MIRROR)})
        eventually(lambda: driver.figures()[1])
        begin(group, driver, ids)
        time.sleep(SETTLE_SECONDS)
        before, started = [disk.counts() for disk in group.disks], time.monotonic()
        time.sleep(SECONDS)
        after, seconds = [disk.counts() for disk in group.disks], time.monotonic() - started
        most = max(
            new - old for pair in zip(before, after, strict=True) for old, new in zip(*pair, strict=True)
        )
        print(f"{what}: {most / seconds / RATE:.2f} of the rate", flush=True)


def wipe(group, driver, ids):
    driver.delete(ids[1])


def syncs(group, driver, ids):
    """Not raw volumes, which are zeroed before the create returns, and then have nothing to sync."""
    for name in "cd":
        driver.create(name, SIZE - 8 * EXTENT, "ext4")


def scrub(group, driver, ids):
    headroom(driver, "scrub", ids[0], "--no-wait")


def move(group, driver, ids):
    group.disks.append(disk_of(EXTENTS))
    headroom(driver, "replace", group.disks[0].path, group.disks[-1].path, "--apply", "--no-wait")


def rebuild(group, driver, ids):
    group.disks[0].fail()
    move(group, driver, ids)


def together(*arguments):
    for each in (scrub, syncs, wipe):
        each(*arguments)


if __name__ == "__main__":
    for name, each in {
        "a wipe": wipe,
        "two first syncs": syncs,
        "a rebuild": rebuild,
        "a move": move,
        "a scrub": scrub,
        "a scrub, two first syncs and a wipe": together,
    }.items():
        measure(name, each)
