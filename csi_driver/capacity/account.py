"""Where every byte goes, from a class's raw space to what is available."""

from collections.abc import Mapping
from enum import StrEnum

from csi_driver.capacity.figures import Figures, round_up
from csi_driver.capacity.sharing import leg_sizes, usable_extents
from csi_driver.capacity.thick import ThickLedger
from csi_driver.capacity.thin import ThinPool, bare_total, header_room, virtual_bytes
from csi_driver.config import StorageClass, Thin
from csi_driver.units import bytes_of


class Part(StrEnum):
    """In the order in which they come off. What is left after ROUNDING is the total."""

    LABELS = "labels"
    # The only negative part.
    OVERPROVISION = "overprovision"
    FOREIGN = "foreign"
    OUTSIDE = "outside"
    STRANDED = "stranded"
    METADATA = "metadata"
    REDUNDANCY = "redundancy"
    SPARE = "spare"
    QUOTA = "quota"
    UNUSABLE = "unusable"
    ROUNDING = "rounding"
    USED = "used"
    WIPING = "wiping"
    SHARED = "shared"
    BLOCKED = "blocked"
    AVAILABLE = "available"


# The parts add up to the raw space.
Account = dict[Part, int]


def thick_account(
    ledger: ThickLedger, figures: Figures, raw_bytes: int, extents: int, wiping_bytes: int
) -> Account:
    """For disks of so many bytes and extents in all."""
    pool, layout, settings = ledger.pool, ledger.layout, ledger.settings
    usable = sum(usable_extents(pool, ledger.shares)[disk] for disk in pool.disks)
    sizes = leg_sizes(pool, layout, ledger.shares)
    per_leg = max(0, min(sizes) - settings.max_volumes * ledger.slot_extents)
    stranded = sum(sizes) - layout.legs * min(sizes)
    outside = sum(pool.budget.whole[d] - pool.budget.extents[d] for d in pool.disks) if pool.budget else 0
    in_extents = {
        Part.FOREIGN: extents - usable - outside,
        Part.OUTSIDE: outside,
        Part.STRANDED: stranded,
        Part.METADATA: usable - stranded - layout.legs * per_leg,
        Part.REDUNDANCY: (layout.legs - layout.data_legs) * per_leg,
    }
    bare = per_leg * ledger.step
    costs = {
        Part.LABELS: raw_bytes - extents * pool.extent_bytes,
        **{part: count * pool.extent_bytes for part, count in in_extents.items()},
        Part.SPARE: round_up(bytes_of(settings.spare, bare), ledger.step),
    }
    granted = sum(pool.granted)
    return _account(raw_bytes, costs, _quota(settings, bare), figures, granted - wiping_bytes, wiping_bytes)


def thin_account(
    settings: StorageClass, thin: Thin, pool: ThinPool, figures: Figures, wiping_bytes: int
) -> Account:
    bare = bare_total(thin, pool, header_room(settings, pool))
    costs = {
        Part.OVERPROVISION: pool.size_bytes - virtual_bytes(thin, pool),
        Part.FOREIGN: pool.foreign_bytes,
        Part.METADATA: header_room(settings, pool),
        Part.SPARE: bytes_of(settings.spare, bare),
    }
    used = sum(pool.granted) - wiping_bytes
    return _account(pool.size_bytes, costs, _quota(settings, bare), figures, used, wiping_bytes)


def _quota(settings: StorageClass, bare: int) -> int | None:
    return None if settings.quota is None else bytes_of(settings.quota, bare)


def _account(
    raw: int, costs: Mapping[Part, int], quota: int | None, figures: Figures, used: int, wiping: int
) -> Account:
    account = dict.fromkeys(Part, 0)

    def left() -> int:
        return raw - sum(account.values())

    def take(part: Part, size: int) -> None:
        account[part] = min(size, left())

    for part, size in costs.items():
        take(part, size)
    if quota is not None:
        take(Part.QUOTA, max(0, left() - quota))
    beyond = left() - figures.total
    take(Part.ROUNDING if beyond < figures.step else Part.UNUSABLE, beyond)
    take(Part.USED, used)
    take(Part.WIPING, wiping)
    take(Part.BLOCKED if figures.obstacle else Part.SHARED, left() - figures.available)
    take(Part.AVAILABLE, figures.available)
    return account
