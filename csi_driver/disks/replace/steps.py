"""The steps of a plan. A command prints them, and `jobs/disk_steps.py` carries them out."""

from collections.abc import Mapping
from dataclasses import dataclass

from csi_driver.capacity.extents import Leg
from csi_driver.lvm.model import LogicalVolume, Part, VolumeGroup
from csi_driver.metadata.orders import Order


@dataclass(frozen=True)
class AddDisk:
    """Add the new disk, which has its label, to the group."""

    order: Order


@dataclass(frozen=True)
class Rejoin:
    """Take back a disk that has returned, and bring its legs up to date."""

    order: Order


@dataclass(frozen=True)
class AwaitSync:
    part: str


@dataclass(frozen=True)
class AwaitRemoval:
    """A deleted volume or a temporary snapshot, which its own job removes."""

    lv: LogicalVolume


@dataclass(frozen=True)
class Discard:
    """Remove what cannot be wiped, as part of it is on a missing disk. Its other extents are wiped after."""

    lv: LogicalVolume
    # The thin volumes or classic snapshots that go with it.
    dependents: tuple[LogicalVolume, ...]
    # False if its user had deleted it.
    lost: bool


@dataclass(frozen=True)
class Rebuild:
    """Fill a new leg from the others, in place of this one."""

    lv: LogicalVolume
    part: Part
    leg: int
    target: Leg
    # The old leg's disk, if that is here but gives errors.
    failing: str = ""


@dataclass(frozen=True)
class DropMissingLegs:
    """Make every leg that touches a missing disk vacant, which frees what it has on other disks."""

    # By `PART/NUMBER`, those freed extents.
    freed: Mapping[str, Leg]


@dataclass(frozen=True)
class RemoveMissingDisks:
    """Take the missing disks, which hold nothing any more, out of the group."""

    disks: tuple[str, ...]


@dataclass(frozen=True)
class TagDisk:
    disk: str
    tags: frozenset[str]


@dataclass(frozen=True)
class Move:
    """Copy extents of one leg. The volume keeps all its legs meanwhile."""

    # None for LVM's spare.
    lv: LogicalVolume | None
    part: Part
    leg: int
    source: Leg
    target: Leg


@dataclass(frozen=True)
class WipeDisk:
    """Hand the extents that our volumes have left on a disk to a wipe."""

    disk: str
    runs: Leg


@dataclass(frozen=True)
class RemoveDisk:
    """Take a disk that is here, and empty, out of the group."""

    order: Order


@dataclass(frozen=True)
class Finish:
    order: Order


Step = (
    AddDisk
    | Rejoin
    | AwaitSync
    | AwaitRemoval
    | Discard
    | Rebuild
    | DropMissingLegs
    | RemoveMissingDisks
    | TagDisk
    | Move
    | WipeDisk
    | RemoveDisk
    | Finish
)


@dataclass(frozen=True)
class Blocker:
    """What keeps a disk in the group, until an operator decides."""

    # A volume's ID, a foreign volume's name, or a disk.
    name: str
    reason: str
    # The logical volume that holds its extents.
    holder: str = ""
    # There is no place for it, so the order is not given at all.
    refuses: bool = False
    # `lose` or `move`, if that option would settle it.
    option: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


@dataclass(frozen=True)
class Observed:
    """What a plan needs beyond LVM's metadata."""

    # By part and number, the legs that the kernel has dropped.
    failing: frozenset[tuple[str, int]] = frozenset()
    # The logical volumes that have too few legs left, counting those that are dropped or being rebuilt.
    unreadable: frozenset[str] = frozenset()
    # Those of them that could be read from a stale leg.
    stale: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    # Those that wait for no other step.
    ready: tuple[Step, ...]
    left: tuple[Blocker, ...]
    # The group once all steps are done.
    after: VolumeGroup
    # Why nothing can be allocated until more steps are done.
    obstacle: str | None = None
    # It lasts no longer than a command, a wipe or a copy, so that a call does well to wait.
    obstacle_is_brief: bool = False
