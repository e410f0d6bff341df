"""How much a class has room for: its figures, and refusing what does not fit."""

from collections.abc import Callable

from csi_driver.capacity.choice import ANYWHERE
from csi_driver.capacity.figures import Figures
from csi_driver.capacity.hints import NO_HINTS, Hints
from csi_driver.classes import hint_rules
from csi_driver.classes.backend import ClassCapacity
from csi_driver.classes.backends import backend_of
from csi_driver.classes.capacity import capacity_of
from csi_driver.disks.replace.projection import projected
from csi_driver.errors import Exhausted, HeadroomError
from csi_driver.metadata.states import State
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory, Volume
from csi_driver.node.jobs import Pending


def figures_in(group: Group, inventory: Inventory | None, name: str, hints: Hints = NO_HINTS) -> Figures:
    """Of the hints, only those that are about disks count here."""
    if inventory is None and (stale := group.cache.stale):
        return group.figure_log.note(name, Figures().blocked(stale.reason))
    if inventory is None:
        why = f": {group.why_absent or '`headroom disks` says why'}" if group.patterns else ""
        return group.figure_log.note(
            name, Figures().blocked(f"volume group {group.name} is not on this node{why}")
        )
    # Leaving out what is being built gives the figures from before those calls, with no wait for them.
    building = inventory.ids_where(State.BUILDING)
    capacity = capacity_of(inventory, group.classes, name, building)
    if unrecorded := _unrecorded(group):
        return group.figure_log.note(name, capacity.figures.blocked(unrecorded))
    group.figure_log.note(name, capacity.figures)
    return _hinted(capacity, group, inventory, name, hints.required).figures if hints else capacity.figures


def _unrecorded(group: Group) -> str | None:
    """With no record, the group could be made anew while its disks are away, so it gets no data."""
    return group.record.failure and f"volume group {group.name}: {group.record.failure}"


def _hinted(
    capacity: ClassCapacity,
    group: Group,
    inventory: Inventory,
    name: str,
    hints: Hints,
    growing: Volume | None = None,
) -> ClassCapacity:
    settings, inventory = group.classes[name], projected(inventory, group.classes)
    choice = hint_rules.choice_of(inventory, hints, growing and inventory.volumes.get(growing.id, growing))
    if choice == ANYWHERE:
        return capacity
    return capacity.within(
        choice, backend_of(settings).pool_disks(inventory.vg, settings), growing is not None
    )


def require(
    group: Group,
    inventory: Inventory,
    name: str,
    fits: Callable[[ClassCapacity], bool],
    what: str,
    refusal: type[HeadroomError],
    hints: Hints = NO_HINTS,
    growing: Volume | None = None,
) -> ClassCapacity:
    """The class's capacity, if `what` fits now. It is pending if it will fit when wipes and copies end, or
    when a brief step of the work on the disks does."""
    if unrecorded := _unrecorded(group):
        raise refusal(f"class {name} has no room for {what}: {unrecorded}")
    plain = capacity_of(inventory, group.classes, name)
    capacity = _hinted(plain, group, inventory, name, hints, growing)
    if fits(capacity):
        return capacity
    message = f"class {name} has no room for {what}: {group.figure_log.note(name, plain.figures)}"
    if capacity.figures != plain.figures:
        message += f", and {capacity.figures.room} where {str(hints.required)!r} allows"
    leaving = {
        volume.id for volume in (*inventory.where(State.DELETED, State.WIPING), *inventory.temporary())
    }
    later = capacity_of(inventory, group.classes, name, leaving)
    if (leaving or later.soon) and fits(_hinted(later.soon or later, group, inventory, name, hints, growing)):
        raise Pending(
            f"{message}; there will be once {'that step' if later.soon else 'a wipe or a copy'} ends"
        )
    raise refusal(message)


def room_to_grow(group: Group, inventory: Inventory, volume: Volume) -> int:
    if _unrecorded(group):
        return 0
    name = volume.record.class_name
    return _hinted(
        capacity_of(inventory, group.classes, name), group, inventory, name, volume.hints, volume
    ).figures.room


def for_volume(
    group: Group, inventory: Inventory, name: str, size_bytes: int, hints: Hints = NO_HINTS
) -> ClassCapacity:
    def fits(capacity: ClassCapacity) -> bool:
        return size_bytes <= capacity.figures.available

    return require(group, inventory, name, fits, f"{size_bytes} bytes", Exhausted, hints)
