"""A volume group's report, sorted into what is ours and what is not."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeVar, TypeVarTuple, cast

from csi_driver.capacity import Hints
from csi_driver.capacity.extents import Held, Run, within, without
from csi_driver.errors import WrongState
from csi_driver.host import mapper
from csi_driver.lvm import LogicalVolume, VolumeGroup
from csi_driver.metadata import State, group_tags, ids
from csi_driver.metadata.volume_tags import Record, read_record

CRYPT_LAYER = "crypt"

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")
_Results = dict[tuple[object, ...], object]


class Volume(NamedTuple):
    """A volume, snapshot or temporary snapshot of ours."""

    record: Record
    lv: LogicalVolume
    vg: VolumeGroup

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def size_bytes(self) -> int:
        """As its user sees it."""
        return self.lv.size_bytes - self.record.header_bytes

    @property
    def held(self) -> Held:
        return self.lv.held

    def data_device(self) -> mapper.Mapping | None:
        """The device that has its user's bytes, if that exists now. Nothing is activated or opened."""
        if self.record.is_encrypted:
            return mapper.by_name(ids.layer_name(CRYPT_LAYER, self.id))
        device = mapper.by_name(self.lv.device_name)
        return device if device and device.uuid == self.lv.device_uuid else None

    @property
    def hints(self) -> Hints:
        return Hints.parse(self.record.hints)

    @property
    def visible(self) -> bool:
        """Whether callers may have its ID: a volume's once it is whole, a snapshot's once it is taken."""
        if self.record.kind is ids.Kind.SNAPSHOT:
            return not self.record.deleted and self.record.state is not State.BUILDING
        return self.record.kind is ids.Kind.VOLUME and self.record.state is State.READY


class Inventory:
    def __init__(self, vg: VolumeGroup, earlier: "Inventory | None" = None) -> None:
        """`earlier` only saves work."""
        self.vg = vg
        self.tags = group_tags.of(vg)
        # See `derived` and `lasting`. Any change but a pool's use gives the group other `disks`.
        self._derived: _Results = {}
        self._lasting: _Results = earlier._lasting if earlier and earlier.vg.disks is vg.disks else {}
        self._by_lv: dict[str, Volume] = {}
        self._by_state: dict[State, list[Volume]] = {state: [] for state in State}
        self.volumes: dict[str, Volume] = {}
        # Ours by their tags, but not to be understood. They count as foreign, and are never touched.
        self.unreadable: dict[str, str] = {}
        # Those whose own tags list unwiped extents.
        self.listing_unwiped: list[Volume] = []
        known = earlier._by_lv if earlier and not earlier.listing_unwiped else {}
        for lv in vg.volumes.values():
            old = known.get(lv.name)
            try:
                same = old and (old.lv is lv or old.lv.tags == lv.tags)
                record = old.record if old and same else read_record(lv.name, lv.tags)
            except WrongState as error:
                self.unreadable[lv.name] = str(error)
            else:
                if record:
                    volume = self.volumes[record.id] = self._by_lv[lv.name] = Volume(record, lv, vg)
                    self._by_state[record.state].append(volume)
                    if not same and group_tags.read_unwiped(lv.tags):
                        self.listing_unwiped.append(volume)

    def get(self, id_: str) -> Volume | None:
        if problem := self.unreadable.get(ids.lv_name_of(id_)):
            raise WrongState(problem)
        return self.volumes.get(id_)

    def named(self, kind: ids.Kind, name: str) -> Volume | None:
        for volume in self.volumes.values():
            record = volume.record
            if (
                record.name == name
                and record.kind is kind
                and not record.deleted
                and record.state is not State.BUILDING
            ):
                return volume
        return None

    def where(self, *states: State) -> list[Volume]:
        return [volume for state in states for volume in self._by_state[state]]

    def of_class(self, name: str) -> list[Volume]:
        """The volumes and snapshots that count against the class's `maxVolumes`, in whatever state."""
        return [v for v in self.volumes.values() if v.record.class_name == name and not v.record.serves]

    def ids_where(self, *states: State) -> frozenset[str]:
        return frozenset(volume.id for volume in self.where(*states))

    def temporary(self) -> list[Volume]:
        return [volume for volume in self.volumes.values() if volume.record.serves]

    def zeroes_for(self, growing: str) -> bool:
        """Whether extents are being zeroed for this volume's ID, or the name of a pool or its metadata."""
        return any(volume.record.zeroes_for == growing for volume in self.where(State.WIPING))

    @cached_property
    def unreserved(self) -> dict[Run, str]:
        """The unwiped extents that have to be reserved before anything is allocated, as LVM calls them free.
        While a disk is leaving, that work decides, and no class is offered a listed extent."""
        vg = self.vg
        if not self.tags.unwiped or not vg.writable or vg.missing_disks or self.tags.leaving:
            return {}
        moving = [run for pvmove in vg.pvmoves for run in (*pvmove.source, *pvmove.target)]
        going = (*self.where(State.DELETED, State.WIPING), *self.temporary())
        held = [run for volume in going for run in (*volume.lv.runs, *volume.lv.inner_runs)]
        # Not while its disk is closed, nor while the volume that it was listed for is still to be removed.
        return {
            run: name
            for run, name in self.tags.unwiped.items()
            if not within([run], moving)
            if run.disk not in vg.disks or (vg.disks[run.disk].allocatable and without([run], held))
        }

    def classic_snapshots_of(self, volume: Volume) -> list[Volume]:
        """Our own, which copies read from."""
        return [v for v in self.temporary() if v.lv.is_classic_snapshot and v.lv.origin == volume.lv.name]

    def foreign(self) -> list[LogicalVolume]:
        return [lv for lv in self.vg.volumes.values() if lv.name not in self._by_lv]

    def _foreign_snapshot_of(self, volume: Volume) -> LogicalVolume | None:
        """LVM would remove it with its origin. Thin snapshots of a thin volume stand alone."""
        found = (lv for lv in self.foreign() if lv.origin == volume.lv.name)
        return next((lv for lv in found if not (lv.is_thin and volume.lv.is_thin)), None)

    def refuse_foreign_snapshots(self, volume: Volume) -> None:
        if lv := self._foreign_snapshot_of(volume):
            raise WrongState(f"{volume.id} is in use: {lv.full_name}, which is not ours, is a snapshot of it")

    @cached_property
    def half_built(self) -> frozenset[str]:
        """The IDs whose space counts as free. One that someone has snapshotted has to stay, and counts."""
        return frozenset(it.id for it in self.where(State.BUILDING) if not self._foreign_snapshot_of(it))


class Projection(NamedTuple):
    """While a disk is on its way out, figures and new volumes go by the group as it will be. So the total
    stands still during the work, and nothing takes the extents that the work needs."""

    inventory: Inventory
    # Why the extents that are free there cannot be had yet.
    obstacle: str | None
    # It lasts no longer than a command, a wipe or a copy, so that a call does well to wait.
    is_brief: bool


def derived(work: Callable[[Inventory, *_Arguments], _T]) -> Callable[[Inventory, *_Arguments], _T]:
    """For a pure function of an inventory that is asked often. The inventory keeps its results."""
    return _remembered(work, lambda inventory: inventory._derived)


def lasting(work: Callable[[Inventory, *_Arguments], _T]) -> Callable[[Inventory, *_Arguments], _T]:
    """`derived` for what does not depend on how full a thin pool is, which changes at every write."""
    return _remembered(work, lambda inventory: inventory._lasting)


def _remembered(
    work: Callable[[Inventory, *_Arguments], _T], results_of: Callable[[Inventory], _Results]
) -> Callable[[Inventory, *_Arguments], _T]:
    def recall(inventory: Inventory, *arguments: *_Arguments) -> _T:
        key = (work, *(tuple(each.items()) if isinstance(each, dict) else each for each in arguments))
        if key not in (results := results_of(inventory)):
            results[key] = work(inventory, *arguments)
        return cast(_T, results[key])

    return recall
