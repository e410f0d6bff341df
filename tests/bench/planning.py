"""How long it takes to assign unequal disks to legs, and to place the largest volume."""

import random
import time

from tests.pools import MIRROR, striped
from tests.unit.model import ledger_of, storage_class


def plan(layout, disks):
    rng = random.Random(disks)
    sizes = [rng.randrange(100_000, 5_000_000) for _ in range(disks)]
    started = time.perf_counter()
    ledger = ledger_of(storage_class(layout), sizes)
    ledger.place(ledger.figures.available).steps()
    seconds = time.perf_counter() - started
    return seconds, ledger.figures.total / ledger.step / (sum(sizes) / ledger.layout.legs)


def main():
    print("layout     24 disks  100 disks  ratio  smallest leg / mean leg at 100")
    for layout in (MIRROR, striped("raid5", 4), striped("raid6", 8), striped("raid10", 10)):
        (few, _), (many, evenness) = plan(layout, 24), plan(layout, 100)
        print(f"{layout['type']:9} {few:7.3f} s  {many:7.3f} s  {many / few:5.1f}  {evenness:.4%}")


if __name__ == "__main__":
    main()
