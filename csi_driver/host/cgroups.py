"""The cgroup v2 hierarchy, and this process's limit on memory in it."""

import contextlib
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


def memory_limit() -> int | None:
    """The lowest of those above this process, in bytes."""
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    limits = []
    for cgroup in (Path(own), *Path(own).parents):
        with contextlib.suppress(OSError, ValueError):  # It has none, or says `max`.
            limits.append(int((ROOT / cgroup / "memory.max").read_text()))
    return min(limits, default=None)
