"""The ledger of a thin class."""

from dataclasses import dataclass
from fractions import Fraction

from csi_driver.capacity import headers
from csi_driver.capacity.figures import Figures, figures_of, round_down
from csi_driver.config import StorageClass, Thin
from csi_driver.units import bytes_of


@dataclass(frozen=True)
class ThinPool:
    extent_bytes: int
    size_bytes: int
    data_percent: float = 0
    metadata_percent: float = 0
    zeroes_new_blocks: bool = True
    # The sizes of the class's own volumes and snapshots.
    granted: tuple[int, ...] = ()
    neighbour_bytes: int = 0
    foreign_bytes: int = 0
    # What its encrypted volumes have beyond their sizes.
    headers: tuple[int, ...] = ()
    # The temporary snapshots of copies, of any class. Each keeps the old blocks as its source is rewritten.
    borrowed_bytes: int = 0


def virtual_bytes(thin: Thin, pool: ThinPool) -> int:
    # Through its text, so that 1.1 is eleven tenths and not the float just above.
    return int(pool.size_bytes * Fraction(str(thin.overprovision)))


def header_room(settings: StorageClass, pool: ThinPool) -> int:
    return settings.max_volumes * headers.set_aside(settings, pool.extent_bytes, pool.headers)


def bare_total(thin: Thin, pool: ThinPool, header_bytes: int = 0) -> int:
    """With no spare and no quota."""
    return max(
        0, round_down(virtual_bytes(thin, pool) - pool.foreign_bytes - header_bytes, pool.extent_bytes)
    )


def lendable_bytes(settings: StorageClass, thin: Thin, pool: ThinPool) -> int:
    """What is promised to no volume, and so can go to a temporary snapshot. That includes `spare`."""
    header_bytes = max(header_room(settings, pool), sum(pool.headers))
    taken = pool.foreign_bytes + pool.neighbour_bytes + sum(pool.granted) + pool.borrowed_bytes
    return virtual_bytes(thin, pool) - header_bytes - taken


def thin_figures(settings: StorageClass, thin: Thin, pool: ThinPool) -> Figures:
    if not pool.zeroes_new_blocks and settings.wipe != "none":
        return Figures(pool.extent_bytes).blocked(
            f"thin pool {thin.pool} does not zero new blocks, so a volume could read another's old bytes: "
            "run `lvchange --zero y` on the pool, or set `wipe: none`"
        )
    reserved = header_room(settings, pool)
    bare = bare_total(thin, pool, reserved)
    if reserved and not bare:
        return Figures(pool.extent_bytes).blocked(
            f"the headers for maxVolumes take {reserved} bytes, which is all of thin pool {thin.pool}"
        )
    empty = virtual_bytes(thin, pool) - pool.foreign_bytes - reserved - bytes_of(settings.spare, bare)
    free = empty - pool.neighbour_bytes - sum(pool.granted) - max(0, sum(pool.headers) - reserved)
    free = min(free, lendable_bytes(settings, thin, pool))
    figures = figures_of(settings, pool.extent_bytes, empty, free, list(pool.granted), bare)
    for part, percent in (("data", pool.data_percent), ("metadata", pool.metadata_percent)):
        if percent >= thin.threshold:
            return figures.blocked(f"the {part} of thin pool {thin.pool} is past {thin.threshold:g}% full")
    return figures
