"""What hints mean on this node: whether a volume may be here at all, and on which disks."""

import contextlib
from collections.abc import Iterable

from csi_driver.capacity.choice import ANYWHERE, Choice
from csi_driver.capacity.hints import Hint, Hints, is_within
from csi_driver.errors import HeadroomError
from csi_driver.node import Inventory, Node, Volume


def unmet(node: Node, hints: Hints) -> str | None:
    """Why a required hint keeps the volume off this node. Call it with no group locked."""
    for hint in hints.required:
        if hint.key == "location" and not is_within(node.location, hint.value):
            return f"{hint} is not met: this node's location is {node.location or 'not set'}"
        if hint.key == "near" and not _is_on_node(node, hint.value):
            return f"{hint} is not met: no such volume is on this node"
    return None


def _is_on_node(node: Node, name: str) -> bool:
    for group in node.groups.values():
        with contextlib.suppress(HeadroomError):
            if (inventory := group.cache.read()) and _called(name, inventory.volumes.values()):
                return True
    return False


def choice_of(inventory: Inventory, hints: Hints, growing: Volume | None = None) -> Choice:
    """The disks for a new volume with these hints, or for more of one that is `growing`."""
    if not hints and growing is None:
        return ANYWHERE
    vg = inventory.vg
    own_id, own_disks = (growing.id, vg.disks_under(growing.lv)) if growing else ("", frozenset())
    others = [v for v in inventory.volumes.values() if v.id != own_id and not v.record.deleted]

    def under(volumes: Iterable[Volume]) -> frozenset[str]:
        return frozenset().union(*(vg.disks_under(volume.lv) for volume in volumes))

    def against(hint: Hint) -> frozenset[str]:
        match hint.key:
            case "diskTag":
                return frozenset(disk.uuid for disk in vg.disks.values() if hint.value not in disk.tags)
            case "apart":
                # More of a volume on a disk that it has shares nothing new.
                return under(_called(hint.value, others)) - own_disks
            case "near" if near := under(_called(hint.value, others)):
                return frozenset(vg.disks) - near
        return frozenset()

    # Another volume's hint to keep apart from this one is only a preference here: a create that has
    # no required hint must succeed wherever there is room.
    names = hints.names | {own_id}
    averse = (v for v in others if v.record.hints and not names.isdisjoint(v.hints.values("apart")))
    binding = [hint for hint in hints.required if hint.key != "near"]
    shunned = [under(averse) - own_disks, *(against(hint) for hint in hints if hint not in binding)]
    return Choice(frozenset().union(*map(against, binding)), tuple(filter(None, shunned)))


def _called(name: str, volumes: Iterable[Volume]) -> list[Volume]:
    return [v for v in volumes if not v.record.deleted and (v.id == name or name in v.hints.names)]
