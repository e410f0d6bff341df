"""Catching a move in the middle of a piece."""

import subprocess
import time

from tests.lab.disks import dmsetup, run
from tests.pools import MIB


def slow_down(disk, milliseconds=1500):
    """Delay the writes to its extents, but not those to LVM's metadata."""
    device, start = disk._window.split()
    head, size = MIB // 512, disk.size_bytes // 512
    rest = f"{device} {int(start) + head}"
    table = f"0 {head} linear {disk._window}\n{head} {size - head} delay {rest} 0 {rest} {milliseconds}\n"
    run("dmsetup", "reload", disk.name, input=table)
    dmsetup("resume", disk.name, "--nolockfs")


def await_copy(regions=0):
    """Until the kernel is copying a piece, and has done so many regions of 2 MiB, but not all."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        words = subprocess.getoutput("dmsetup status --noflush --target mirror").split()
        if len(words) > 7 and words[0].startswith("headroom.move"):
            done, whole = map(int, words[7].split("/"))
            if regions <= done < whole:
                return
        time.sleep(0.1)
    raise AssertionError("no piece was copied")
