"""Active volumes beside TopoLVM's lvmd and the bare commands, interleaved. It runs inside the lab."""

import argparse
import contextlib
import itertools
import random
import statistics
from collections import defaultdict

from tests.bench import node, polling
from tests.bench.calls import timed
from tests.bench.contenders import Headroom, Lvmd, MarkingShell, Shell, TaggingShell
from tests.lab import disks
from tests.lab.rig import Rig, lv_of, noise, write
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN

LAYOUTS = {"linear": LINEAR, "raid1": MIRROR, "thin": THIN}
OURS, PEER, BARE, FLOOR = "Headroom", "lvmd", "bare", "bare, Headroom's settings"
USED, MARKED = "Headroom, on old data", "that, and a second commit"
CALLS = ("create", "delete", "to mounted")
MOUNTED_BYTES = 128 * MIB
DISK_EXTENTS = 1000
_names = (f"pvc-{number:032x}" for number in itertools.count())


def make_group(rig, layout, name, extents=DISK_EXTENTS):
    options = ["--metadatasize=4m"]
    group = node.alone(
        rig.group(*[extents] * (1 + (layout == MIRROR)), options=options), rig.directory / name
    )
    if layout == THIN:
        group.run("lvm", "lvcreate", "--type=thin-pool", "-l90%FREE", "-n", THIN["pool"], group.name)
    return group


def settled(samples, work, *arguments):
    """No contender pays for what udev still has to do for another."""
    disks.settle()
    return timed(samples, work, *arguments)


def device_of(contender, id_):
    disks.settle()
    return f"/dev/{lv_of(contender.group, id_)}"


def zero(contender, id_):
    """As a class that wipes, which is the default, leaves the extents of a volume that was used."""
    disks.run("blkdiscard", "--force", "--zeroout", device_of(contender, id_))


def race(contenders, rounds):
    samples, dice, ours = defaultdict(list), random.Random(0), contenders[OURS]
    for _ in range(rounds):
        for name, contender in dice.sample(list(contenders.items()), len(contenders)):
            made = settled(samples[name, "create"], contender.create, next(_names))
            settled(samples[name, "delete"], contender.delete, made)
            if name in (OURS, PEER):
                made = settled(
                    samples[name, "to mounted"], contender.create_mounted, next(_names), MOUNTED_BYTES
                )
                contender.unmount(made)
                zero(contender, made)
                disks.settle()
                contender.delete(made)
        made = ours.create(next(_names))
        write(device_of(ours, made), noise(MIB))
        ours.delete(made)
        made = settled(samples[USED, "create"], ours.create, next(_names))
        zero(ours, made)
        ours.delete(made)
    return {key: statistics.median(each) for key, each in samples.items()}


def measure(layout, counts, rounds):
    with Rig() as rig, contextlib.ExitStack() as stack:
        ours, theirs = (make_group(rig, LAYOUTS[layout], name) for name in ("ours", "theirs"))
        tuned = {
            "flags": "-Wn" + " -Zn" * (layout != "thin"),
            "environment": node.as_headroom_runs_it(theirs),
        }
        contenders = {
            OURS: Headroom(ours, layout=LAYOUTS[layout], most=256),
            PEER: Lvmd(theirs, LAYOUTS[layout]),
            BARE: Shell(theirs, LAYOUTS[layout], flags=""),
            FLOOR: TaggingShell(theirs, LAYOUTS[layout], **tuned),
        }
        if layout != "linear":
            contenders[MARKED] = MarkingShell(theirs, LAYOUTS[layout], **tuned)
        for contender in contenders.values():
            stack.callback(contender.close)
        ids = []
        for count in sorted(counts):
            with contextlib.closing(Shell(theirs, LAYOUTS[layout], **tuned)) as filler:
                while len(ids) < count:
                    ids.append(contenders[OURS].create_mounted(next(_names), EXTENT))
                    filler.create(next(_names))
            medians = race(contenders, rounds)
            print(f"\n{layout}, {count} volumes: median in ms (as a multiple of Headroom's)")
            print(f"  {'':26}" + "".join(f"{call:>16}" for call in CALLS))
            for name in (*contenders, USED):
                pairs = [
                    (medians[name, call], medians[OURS, call]) for call in CALLS if (name, call) in medians
                ]
                cells = (f"{theirs:.0f} ({theirs / mine:.2f})" for theirs, mine in pairs)
                print(f"  {name:26}" + "".join(f"{cell:>16}" for cell in cells), flush=True)
        polling.beside_an_empty_call(contenders[OURS].driver, ids)
        polling.capacity_while_polled(contenders[OURS], ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--volumes", type=int, nargs="+", default=[10, 200])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    node.use_shipped_settings()
    for layout in options.layouts:
        measure(layout, options.volumes, options.rounds)


if __name__ == "__main__":
    main()
