"""What a class reports, and the sizes that it grants."""

from dataclasses import dataclass, replace

from csi_driver.config import StorageClass
from csi_driver.errors import OutOfRange
from csi_driver.units import bytes_of

DEFAULT_VOLUME_BYTES = 1 << 30


@dataclass(frozen=True)
class Figures:
    """All in bytes, and all multiples of `step`."""

    step: int = 0
    total: int = 0
    # What volumes can grow by. Unlike `available`, it does not need a free volume slot.
    room: int = 0
    # Why nothing can be created, if that is so for a reason other than a full class.
    obstacle: str | None = None

    @property
    def available(self) -> int:
        return 0 if self.obstacle else self.room

    def blocked(self, reason: str) -> "Figures":
        return replace(self, room=0, obstacle=reason)

    def __str__(self) -> str:
        return f"{self.available} of {self.total} bytes are available" + (
            f": {self.obstacle}" if self.obstacle else ""
        )


@dataclass(frozen=True)
class SizeRange:
    """In bytes. As in CSI, zero means that the bound is not set."""

    required: int = 0
    limit: int = 0

    def admits(self, size: int) -> bool:
        return self.required <= size <= (self.limit or size)

    def short_of(self, size: int) -> int:
        """The size that was asked for if `size` is larger, and else zero."""
        return self.required if self.required < size else 0

    def grant(self, step: int, at_least: int = 1, default: int = DEFAULT_VOLUME_BYTES) -> int:
        """The smallest size in the range that is a multiple of `step` and `at_least` so large."""
        wanted = self.required or min(default, round_down(self.limit, step) if self.limit else default)
        size = round_up(max(wanted, at_least, 1), step)
        if not self.admits(size):
            raise OutOfRange(
                f"the smallest size that would do is {size} bytes (sizes go in steps of {step}), "
                f"which is above the limit of {self.limit}"
            )
        return size


def figures_of(
    settings: StorageClass, step: int, empty: int, free: int, granted: list[int], bare_total: int = 0
) -> Figures:
    """Apply the class's settings. `empty` is what its disks or pool hold with no volume of ours in them,
    and `free` what they can hold now; `spare` is already off both. Percentages are of `bare_total`, the
    total with no spare and no quota."""
    most = empty if settings.quota is None else min(empty, bytes_of(settings.quota, bare_total))
    total = max(0, round_down(most, step))
    room = max(0, round_down(min(total - sum(granted), free), step))
    full = len(granted) >= settings.max_volumes
    return Figures(
        step, total, room, f"the limit of {settings.max_volumes} volumes is reached" if full else None
    )


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def round_down(size: int, step: int) -> int:
    return size // step * step
