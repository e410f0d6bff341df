"""All that this node serves, and finding volumes in it."""

from collections.abc import Iterator

from csi_driver.config import Config, StorageClass
from csi_driver.errors import HeadroomError, NotFound, Unavailable, WrongState
from csi_driver.volumes.state import ids
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.inventory import Volume
from csi_driver.volumes.state.running_jobs import Jobs
from csi_driver.volumes.state.locks import Claims


class Gone(Unavailable):
    """None of the disks of the volume's group is here. `volume` is as it was last seen, if it was."""

    def __init__(self, group: str, volume: Volume | None) -> None:
        super().__init__(f"the device is gone: volume group {group} is no longer on this node")
        self.volume = volume


class Store:
    def __init__(self, config: Config, node_id: str, location: str = "", serving: bool = True) -> None:
        """Unless it is `serving`, another process may be."""
        self.config = config
        self.location = location
        self.node_id = node_id
        self.node_label = ids.node_label(node_id)
        self.groups: dict[str, Group] = {}
        for name, settings in config.classes.items():
            if settings.volume_group not in self.groups:
                self.groups[settings.volume_group] = Group(settings.volume_group, {}, exclusive=serving)
            self.groups[settings.volume_group].classes[name] = settings
        self.jobs = Jobs()
        # The IDs and names that calls are changing.
        self.claims = Claims()
        # The IDs that calls are about to copy from. They may be deleted, but not yet wiped.
        self.sources = Claims()
        # The IDs that calls are building. Any other volume in that state was left by a crash.
        self.building = Claims()

    def group_of(self, volume: Volume) -> Group:
        return self.groups[volume.vg.name]

    def class_of(self, volume: Volume) -> StorageClass | None:
        """None if the configuration no longer has the volume's class on the volume's group."""
        return self.group_of(volume).classes.get(volume.record.class_name)

    def known(self) -> Iterator[Volume]:
        """Every volume as it was last seen, but for those of groups that have gone since."""
        for group in self.groups.values():
            if group.cache.last and not group.cache.is_gone:
                yield from group.cache.last.volumes.values()

    def get(self, id_: str, kind: ids.Kind, fresh: bool = False) -> Volume:
        volume = self.find(id_, fresh) if ids.kind_of(id_) is kind else None
        if volume is None or not volume.visible:
            raise NotFound(f"there is no {kind.noun} {id_!r} on this node")
        return volume

    def find(self, id_: str, fresh: bool = False) -> Volume | None:
        """The volume as it is now, in any state. None only if every group says that it has not got it."""
        likely = [group for group in self.groups.values() if group.cache.last and id_ in group.cache.last.volumes]
        if len(likely) > 1:
            raise WrongState(f"{id_} is in both {likely[0].name} and {likely[1].name}")
        made_in = [group for group in self.groups.values() if self._was_made_in(group, id_)]
        trouble: HeadroomError | None = None
        for group in dict.fromkeys([*likely, *self.groups.values()]):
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
                trouble = Gone(group.name, group.cache.last.volumes.get(id_))
            elif inventory is None and group.cache.last is None and group in made_in:
                trouble = Gone(group.name, None)
        if trouble:
            raise trouble
        return None

    def _was_made_in(self, group: Group, id_: str) -> bool:
        return ids.node_of(id_) == self.node_label and ids.names_group(id_, group.name)

    def named(self, kind: ids.Kind, name: str) -> Volume | None:
        """It asks only the groups where the name was seen, so that one that hangs stops no other."""
        for group in self.groups.values():
            known = group.cache.last.volumes.values() if group.cache.last else ()
            if seen := next((v for v in known if v.record.name == name and v.record.kind is kind), None):
                inventory = group.cache.read()
                if inventory is None:
                    raise Gone(group.name, seen)
                if volume := inventory.named(kind, name):
                    return volume
        return None

    def listing(self, kind: ids.Kind) -> list[Volume]:
        """What callers can see, by ID."""
        inventories = filter(None, (group.cache.read(fresh=True) for group in self.groups.values()))
        volumes = (volume for inventory in inventories for volume in inventory.volumes.values())
        return sorted(
            (v for v in volumes if v.record.kind is kind and v.visible), key=lambda volume: volume.id
        )
