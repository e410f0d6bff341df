"""What background work costs a database, and how fast it is on idle disks. In the lab."""

import argparse
import contextlib
import re
import signal
import statistics
import time

from tests.bench import node
from tests.bench.copying import seconds
from tests.bench.mirrors import learned_node
from tests.lab.commands import headroom
from tests.lab.disks import disk_of, run
from tests.lab.mishaps import device_name, raid_legs
from tests.lab.postgres import Postgres
from tests.lab.rig import Rig, device_of, lv_of, noise, write
from tests.pools import EXTENT, GIB, MIB, MIRROR

ROUNDS = 3
CALM_SECONDS = 12
OTHER_BYTES = 2 * GIB
DISK_BYTES = 6 * GIB


class Node:
    """Two disks, with a mirror of 1 GiB for a database."""

    def __init__(self, rig):
        self.group, self.driver = learned_node(rig, MIRROR, 2, DISK_BYTES)
        self.db = self.driver.create("db", GIB).volume_id
        self.postgres = Postgres(rig, self.driver.stage(self.db, flags=["noinit_itable"]))
        self.postgres.create()
        self.postgres.start()
        self.postgres.run("pgbench", "--initialize", "--scale=5")
        run("sync")
        self._spans = []

    def until_logged(self, work, pattern):
        """The seconds from the work's start. Reading the log asks nothing of the driver."""
        seen, started = len(self.driver.log), time.perf_counter()
        work()
        while not re.search(pattern, self.driver.log[seen:]):
            time.sleep(0.05)
        return time.perf_counter() - started

    def full_volume(self):
        id_, block = self.driver.create("other", OTHER_BYTES, "block").volume_id, noise(16 * MIB)
        device = device_of(self.group, id_)
        for offset in range(0, OTHER_BYTES, len(block)):
            write(device, block, offset)
        return id_

    def wipe(self, id_):
        return self.until_logged(lambda: self.driver.delete(id_), f"wipe of {id_} ended")

    def scrub(self, id_):
        return self.until_logged(lambda: headroom(self.driver, "scrub", id_, "--no-wait"), "the scrub of")

    @contextlib.contextmanager
    def benchmarked(self):
        """pgbench goes as fast as it can. Each span is compared with the calm before and after it."""
        bench, self._spans = self.postgres.bench("--progress=1", "--progress-timestamp"), []
        yield
        bench.send_signal(signal.SIGALRM)
        output = bench.communicate(timeout=60)[0]
        rates = {float(at): float(tps) for at, tps in re.findall(r"progress: (\S+) s, (\S+) tps", output)}
        for what, start, end in self._spans:
            around = (tps for at, tps in rates.items() if 0 <= start - at < 9 or 3 < at - end < CALM_SECONDS)
            calm = statistics.mean(around)
            during = [tps for at, tps in rates.items() if start < at <= end + 1]
            print(
                f"{what}, {end - start:.0f} s: pgbench keeps {statistics.mean(during) / calm:.0%} of "
                f"{calm:.0f} tps, and in its worst second {min(during) / calm:.0%}",
                flush=True,
            )

    @contextlib.contextmanager
    def span(self, what):
        time.sleep(CALM_SECONDS)
        started = time.time()
        yield
        self._spans.append((what, started, time.time()))
        time.sleep(CALM_SECONDS)


def snapshots(it):
    """A bare snapshot costs less the longer it stands, so it stands for as long as the driver's did."""

    def take():
        made.append(it.driver.snapshot("snapshot", it.db, wait=False).snapshot_id)

    with it.benchmarked():
        for _ in range(ROUNDS):
            made = []
            with it.span("a snapshot"):
                took = it.until_logged(take, r"copy of \S+ ended")
            it.wipe(made[0])
            with it.span("  lvcreate --snapshot with no copy"):
                started = time.perf_counter()
                flags = ("--snapshot", "--chunksize=64k", "--size=512m", "--name=bare")
                # The end of the disk, which the driver's copies do not get to.
                where = f"{it.group.disks[0].path}:{(DISK_BYTES - 600 * MIB) // EXTENT}-"
                run("lvm", "lvcreate", *flags, lv_of(it.group, it.db), where)
                time.sleep(max(0, took - (time.perf_counter() - started)))
                run("lvm", "lvremove", "--yes", f"{it.group.name}/bare")


def chores(it):
    with it.benchmarked():
        for _ in range(ROUNDS):
            other = it.full_volume()
            with it.span("a scrub of another mirror"):
                it.scrub(other)
            with it.span("a wipe of it"):
                it.wipe(other)
        with it.span("a scrub of its own mirror"):
            it.scrub(it.db)


def idle(it):
    def check(id_):
        run("lvm", "lvchange", "--syncaction=check", lv_of(it.group, id_))
        while " check " in run("dmsetup", "status", device_name(it.group, id_)):
            time.sleep(0.1)

    rounds = []
    for _ in range(ROUNDS):
        other = it.full_volume()
        zeros = ("if=/dev/zero", f"of={device_of(it.group, other)}", f"count={OTHER_BYTES // (4 * MIB)}")
        dd = seconds(run, "dd", *zeros, "bs=4M", "oflag=direct", "conv=fsync")
        rounds.append((seconds(check, other), it.scrub(other), dd, it.wipe(other)))
    kernel, scrub, dd, wipe = map(statistics.median, zip(*rounds, strict=True))
    print(f"idle: a scrub has {kernel / scrub:.0%} of the kernel's {OTHER_BYTES / MIB / kernel:.0f} MiB/s")
    print(f"idle: a wipe has {dd / wipe:.0%} of dd's {OTHER_BYTES / MIB / dd:.0f} MiB/s", flush=True)


def rebuild(it):
    def replace():
        it.group.disks.append(disk_of(DISK_BYTES // EXTENT))
        old, new = it.group.disks.pop(0), it.group.disks[-1]
        old.fail()
        headroom(it.driver, "replace", old.path, new.path, "--apply", "--no-wait")
        while "a" not in "".join(raid_legs().values()):
            time.sleep(0.2)
        started = time.perf_counter()
        while "a" in "".join(raid_legs().values()):
            time.sleep(0.2)
        took = time.perf_counter() - started
        headroom(it.driver, "replace", old.path, new.path, "--apply")
        return GIB / MIB / took

    alone = replace()
    with it.benchmarked(), it.span("a rebuild of its mirror"):
        beside = replace()
    print(f"that rebuild has {beside:.0f} MiB/s, {beside / alone:.0%} of its rate on idle disks", flush=True)


def main():
    parts = {each.__name__: each for each in (snapshots, chores, idle, rebuild)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    node.use_shipped_settings()
    names = parser.parse_args().parts
    with Rig() as rig:
        it = Node(rig)
        for name in names:
            parts[name](it)


if __name__ == "__main__":
    main()
