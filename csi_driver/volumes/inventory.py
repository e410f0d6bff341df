"""A volume group's report, sorted into what is ours and what is not."""

from dataclasses import dataclass

from csi_driver.capacity.extents import Held
from csi_driver.errors import WrongState
from csi_driver.lvm.state import LogicalVolume, VolumeGroup
from csi_driver.volumes import ids
from csi_driver.volumes.records import Record, State, read_record


@dataclass(frozen=True)
class Volume:
    """A volume, snapshot or scratch volume of ours."""

    record: Record
    lv: LogicalVolume
    vg: VolumeGroup

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def size_bytes(self) -> int:
        return self.lv.size_bytes

    @property
    def held(self) -> Held:
        return Held(self.lv.size_bytes, self.lv.legs)

    @property
    def visible(self) -> bool:
        """Whether callers may have its ID: a volume's once it is whole, a snapshot's once it is taken."""
        if self.record.kind is ids.Kind.SNAPSHOT:
            return not self.record.deleted and self.record.state is not State.BUILDING
        return self.record.kind is ids.Kind.VOLUME and self.record.state is State.READY


class Inventory:
    def __init__(self, vg: VolumeGroup) -> None:
        self.vg = vg
        self.volumes: dict[str, Volume] = {}
        # Ours by their tags, but not to be understood. They count as foreign, and are never touched.
        self._unreadable: dict[str, str] = {}
        for lv in vg.volumes.values():
            try:
                record = read_record(lv.name, lv.tags)
            except WrongState as error:
                self._unreadable[lv.name] = str(error)
            else:
                if record:
                    self.volumes[record.id] = Volume(record, lv, vg)

    def get(self, id_: str) -> Volume | None:
        if problem := self._unreadable.get(ids.lv_name_of(id_)):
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
        return [volume for volume in self.volumes.values() if volume.record.state in states]

    def scratch(self) -> list[Volume]:
        return [volume for volume in self.volumes.values() if volume.record.kind is ids.Kind.SCRATCH]

    def foreign(self) -> list[LogicalVolume]:
        ours = {volume.lv.name for volume in self.volumes.values()}
        return [lv for lv in self.vg.volumes.values() if lv.name not in ours]
