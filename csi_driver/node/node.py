"""All that this node serves, and finding a volume in whichever group it is."""

from collections.abc import Iterable, Iterator

from csi_driver.config import Config, GroupSettings, StorageClass
from csi_driver.errors import HeadroomError, NotFound, Unavailable, WrongState
from csi_driver.metadata import State, ids
from csi_driver.node import import_orders, ownership
from csi_driver.node.group import Group, Projector
from csi_driver.node.inventory import Volume
from csi_driver.node.jobs import RunningJobs
from csi_driver.node.locks import Operations


class Gone(Unavailable):
    """None of the disks of the volume's group is here, or only stale ones. `volume` is as it was last seen,
    if it was."""

    def __init__(self, group: Group, volume: Volume | None) -> None:
        absent = f"the device is gone: volume group {group.name} is no longer on this node"
        super().__init__(stale.reason if (stale := group.cache.stale) else absent)
        self.volume = volume


class Lookup:
    def __init__(self, groups: list[Group], node_label: str) -> None:
        self._groups, self._node_label = groups, node_label

    def known(self) -> Iterator[Volume]:
        """Every volume as it was last seen, but for those of groups that have gone since."""
        for group in self._groups:
            if group.cache.last and not group.cache.is_gone:
                yield from group.cache.last.volumes.values()

    def get(self, id_: str, kind: ids.Kind, fresh: bool = False) -> Volume:
        volume = self.find(id_, fresh) if ids.kind_of(id_) is kind else None
        if volume is None or not volume.visible:
            raise NotFound(f"there is no {kind.noun} {id_!r} on this node")
        return volume

    def find(self, id_: str, fresh: bool = False) -> Volume | None:
        """The volume as it is now, in any state. None only if every group says that it has not got it."""
        likely = [group for group in self._groups if group.cache.last and id_ in group.cache.last.volumes]
        if len(likely) > 1:
            raise WrongState(f"{id_} is in both {likely[0].name} and {likely[1].name}")
        trouble: HeadroomError | None = None
        for group in dict.fromkeys([*likely, *self._groups]):
            try:
                inventory = group.cache.read(fresh=fresh)
            except HeadroomError as error:
                if group in likely:
                    raise
                trouble = error
                continue
            if inventory and (volume := inventory.get(id_)):
                return volume
            if inventory is None and group in likely and group.cache.last:
                trouble = Gone(group, group.cache.last.volumes.get(id_))
            elif inventory is None and group.cache.last is None and self._is_from(group, id_):
                trouble = Gone(group, None)
        for group in self._groups if ids.node_of(id_) != self._node_label else ():
            if import_orders.read(group.name):
                trouble = trouble or Unavailable(f"{id_} may be among the volumes that are being imported")
        if trouble:
            raise trouble
        return None

    def _is_from(self, group: Group, id_: str) -> bool:
        """For a group that has not been served since the start."""
        if (stale := group.cache.stale) and id_ in stale.inventory.volumes:
            return True
        if group.record.is_given_up:
            return False
        if ids.node_of(id_) in group.record.read_if_sound().makers:
            return True
        return ids.node_of(id_) == self._node_label and ids.names_group(id_, group.name)

    def named(self, kind: ids.Kind, name: str) -> Volume | None:
        """It asks only the groups where the name was seen, so that one that hangs stops no other."""
        for group in self._groups:
            known = group.cache.last.volumes.values() if group.cache.last else ()
            if seen := next((v for v in known if v.record.name == name and v.record.kind is kind), None):
                inventory = group.cache.read()
                if inventory is None and group.cache.last:
                    raise Gone(group, seen)
                if inventory and (volume := inventory.named(kind, name)):
                    return volume
        return None

    def listing(self, kind: ids.Kind) -> list[Volume]:
        """What callers can see, by ID."""
        inventories = filter(None, (group.cache.read(fresh=True) for group in self._groups))
        volumes = (volume for inventory in inventories for volume in inventory.volumes.values())
        return sorted(
            (v for v in volumes if v.record.kind is kind and v.visible), key=lambda volume: volume.id
        )


class Node:
    def __init__(
        self, config: Config, node_id: str, location: str, serving: bool, project: Projector, is_driver: bool
    ) -> None:
        """Unless it is `serving`, another process may be. A command that serves is no driver, and `node_id`
        is then a guess."""
        self.is_driver = is_driver
        self.config, self.location = config, location
        self.node_id, self.node_label = node_id, ids.node_label(node_id)
        owner = self.node_label if is_driver else ownership.known_node_label()
        by_group: dict[str, dict[str, StorageClass]] = {}
        for name, settings in config.classes.items():
            by_group.setdefault(settings.volume_group, {})[name] = settings
        self.groups = {
            name: Group(
                name, classes, serving, config.volume_groups.get(name, GroupSettings()), project, owner
            )
            for name, classes in by_group.items()
        }
        self.lookup = Lookup(list(self.groups.values()), self.node_label)
        self.operations = Operations()
        self.jobs = RunningJobs([group.passes.wake for group in self.groups.values()])

    def group_of(self, volume: Volume) -> Group:
        return self.groups[volume.vg.name]

    def class_of(self, volume: Volume) -> StorageClass | None:
        """None if the configuration no longer has the volume's class on the volume's group."""
        return self.group_of(volume).classes.get(volume.record.class_name)

    def being_read(self) -> frozenset[str]:
        """The IDs that copies need, in whichever group. Running calls are checked before tags. A call writes
        its tags before it ends, so this order cannot miss it."""
        by_calls = self.operations.sources.now()
        return by_calls | sources_of(self.lookup.known())


def sources_of(volumes: Iterable[Volume]) -> frozenset[str]:
    return frozenset(
        record.source
        for record, _, _ in volumes
        if record.source and (record.serves or record.state in (State.BUILDING, State.COPYING))
    )
