"""How much a class has room for: its figures, and refusing what does not fit."""

import time
from collections.abc import Callable
from typing import NamedTuple

from csi_driver.capacity import NO_HINTS, Figures, Hints
from csi_driver.capacity.choice import ANYWHERE
from csi_driver.classes import hint_rules
from csi_driver.classes.backend import ClassCapacity
from csi_driver.classes.backends import backend_of
from csi_driver.classes.capacity import capacity_in
from csi_driver.errors import Exhausted, HeadroomError
from csi_driver.metadata import State
from csi_driver.node import Group, Inventory, Pending, Volume

Fits = Callable[[ClassCapacity], bool]


def figures_in(group: Group, inventory: Inventory | None, name: str, hints: Hints = NO_HINTS) -> Figures:
    """Of the hints, only those that are about disks count here."""
    if inventory is None and (stale := group.cache.stale):
        return group.figure_log.note(name, Figures().blocked(stale.reason))
    if inventory is None:
        why = f": {group.why_absent or '`headroom disks` says why'}" if group.patterns else ""
        figures = Figures().blocked(f"volume group {group.name} is not on this node{why}")
        return group.figure_log.note(name, figures)
    # Leaving out what is being built gives the figures from before those calls, with no wait for them.
    capacity = capacity_in(group, inventory, name, inventory.half_built)
    if unrecorded := _unrecorded(group):
        return group.figure_log.note(name, capacity.figures.blocked(unrecorded))
    group.figure_log.note(name, capacity.figures)
    return (Space(group, inventory, name, hints.required).hinted(capacity) if hints else capacity).figures


def leaving_ids(inventory: Inventory) -> frozenset[str]:
    """The volumes whose space comes back when wipes and copies end."""
    temporary = {each.id for each in inventory.temporary()}
    return frozenset(inventory.ids_where(State.DELETED, State.WIPING) | temporary)


def _unrecorded(group: Group) -> str | None:
    """With no record, the group could be made anew while its disks are away, so it gets no data."""
    return group.record.failure and f"volume group {group.name}: {group.record.failure}"


class Space(NamedTuple):
    """A class's room for a new volume that has these hints, or for more of one that is `growing`."""

    group: Group
    inventory: Inventory
    name: str
    hints: Hints = NO_HINTS
    growing: Volume | None = None

    def hinted(self, capacity: ClassCapacity) -> ClassCapacity:
        settings, then = self.group.classes[self.name], self.group.projected(self.inventory)
        growing = self.growing and then.volumes.get(self.growing.id, self.growing)
        if (choice := hint_rules.choice_of(then, self.hints, growing)) == ANYWHERE:
            return capacity
        return capacity.within(
            choice, backend_of(settings).pool_disks(then.vg, settings), growing is not None
        )

    def require(self, fits: Fits, what: str, refusal: type[HeadroomError] = Exhausted) -> ClassCapacity:
        """The class's capacity, if `what` fits now. It is pending if it will fit when wipes and copies end,
        or when a brief step of the work on the disks does."""
        group, inventory, name, hints, _ = self
        if unrecorded := _unrecorded(group):
            raise refusal(f"class {name} has no room for {what}: {unrecorded}")
        plain = capacity_in(group, inventory, name)
        if fits(capacity := self.hinted(plain)):
            if plain.built and not fits(self.hinted(plain.built)):
                group.pools_to_spread.add(name)
                group.room_wanted_at = time.monotonic()
                group.passes.wake()
                raise Pending(f"the thin pool of class {name} is growing onto new disks, to hold {what}")
            return capacity
        message = f"class {name} has no room for {what}: {group.figure_log.note(name, plain.figures)}"
        if capacity.figures != plain.figures:
            message += f", and {capacity.figures.room} where {str(hints.required)!r} allows"
        leaving = leaving_ids(inventory)
        later = capacity_in(group, inventory, name, leaving)
        if (leaving or later.soon) and fits(self.hinted(later.soon or later)):
            group.room_wanted_at = time.monotonic()
            awaited = "that step" if later.soon else "a wipe or a copy"
            raise Pending(f"{message}; there will be once {awaited} ends")
        raise refusal(message)

    def for_volume(self, size_bytes: int) -> ClassCapacity:
        return self.require(lambda capacity: size_bytes <= capacity.figures.available, f"{size_bytes} bytes")

    def room_to_grow(self) -> int:
        plain = capacity_in(self.group, self.inventory, self.name)
        return 0 if _unrecorded(self.group) else self.hinted(plain).figures.room
