"""What encryption costs, beside a plain volume and beside bare cryptsetup. It runs inside the lab."""

import random
import statistics
from collections import defaultdict
from pathlib import Path

from csi_driver.host import luks
from tests.bench import node
from tests.bench.calls import timed
from tests.bench.throughput import JOBS, ROUNDS, SECONDS, SIZE, fio
from tests.lab.disks import run
from tests.lab.rig import SECRETS, Rig, class_on, device_of
from tests.pools import EXTENT, GIB

OURS, BARE, PLAIN = "encrypted", "bare cryptsetup", "plain"


def cryptsetup(*arguments):
    run("cryptsetup", *arguments, input=f"{SECRETS['passphrase']}\n")


def main():
    node.use_shipped_settings()
    with Rig() as rig:
        one, other = (rig.group(2 * GIB // EXTENT) for _ in range(2))
        driver = rig.driver({OURS: class_on(one, encrypted=True), PLAIN: class_on(other)})
        driver.secrets = SECRETS
        ids = {name: driver.create(name, SIZE, of=name).volume_id for name in (OURS, PLAIN)}
        places = {name: driver.stage(id_) for name, id_ in ids.items()} | {BARE: rig.directory / "bare"}
        other.add_foreign("bare", SIZE // EXTENT + 4)
        device, opened = device_of(other, "bare"), Path("/dev/mapper/bare")
        # With the driver's cost of a key, which is less than cryptsetup's own.
        key = (f"--pbkdf-memory={luks.KEY_MEMORY_BYTES >> 10}", "--pbkdf-force-iterations=4")
        cryptsetup("luksFormat", *key, device)
        cryptsetup("open", device, opened.name)
        run("mkfs.ext4", "-q", opened)
        places[BARE].mkdir()
        run("mount", opened, places[BARE])

        def by_hand():
            cryptsetup("open", device, opened.name)
            run("mount", opened, places[BARE])

        times, rates, dice = defaultdict(list), defaultdict(list), random.Random(0)
        for _ in range(ROUNDS):
            for name, id_ in ids.items():
                driver.unstage(id_)
                timed(times[name], driver.stage, id_)
            run("umount", places[BARE])
            cryptsetup("close", opened.name)
            timed(times[BARE], by_hand)
        for place in places.values():
            fio(place, "write")
        for pattern in list(JOBS) * ROUNDS:
            for name in dice.sample(list(places), len(places)):
                rates[name, pattern].append(
                    fio(places[name], pattern, "--time_based", f"--runtime={SECONDS}")
                )
    print(
        "open and mount:",
        ", ".join(f"{name} {statistics.median(each):.0f} ms" for name, each in times.items()),
    )
    for pattern, size in JOBS.items():
        ours, bare, plain = (statistics.median(rates[name, pattern]) for name in (OURS, BARE, PLAIN))
        print(f"{pattern:10} {size}: {ours / bare:.0%} of {BARE}, {ours / plain:.0%} of {PLAIN}")


if __name__ == "__main__":
    main()
