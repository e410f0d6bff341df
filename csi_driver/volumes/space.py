"""How much a class has room for: its figures, and refusing what does not fit."""

import logging
from collections.abc import Callable

from csi_driver.capacity.figures import Figures
from csi_driver.errors import Exhausted, HeadroomError
from csi_driver.volumes.books import Books, books_of
from csi_driver.volumes.group import Group
from csi_driver.volumes.inventory import Inventory
from csi_driver.volumes.records import State
from csi_driver.volumes.settling import read_settled
from csi_driver.volumes.store import Store
from csi_driver.volumes.waiting import Pending

log = logging.getLogger(__name__)


def figures(store: Store, name: str) -> Figures:
    """Fresh figures. Trouble is given as nothing available: on an error, callers keep their last answer."""
    settings = store.config.classes.get(name)
    if settings is None:
        return Figures()
    group = store.groups[settings.volume_group]
    try:
        inventory = read_settled(store, group)
    except HeadroomError as error:
        return _reported(group, name, group.reported.get(name, Figures()).blocked(str(error)))
    return figures_in(group, inventory, name)


def figures_in(group: Group, inventory: Inventory | None, name: str) -> Figures:
    if inventory is None:
        return _reported(group, name, Figures().blocked(f"volume group {group.name} is not on this node"))
    # Leaving out what is being built gives the figures from before those calls, with no wait for them.
    building = {volume.id for volume in inventory.where(State.BUILDING)}
    return _reported(group, name, books_of(inventory, name, group.classes[name], building).figures)


def _reported(group: Group, name: str, now: Figures) -> Figures:
    """Log why a class has nothing available, once for each reason."""
    before = group.reported.get(name, Figures())
    group.reported[name] = now
    if now.obstacle and now.obstacle != before.obstacle:
        log.warning("class %s has nothing available: %s", name, now.obstacle)
    elif before.obstacle and not now.obstacle:
        log.info("class %s: %s", name, now)
    return now


def require(
    group: Group,
    inventory: Inventory,
    name: str,
    fits: Callable[[Books], bool],
    what: str,
    refusal: type[HeadroomError],
) -> Books:
    """The class's books, if `what` fits now. It is pending if it will fit when wipes and copies end."""
    settings = group.classes[name]
    books = books_of(inventory, name, settings)
    if fits(books):
        return books
    message = f"class {name} has no room for {what}: {_reported(group, name, books.figures)}"
    leaving = {volume.id for volume in (*inventory.where(State.DELETED, State.WIPING), *inventory.scratch())}
    if leaving and fits(books_of(inventory, name, settings, leaving)):
        raise Pending(f"{message}; there will be once a wipe or a copy ends")
    raise refusal(message)


def for_volume(group: Group, inventory: Inventory, name: str, size_bytes: int) -> Books:
    def fits(books: Books) -> bool:
        return size_bytes <= books.figures.available

    return require(group, inventory, name, fits, f"{size_bytes} bytes", Exhausted)
