"""The status that device-mapper gives for RAID arrays, mirrors, and thin pools and volumes."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from csi_driver.host import mapper


@dataclass(frozen=True)
class Raid:
    # A letter for each leg: `A` is in sync, `a` is not yet, and `D` has been dropped.
    legs: str
    sync_percent: float
    action: str
    mismatches: int
    # What a whole sync covers.
    sectors: int = 0

    @property
    def dropped(self) -> frozenset[int]:
        """The legs that get no writes, even if their disks are back."""
        return frozenset(leg for leg, letter in enumerate(self.legs) if letter not in "Aa")

    @property
    def is_busy(self) -> bool:
        """Whether the kernel is at work on a sync or a scrub."""
        return self.action not in ("idle", "frozen")

    @property
    def syncing(self) -> bool:
        # After a refresh or growth, some kernels call a first sync `repair`, and all its legs `A`.
        return "a" in self.legs or (self.sync_percent < 100 and self.action != "check")

    @property
    def rebuilding(self) -> frozenset[int]:
        """The legs that lack data which the others have. While an array is new, all its legs
        are `a`, but each has everything that was written."""
        if "A" not in self.legs and self.action != "recover":
            return frozenset()
        return frozenset(leg for leg, letter in enumerate(self.legs) if letter == "a")


@dataclass(frozen=True)
class Mirror:
    """The copy of a move."""

    in_sync: bool
    source_failed: bool
    target_failed: bool


class PoolMode(StrEnum):
    WRITABLE = "rw"
    READ_ONLY = "ro"
    OUT_OF_SPACE = "out_of_data_space"
    FAILED = "failed"


@dataclass(frozen=True)
class ThinPool:
    mode: PoolMode
    needs_check: bool = False
    data_percent: float = 0
    metadata_percent: float = 0

    @property
    def is_sound(self) -> bool:
        return self.mode is PoolMode.WRITABLE and not self.needs_check


def raid(name: str) -> Raid | None:
    """None unless it is active. While a volume has a classic snapshot, its array is one layer down."""
    line = mapper.target_status(name, "raid") or mapper.target_status(f"{name}-real", "raid")
    if line is None:
        return None
    _, _, legs, progress, action, mismatches, *_ = line.split()
    return Raid(legs, _percent(progress), action, int(mismatches), int(progress.partition("/")[2]))


def tell_raid(name: str, action: str) -> None:
    """Have an array begin a `check`, or go `idle`. Only its status tells whether it has: the kernel reports
    an error for `idle` even when that has worked."""
    with suppress(OSError):
        mapper.message(name if mapper.target_status(name, "raid") else f"{name}-real", action)


def mirror(name: str) -> Mirror | None:
    line = mapper.target_status(name, "mirror")
    if line is None:
        return None
    _, _, _, progress, _, health, *_ = line.split()
    done, whole = progress.split("/")
    return Mirror(done == whole, health[0] != "A", health[1] != "A")


def thin_pool(name: str) -> ThinPool | None:
    """None unless it is active."""
    line = mapper.target_status(f"{name}-tpool", "thin-pool") or mapper.target_status(name, "thin-pool")
    if line is None:
        return None
    words = line.split()
    if words[0] in ("Fail", "Error"):
        return ThinPool(PoolMode.FAILED)
    return ThinPool(PoolMode(words[4]), "needs_check" in words, _percent(words[2]), _percent(words[1]))


def thin_bytes(name: str) -> int | None:
    """What a thin volume has in its pool, with the blocks that it shares. None unless it is active."""
    sectors = (mapper.target_status(name, "thin") or "").partition(" ")[0]
    return 512 * int(sectors) if sectors.isdigit() else None


def _percent(fraction: str) -> float:
    part, whole = map(int, fraction.split("/"))
    return round(100 * part / max(whole, 1), 2)
