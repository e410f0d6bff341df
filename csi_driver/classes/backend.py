"""What a thick class and a thin class each do in their own way."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from csi_driver.capacity import Figures, Run
from csi_driver.capacity.budgets import Budget
from csi_driver.capacity.choice import ANYWHERE, Choice
from csi_driver.capacity.sharing import Sharing
from csi_driver.capacity.thick import ThickLedger
from csi_driver.capacity.thin import ThinPool
from csi_driver.config import LayoutSettings, StorageClass, Wipe
from csi_driver.engine import Context
from csi_driver.health import device_health
from csi_driver.health.conditions import Condition
from csi_driver.lvm import LogicalVolume, VolumeGroup
from csi_driver.metadata import Record
from csi_driver.node import Group, Inventory, Volume


@dataclass(frozen=True)
class ClassCapacity:
    figures: Figures
    # For a thick class that can be used.
    ledger: ThickLedger | None = None
    # A leg assignment that has been chosen and is not yet in the group's tags.
    unrecorded: Sharing | None = None
    # What the figures were worked out from, be the class usable or not.
    basis: ThickLedger | ThinPool | None = None
    choice: Choice = ANYWHERE
    # For a class that can be used: what it can lend to a temporary snapshot.
    lendable_bytes: int = 0
    # While work on the disks holds the class up briefly: its capacity without that obstacle.
    soon: "ClassCapacity | None" = None
    # If the figures count room that a thin pool has yet to take: the capacity of the pool as it is.
    built: "ClassCapacity | None" = None

    def lend(self, size_bytes: int) -> list[Run]:
        """Free extents for up to so much of a temporary snapshot."""
        return self.ledger.lend(-(-size_bytes // self.ledger.pool.extent_bytes)) if self.ledger else []

    def within(self, choice: Choice, pool_disks: frozenset[str], growing: bool = False) -> "ClassCapacity":
        """The capacity for a volume that has this choice of disks. A thin one may come to lie on any of its
        pool's, and so has no choice but the whole pool."""
        if self.ledger and choice.barred:
            room = self.ledger.room_within(choice, growing)
        else:
            room = self.figures.room if growing or choice.barred.isdisjoint(pool_disks) else 0
        return replace(self, figures=replace(self.figures, room=min(room, self.figures.room)), choice=choice)


class Members(NamedTuple):
    """A group's volumes, as one class sees them."""

    own: list[Volume]
    # Of other classes.
    neighbours: list[Volume]
    # The temporary snapshots that come out of the same budget.
    temporary: list[Volume]
    # Those whose space is to count as free.
    released: list[Volume]
    # None in a group with no shares.
    budget: Budget | None
    # What the class's thin pool will grow by once its volumes need that.
    unbuilt_bytes: int = 0

    @property
    def headers(self) -> tuple[int, ...]:
        """Those of the class's own volumes, if any of them is encrypted."""
        sizes = tuple(volume.record.header_bytes for volume in self.own)
        return sizes if any(sizes) else ()


class Backend(ABC):
    """The methods that change something are called with the group locked. The defaults are a thick one's."""

    # The word for its copies in the manifest.
    copies_feature: str
    # Whether space comes back only if discards reach the logical volume.
    needs_discards: bool

    @abstractmethod
    def extent_layout(self, settings: StorageClass) -> LayoutSettings:
        """How the class's data lies on the disks."""

    def pool_name(self, settings: StorageClass) -> str | None:
        """The logical volume that holds all of the class's volumes, if there is to be one."""
        return None

    @abstractmethod
    def draws_on(self, vg: VolumeGroup, settings: StorageClass) -> set[str]:
        """Where the class's space comes from. Two classes that have a word in common compete."""

    @abstractmethod
    def capacity(
        self, inventory: Inventory, name: str, settings: StorageClass, members: Members
    ) -> ClassCapacity:
        """Pure. Trouble with the group as a whole is left to the caller."""

    @abstractmethod
    def allocate(self, context: Context, capacity: ClassCapacity, record: Record, size: int) -> Volume:
        """Make a volume that there is room for. It is still `building`, unless the record says `ready` and
        one command could make all of it. Here and in `grow`, the size is without the header."""

    @abstractmethod
    def grow(self, context: Context, capacity: ClassCapacity, volume: Volume, size: int) -> Volume:
        """Grow a volume to a size that there is room for."""

    @abstractmethod
    def loan(self, capacity: ClassCapacity, source: Volume) -> list[Run] | None:
        """The extents for a temporary snapshot of the source, if it needs any. None if there is no room."""

    @abstractmethod
    def describe_loan(self, source: Volume) -> str: ...

    @abstractmethod
    def needs_zeroing(self, group: Group, record: Record) -> bool:
        """Whether the driver has to make sure that what a new volume gets is zeros."""

    def copies_by_snapshot(self, source: Volume, group: Group, copy: Record) -> bool:
        """Whether an LVM snapshot alone makes this copy, which then outlives its source."""
        return False

    def reads_zeros_where_unwritten(self, volume: Volume) -> bool:
        return False

    def wipe_method(self, wanted: Wipe) -> Wipe:
        return wanted

    def conditions(
        self, vg: VolumeGroup, lv: LogicalVolume, settings: StorageClass | None
    ) -> Iterator[Condition]:
        """What is wrong below the filesystem of a volume, or with a pool."""
        return device_health.of_disks(vg, lv)

    @abstractmethod
    def mismatch(self, vg: VolumeGroup, lv: LogicalVolume, settings: StorageClass) -> str | None:
        """Why a logical volume of the right type could still not be adopted into the class."""

    def pool_of(self, vg: VolumeGroup, settings: StorageClass) -> LogicalVolume | None:
        return vg.volumes.get(self.pool_name(settings) or "")

    def pool_disks(self, vg: VolumeGroup, settings: StorageClass) -> frozenset[str]:
        pool = self.pool_of(vg, settings)
        return vg.disks_under(pool) if pool else frozenset()
