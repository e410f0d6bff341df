"""How soon a new or grown array is redundant, and what it writes. In the lab, on blank disks."""

import argparse
import contextlib
import re
import statistics
import time

from tests.bench import node
from tests.bench.contenders import Lvmd
from tests.bench.copying import seconds
from tests.lab.disks import run, settle
from tests.lab.driver import eventually
from tests.lab.mishaps import raid_legs
from tests.lab.rig import Rig, class_on, noise, write
from tests.lab.test_whole_mirrors import LAYOUTS, counts, most_since
from tests.pools import EXTENT, GIB, MIB, MIRROR, THIN

ROUNDS = 3
SIZE = 4 * GIB


def learned_node(rig, layout, legs, disk_bytes):
    group = rig.blank_group(*[disk_bytes // EXTENT] * legs)
    driver = rig.driver({"main": class_on(group, layout, maxVolumes=8)}, groups=group.listed)
    eventually(lambda: len(re.findall("reading of .* ended", driver.log)) == legs, 1800)
    return group, driver


def report(what, group, driver, work, size):
    """`work` returns a volume's ID."""
    before, started = counts(group), time.perf_counter()
    id_ = work()
    took, condition = time.perf_counter() - started, driver.condition(id_).message
    time.sleep(2)
    written = most_since(group, before)[1] / size
    print(
        f"{what}: {condition} after {took:.2f} s, and the busiest disk is written {written:.2%}", flush=True
    )
    return id_


def layouts():
    for name, (layout, legs) in LAYOUTS.items():
        with Rig() as rig:
            _volume_and_pool(rig, name, layout, legs)


def _volume_and_pool(rig, name, layout, legs):
    """Each has 4 GiB, and grows by 16. The kernel's bitmap then needs new pages, which start out dirty."""
    size = SIZE
    group, driver = learned_node(rig, layout, legs, (10 * size + GIB) // layout.get("stripes", 1))
    id_ = report(f"a {name} volume", group, driver, lambda: driver.create("v", size, "block").volume_id, size)
    driver.stage(id_, "block")
    report("  its growth", group, driver, lambda: driver.expand(id_, 5 * size) and id_, 4 * size)

    def pool(share):
        pooled = class_on(group, THIN | {"backing": layout}, share=share)
        driver.restart({"main": class_on(group, layout, share="50%"), "pooled": pooled})
        eventually(lambda: driver.figures("pooled")[1])
        return driver.create("thin", EXTENT, of="pooled").volume_id

    report(f"a {name} pool, with the driver's start", group, driver, lambda: pool("10%"), size)
    report("  its growth", group, driver, lambda: pool("50%"), 4 * size)
    rig.reboot(driver).stage(id_, "block")
    print(f"  after a reboot: {', '.join(driver.condition(each).message for each in driver.volumes())}")


def until_redundant(create, *arguments):
    settle()
    started = time.perf_counter()
    create(*arguments)
    while any(legs != "AA" for legs in raid_legs().values()):
        time.sleep(0.2)
    return time.perf_counter() - started


def race():
    with Rig() as rig:
        group, driver = learned_node(rig, MIRROR, 2, (ROUNDS + 10) * SIZE + GIB)
        reading = max(map(float, re.findall(r"reading of .* ended after (\S+)", driver.log)))
        first = ("dd", f"if={group.disks[0].path}", "of=/dev/null", "bs=1M", "iflag=direct")
        dd = SIZE / seconds(run, *first, f"count={SIZE // MIB}")
        rate = sum(disk.size_bytes for disk in group.disks) / reading
        print(f"blank disks are read at {rate / MIB:.0f} MiB/s, {rate / dd:.0%} of the rate of dd")
        peer_group = node.alone(rig.group(*[SIZE // EXTENT + 8] * 2), rig.directory / "theirs")
        ours, theirs = [], []
        with contextlib.closing(Lvmd(peer_group, MIRROR)) as peer:
            for number in range(ROUNDS):
                ours.append(until_redundant(driver.create, str(number), SIZE))
                theirs.append(until_redundant(peer.create, "theirs", SIZE))
                peer.delete("theirs")
        large = until_redundant(driver.create, "large", 10 * SIZE)
    ours, theirs = map(statistics.median, (ours, theirs))
    print(
        f"until a mirror of 4 GiB is redundant: {ours:.2f} s; lvmd {theirs:.1f} s, {theirs / ours:.0f} times"
    )
    print(f"one of 40 GiB: {large:.2f} s, {large / ours:.2f} times", flush=True)


def copies():
    """Of a mirror with files, or raw data, of 5% of its size."""
    for kind in ("ext4", "xfs", "block"):
        with Rig() as rig:
            _copies(rig, kind)


def _copies(rig, kind):
    size = SIZE // 2
    group, driver = learned_node(rig, MIRROR, 2, 3 * size + GIB)
    source = driver.create("source", size, kind).volume_id
    target = driver.attach(source, kind, **{"flags": ["noinit_itable"]} if kind == "ext4" else {})
    for number in range(50):
        data = noise(size // 1000 // 4096 * 4096, number)
        write(*(target, data, number * (size // 64)) if kind == "block" else (target / str(number), data))
    run("sync")
    before = counts(group)
    snapshot = driver.snapshot("snapshot", source).snapshot_id
    snapshotting, before = most_since(group, before)[1], counts(group)
    driver.create("restored", 0, kind, source=snapshot, timeout=900)
    restoring = most_since(group, before)[1]
    print(
        f"{kind}: a snapshot writes {snapshotting / size:.1%}, a restore {restoring / size:.1%}", flush=True
    )


def main():
    parts = {each.__name__: each for each in (layouts, race, copies)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    node.use_shipped_settings()
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
