"""What a thick class and a thin class each do in their own way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from csi_driver.capacity.budgets import Budget
from csi_driver.capacity.choice import ANYWHERE, Choice
from csi_driver.capacity.extents import Run
from csi_driver.capacity.figures import Figures
from csi_driver.capacity.sharing import Sharing
from csi_driver.capacity.thick import ThickLedger
from csi_driver.capacity.thin import ThinPool
from csi_driver.config import StorageClass, Wipe
from csi_driver.health.conditions import Condition
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.metadata.volume_tags import Record
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory, Volume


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
    # For a thin class that can be used: what its pool can lend to a temporary snapshot.
    lendable_bytes: int = 0
    # While work on the disks holds the class up briefly: its capacity without that obstacle.
    soon: "ClassCapacity | None" = None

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

    @property
    def headers(self) -> tuple[int, ...]:
        """Those of the class's own volumes, if any of them is encrypted."""
        sizes = tuple(volume.record.header_bytes for volume in self.own)
        return sizes if any(sizes) else ()


class Backend(ABC):
    """The methods that change something are called with the group locked."""

    # The word for its copies in the manifest.
    copies_feature: str

    @abstractmethod
    def pool_name(self, settings: StorageClass) -> str | None:
        """The logical volume that holds all of the class's volumes, if there is to be one."""

    @abstractmethod
    def draws_on(self, vg: VolumeGroup, settings: StorageClass) -> set[str]:
        """Where the class's space comes from. Two classes that have a word in common compete."""

    @abstractmethod
    def capacity(
        self, inventory: Inventory, name: str, settings: StorageClass, members: Members
    ) -> ClassCapacity:
        """Pure. Trouble with the group as a whole is left to the caller."""

    @abstractmethod
    def allocate(
        self, group: Group, vg: VolumeGroup, capacity: ClassCapacity, record: Record, size_bytes: int
    ) -> Volume:
        """Make a volume that there is room for. It is still `building`, unless the record says `ready` and
        one command could make all of it. Here and in `grow`, the size is without the header."""

    @abstractmethod
    def grow(self, group: Group, capacity: ClassCapacity, volume: Volume, size_bytes: int) -> Volume:
        """Grow a volume to a size that there is room for."""

    @abstractmethod
    def snapshot(self, source: Volume, name: str, tags: Set[str], borrow: Callable[[], list[Run]]) -> None:
        """Take an LVM snapshot. `borrow` refuses unless there is room for it, and gives extents for one
        that needs its own."""

    @abstractmethod
    def copies_by_snapshot(self, source: Volume, group: Group, copy: Record) -> bool:
        """Whether `snapshot` alone makes this copy, which then outlives its source."""

    @abstractmethod
    def reads_zeros_where_unwritten(self, volume: Volume) -> bool: ...

    @abstractmethod
    def wipe_method(self, wanted: Wipe) -> Wipe: ...

    @abstractmethod
    def conditions(
        self, vg: VolumeGroup, lv: LogicalVolume, settings: StorageClass | None
    ) -> Iterator[Condition]:
        """What is wrong below the filesystem of a volume, or with a pool."""

    @abstractmethod
    def mismatch(self, vg: VolumeGroup, lv: LogicalVolume, settings: StorageClass) -> str | None:
        """Why a logical volume of the right type could still not be adopted into the class."""

    def pool_of(self, vg: VolumeGroup, settings: StorageClass) -> LogicalVolume | None:
        return vg.volumes.get(self.pool_name(settings) or "")

    def pool_disks(self, vg: VolumeGroup, settings: StorageClass) -> frozenset[str]:
        pool = self.pool_of(vg, settings)
        return vg.disks_under(pool) if pool else frozenset()
