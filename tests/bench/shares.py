"""GetCapacity with shares and without, in turn, on loop devices. Needs root."""

import contextlib
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.bench.calls import fill, timed
from tests.bench.contenders import Headroom
from tests.bench.loops import loop_group

VOLUMES = 200
SHARES = {"one class, no share": (None,), "three classes with shares": ("50%", "20%", "30%")}


def main():
    with tempfile.TemporaryDirectory(prefix="headroom-bench-") as home, contextlib.ExitStack() as stack:
        drivers = {}
        for number, (name, shares) in enumerate(SHARES.items()):
            group = stack.enter_context(loop_group(Path(home, f"g{number}"), aio=True))
            drivers[name] = stack.enter_context(contextlib.closing(Headroom(group, shares)))
            fill(group, drivers[name], VOLUMES)
        samples = defaultdict(list)
        for round_ in range(50):
            for name, driver in drivers.items():
                made = driver.create(f"round {round_}")
                timed(samples["just after a create", name], driver.capacity)
                driver.delete(made)
            for _ in range(40):
                for name, driver in drivers.items():
                    timed(samples["with nothing changed", name], driver.capacity)
    print(f"GetCapacity among {VOLUMES} volumes, median")
    for when in dict.fromkeys(when for when, _ in samples):
        medians = {name: statistics.median(samples[when, name]) for name in SHARES}
        without, shared = medians.values()
        figures = "; ".join(f"{name} {median:.2f} ms" for name, median in medians.items())
        print(f"{when}: {figures}: {shared / without:.2f} times as long")


if __name__ == "__main__":
    main()
