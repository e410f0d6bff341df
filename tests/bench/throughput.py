"""fio through a published volume, beside the same logical volume mounted by hand. It runs inside the lab."""

import json
import random
import statistics
from collections import defaultdict

from tests.bench import node
from tests.bench.active import LAYOUTS
from tests.lab.disks import run
from tests.lab.driver import eventually
from tests.lab.rig import Rig, device_of
from tests.pools import EXTENT, GIB, MIB, MIRROR, THIN

SIZE = 512 * MIB
ROUNDS, SECONDS = 7, 1
JOBS = {"randread": "4k", "randwrite": "4k", "read": "1m", "write": "1m"}
BY_HAND = {
    "linear": f"-L{SIZE}b",
    "raid1": f"--type=raid1 -m1 -L{SIZE}b",
    "thin": f"--thinpool={THIN['pool']} -V{SIZE}b",
}


def fio(directory, pattern, *options):
    """Bytes a second."""
    where = (f"--filename={directory / 'file'}", f"--size={SIZE // 2}", "--direct=1", "--thread")
    job = ("--name=job", f"--rw={pattern}", f"--bs={JOBS[pattern]}", "--ioengine=libaio", "--iodepth=8")
    (result,) = json.loads(run("fio", "--output-format=json", *job, *where, *options))["jobs"]
    return result["read"]["bw_bytes"] + result["write"]["bw_bytes"]


def by_hand(rig, group, name, flags):
    run("lvm", "lvcreate", "--yes", *flags.split(), "-n", name, group.name)
    run("mkfs.ext4", "-q", device_of(group, name))
    (rig.directory / name).mkdir()
    run("mount", device_of(group, name), rig.directory / name)
    return rig.directory / name


def measure(name):
    """Two volumes are made by hand, so that their difference shows the noise."""
    layout = LAYOUTS[name] | {"size": "2Gi"} if name == "thin" else LAYOUTS[name]
    with Rig() as rig:
        group, driver = rig.serve(*[3 * GIB // EXTENT] * (1 + (layout == MIRROR)), layout=layout)
        driver.figures()  # It makes the pool.
        # Ours is made and filled between the two, so that its place favours neither side.
        first = by_hand(rig, group, "one", BY_HAND[name])
        ours = driver.attach(driver.create("ours", SIZE).volume_id)
        places = [first, ours, by_hand(rig, group, "two", BY_HAND[name])]
        eventually(lambda: set(run("lvm", "lvs", "--noheadings", "-o", "sync_percent").split()) <= {"100.00"})
        for place in places:
            fio(place, "write")
        ratios, dice = defaultdict(list), random.Random(0)
        for pattern in list(JOBS) * ROUNDS:
            timed = ("--time_based", f"--runtime={SECONDS}")
            rates = {place: fio(place, pattern, *timed) for place in dice.sample(places, len(places))}
            one, mine, two = (rates[place] for place in places)
            ratios[pattern].append((2 * mine / (one + two), abs(one / two - 1)))
    for pattern, each in ratios.items():
        ratio, noise = map(statistics.median, zip(*each, strict=True))
        print(f"{name:7} {pattern:10} {JOBS[pattern]}: {ratio:.1%} of by hand; noise {noise:.1%}", flush=True)


def main():
    node.use_shipped_settings()
    for name in LAYOUTS:
        measure(name)


if __name__ == "__main__":
    main()
