"""A volume group's report, sorted into what is ours and what is not."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from csi_driver.capacity.extents import Held
from csi_driver.capacity.hints import Hints
from csi_driver.errors import WrongState
from csi_driver.host import mapper
from csi_driver.lvm.changes import activation
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.metadata import ids
from csi_driver.metadata.states import State
from csi_driver.metadata.volume_tags import Record, read_record

CRYPT_LAYER = "crypt"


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

    def open_device(self) -> mapper.Mapping:
        return activation.open_device(self.vg, self.lv)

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
        # For what is worked out from this inventory alone, and asked for often.
        self.memo: dict[Hashable, Any] = {}
        # The same for what does not depend on how full a thin pool is, which changes at every write. Any
        # other change to the group gives it other `disks`.
        self.lasting_memo: dict[Hashable, Any] = (
            earlier.lasting_memo if earlier and earlier.vg.disks is vg.disks else {}
        )
        self._by_lv: dict[str, Volume] = {}
        self._by_state: dict[State, list[Volume]] = {state: [] for state in State}
        self.volumes: dict[str, Volume] = {}
        # Ours by their tags, but not to be understood. They count as foreign, and are never touched.
        self.unreadable: dict[str, str] = {}
        known = earlier._by_lv if earlier else {}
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

    def classic_snapshots_of(self, volume: Volume) -> list[Volume]:
        """Our own, which copies read from."""
        return [v for v in self.temporary() if v.lv.is_classic_snapshot and v.lv.origin == volume.lv.name]

    def foreign(self) -> list[LogicalVolume]:
        return [lv for lv in self.vg.volumes.values() if lv.name not in self._by_lv]
