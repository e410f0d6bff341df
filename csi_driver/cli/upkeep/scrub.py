"""`headroom scrub`."""

import time
from pathlib import Path

from csi_driver.cli import show
from csi_driver.cli.upkeep import follow
from csi_driver.cli.upkeep.replace import NOT_APPLIED
from csi_driver.diagnostics.overview import Row
from csi_driver.disks.holders import Holder
from csi_driver.disks.scrub import ScrubVolume, ask, candidates
from csi_driver.errors import InvalidRequest
from csi_driver.lvm import redundancy
from csi_driver.metadata import scrub_tags
from csi_driver.node import Group, Inventory, Node, ownership
from csi_driver.volumes import volume_names
from csi_driver.writer import LvmWriter

SECTOR_BYTES = 512
WARNING = (
    "A repair copies one leg of a mirror over the others, and writes parity anew from the data. "
    "It cannot know which is right."
)


class Result(Row):
    # A volume's ID, or a thin pool's name.
    volume: str
    volume_group: str
    # `planned`, `asked`, `equal`, `differ` or `unchecked`.
    state: str
    mismatched_bytes: int | None = None
    note: str | None = None


def run(config: Path | None, name: str | None, repair: bool, apply: bool, wait: bool, as_json: bool) -> bool:
    """False if legs differ, or could not be compared."""
    node, since = show.open_node(config), int(time.time())
    chosen = _chosen(node, name)
    results = [Result(volume=each.name, volume_group=group.name, state="planned") for group, each in chosen]
    for (group, holder), result in zip(chosen, results, strict=True):
        if any(each.lost for each in redundancy.examine(group.cache.require().vg, holder.lv).parts):
            result.state, result.note = "unchecked", "it lacks a leg"
        elif apply:
            ask(LvmWriter(node), holder.lv, scrub_tags.REPAIR if repair else scrub_tags.CHECK)
            ownership.wake_driver(group.name)
            result.state = "asked"
    asked = [(*pair, result) for pair, result in zip(chosen, results, strict=True) if result.state == "asked"]
    groups = list(dict.fromkeys(group for group, _, _ in asked))
    least: list[int] = []

    def remaining() -> int | None:
        inventories = {group: group.cache.require() for group in groups}
        sizes = [_look(inventories[group], holder, result, since) for group, holder, result in asked]
        # While a scrub pauses for tenants, the kernel shows no progress.
        least[:] = map(min, sizes, least or sizes)
        return sum(least) if any(result.state == "asked" for result in results) else None

    if wait and asked:
        follow.follow(node, groups, remaining)
    if as_json:
        show.print_json(results)
    else:
        _print(results, [WARNING, NOT_APPLIED] * (not apply))
    return not any(result.state in ("differ", "unchecked") for result in results)


def _chosen(node: Node, name: str | None) -> list[tuple[Group, Holder]]:
    inventories = {group: each for group in node.groups.values() if (each := group.cache.read())}
    found = [(group, holder) for group, each in inventories.items() for holder in candidates(group, each)]
    if name is None:
        return found
    pools = [pair for pair in found if volume_names.is_called(pair[1].lv, name)]
    volumes = volume_names.matches(name, list(inventories.values()))
    if not pools and not volumes:
        raise volume_names.not_found(name, list(inventories.values()), node.config.classes)
    if volumes:
        volume = volume_names.only(name, volumes)
        pools = [pair for pair in found if volume.id in (each.id for each in pair[1].volumes)]
    if len(pools) != 1:
        raise InvalidRequest(f"{name} is in several groups" if pools else f"{name} has no legs to compare")
    return pools


def _look(inventory: Inventory, holder: Holder, result: Result, since: int) -> int:
    """Bring the result up to date, and return the bytes still to be checked."""
    lv = inventory.vg.volumes.get(holder.lv.name)
    own = holder.own and inventory.volumes.get(holder.own.id)
    scrub = scrub_tags.read(lv.tags) if lv and not (own and own.record.deleted) else scrub_tags.Scrub()
    if lv and scrub.asked:
        return ScrubVolume(holder).bytes_left(inventory)
    if scrub.ended >= since:
        result.state = "differ" if scrub.mismatches else "equal"
        result.mismatched_bytes = scrub.mismatches * SECTOR_BYTES
    else:
        result.state, result.note = "unchecked", "it lost a leg, was deleted, or cannot be activated"
    return 0


def _print(results: list[Result], last_words: list[str]) -> None:
    table = show.table("VOLUME", "RESULT")
    for each in results:
        words, style = {
            "planned": ("would be repaired", ""),
            "asked": ("left to the driver", ""),
            "equal": ("its legs are equal", "green"),
            "differ": (f"its legs differ, in up to {show.size(each.mismatched_bytes or 0)}", "red"),
            "unchecked": (f"not checked: {each.note}", "yellow"),
        }[each.state]
        table.add_row(show.text(each.volume), show.text(words, style))
    show.console().print(table if results else "There is no RAID volume here.", *last_words, sep="\n")
