"""What a thick copy writes, and how fast it is beside `dd`. In the lab."""

import argparse
import re
import statistics
import time
from pathlib import Path

from tests.bench import node
from tests.lab.disks import run
from tests.lab.driver import eventually
from tests.lab.rig import Rig, device_of, lv_of, noise, write
from tests.pools import EXTENT, GIB, MIB

ROUNDS = 3
FULL_BYTES = 4 * GIB
SPARSE_BYTES = 4 * GIB


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def job_seconds(driver, id_):
    # Reading the log asks nothing of the driver.
    return float(eventually(lambda: re.search(rf"copy of {id_} ended after (\S+)", driver.log), 900)[1])


def written():
    """A volume with files of 5% of its size, in a class that wipes."""
    for kind in ("ext4", "xfs"):
        with Rig() as rig:
            group, driver = rig.serve(4 * SPARSE_BYTES // EXTENT, wipe="zero")
            source = driver.create("source", SPARSE_BYTES, kind).volume_id
            target = driver.attach(source, kind, flags=["noinit_itable"] * (kind == "ext4"))
            for number in range(50):
                (target / str(number)).mkdir()
                write(target / f"{number}/file", noise(SPARSE_BYTES // 1000, number))
            run("sync")
            counts = [group.disks[0].counts()]
            job_seconds(driver, driver.snapshot("snapshot", source, wait=False).snapshot_id)
            counts.append(group.disks[0].counts())
            driver.create("clone", 0, kind, source=source, timeout=900)
            counts.append(group.disks[0].counts())
        for what, before, after in zip(("snapshot", "clone"), counts, counts[1:], strict=False):
            read, wrote = ((new - old) / SPARSE_BYTES for old, new in zip(before, after, strict=True))
            print(f"a {what} of {kind} writes {wrote:.1%} of its size, and reads {read:.0%}", flush=True)


def rate():
    """From the call until the copy is ready, beside `dd` from the snapshot to the restored volume."""
    with Rig() as rig:
        # One disk, so that each round's volumes lie where the last round's did.
        group, driver = rig.serve((3 * FULL_BYTES + GIB) // EXTENT, wipe="zero")
        source = driver.create("source", FULL_BYTES, "block").volume_id
        device, block = driver.attach(source, "block"), noise(16 * MIB)
        for offset in range(0, FULL_BYTES, len(block)):
            write(device, block, offset)
        rounds = []
        for _ in range(1 + ROUNDS):
            started = time.perf_counter()
            snapshot = driver.snapshot("snapshot", source, wait=False).snapshot_id
            call = time.perf_counter() - started
            snapshotting = call + job_seconds(driver, snapshot)
            started = time.perf_counter()
            restored = driver.create("restored", 0, "block", source=snapshot, timeout=900).volume_id
            restoring = time.perf_counter() - started
            ends = f"if={device_of(group, snapshot)}", f"of={device_of(group, restored)}"
            dd = seconds(run, "dd", *ends, "bs=4M", "iflag=direct", "oflag=direct", "conv=fsync")
            rounds.append(
                (
                    FULL_BYTES / MIB / dd,
                    dd / restoring,
                    dd / snapshotting,
                    *bare_snapshot(group, source, restored, dd),
                )
            )
            for id_ in (restored, snapshot):
                run("lvm", "lvremove", "--yes", lv_of(group, id_))
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{driver.pid}/status").read_text())[1]) / 1024
    # The first round writes into holes of the lab's disk, where dd then does not.
    dd, restore, snapshot, by_hand, reading = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"dd {dd:.0f} MiB/s; as a part of that: a restore {restore:.0%}, a snapshot {snapshot:.0%}")
    print(f"lvcreate --snapshot, dd and lvremove {by_hand:.0%}, of which dd alone {reading:.0%}")
    print(f"the driver's peak memory: {peak:.0f} MiB", flush=True)


def bare_snapshot(group, source, target, dd):
    """The same by hand, with no wipe: all of it, and its `dd`, as parts of the plain `dd`'s rate."""
    flags = ("--snapshot", "--chunksize=64k", "--size=512m", "--name=bare")
    commands = seconds(run, "lvm", "lvcreate", *flags, lv_of(group, source))
    ends = f"if=/dev/{group.name}/bare", f"of={device_of(group, target)}"
    copy = seconds(run, "dd", *ends, "bs=4M", "iflag=direct", "oflag=direct", "conv=fsync")
    commands += seconds(run, "lvm", "lvremove", "--yes", f"{group.name}/bare")
    return dd / (commands + copy), dd / copy


def main():
    parts = {each.__name__: each for each in (written, rate)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    node.use_shipped_settings()
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
