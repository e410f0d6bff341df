"""How much each block device has been used, by the kernel's counts."""

import os
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple


class Traffic(NamedTuple):
    """Reads and writes since the device was made. Discards do not count."""

    requests: int
    # What they took, added up.
    seconds: float


def of(numbers: Set[int]) -> dict[int, Traffic]:
    found = {}
    for line in Path("/proc/diskstats").read_text().splitlines():
        major, minor, rest = line.split(None, 2)
        if (number := os.makedev(int(major), int(minor))) in numbers:
            reads, _, _, reading, writes, _, _, writing = map(int, rest.split()[1:9])
            found[number] = Traffic(reads + writes, (reading + writing) / 1000)
    return found
