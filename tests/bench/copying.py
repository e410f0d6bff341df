"""A copy beside `dd` with direct I/O, between the same two volumes. It runs inside the lab."""

import re
import statistics
import time
from pathlib import Path

from csi_driver.host import blocks
from tests.lab.disks import run
from tests.lab.driver import eventually
from tests.lab.rig import Rig, device_of, noise, write
from tests.pools import EXTENT, GIB, MIB

ROUNDS = 4


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def measure(size):
    """Rates as parts of dd's: the copy loop, and the whole job of a restore and of a snapshot."""
    with Rig() as rig:
        # One disk, so that each round's volumes lie where the last round's did.
        group, driver = rig.serve((3 * size + GIB) // EXTENT, wipe="zero")
        source = driver.create("source", size, "block").volume_id
        reader = device_of(group, source)
        block = noise(16 * MIB)
        for offset in range(0, size, len(block)):
            write(reader, block, offset)

        def job_seconds(id_):
            return float(
                eventually(lambda: re.search(rf"copy of {id_} ended after (\S+)", driver.log), 900)[1]
            )

        rounds = []
        for _ in range(ROUNDS):
            snapshot = driver.snapshot("snapshot", source, wait=False).snapshot_id
            snapshotting = job_seconds(snapshot)
            restored = driver.create("restored", 0, "block", source=snapshot, timeout=900).volume_id
            pair = device_of(group, snapshot), device_of(group, restored)
            dd = (
                "dd",
                f"if={pair[0]}",
                f"of={pair[1]}",
                "bs=4M",
                "iflag=direct",
                "oflag=direct",
                "conv=fsync",
            )
            baseline = seconds(lambda dd=dd: run(*dd))
            loop = seconds(lambda pair=pair: list(blocks.copy(*pair, sparse=False)))
            rounds.append(
                (
                    baseline / loop,
                    baseline / job_seconds(restored),
                    baseline / snapshotting,
                    size / MIB / baseline,
                )
            )
            for id_ in (restored, snapshot):
                run("lvm", "lvremove", "--yes", f"{group.name}/{id_.partition('.')[0]}")
        # The first round writes into holes of the lab's disk, where dd then does not.
        return *map(statistics.median, zip(*rounds[1:], strict=True)), peak_mib(driver.pid)


def main():
    print("size     copy loop  restore job  snapshot job  dd          driver's peak memory")
    for size in (GIB // 4, GIB):
        loop, restore, snapshot, rate, peak = measure(size)
        ratios = f"{loop:9.0%}  {restore:11.0%}  {snapshot:12.0%}"
        print(f"{size // MIB:4} MiB {ratios}  {rate:4.0f} MiB/s  {peak:.1f} MiB")


if __name__ == "__main__":
    main()
