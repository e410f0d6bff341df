"""All that this node serves."""

from csi_driver.config import Config, GroupSettings, StorageClass
from csi_driver.metadata import ids
from csi_driver.node.group import Group
from csi_driver.node.inventory import Volume
from csi_driver.node.jobs import RunningJobs
from csi_driver.node.locks import Operations
from csi_driver.node.lookup import Lookup


class Node:
    def __init__(self, config: Config, node_id: str, location: str = "", serving: bool = True) -> None:
        """Unless it is `serving`, another process may be."""
        self.config, self.location = config, location
        self.node_id, self.node_label = node_id, ids.node_label(node_id)
        by_group: dict[str, dict[str, StorageClass]] = {}
        for name, settings in config.classes.items():
            by_group.setdefault(settings.volume_group, {})[name] = settings
        self.groups = {
            name: Group(
                name, classes, serving, config.volume_groups.get(name, GroupSettings()), self.node_label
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
