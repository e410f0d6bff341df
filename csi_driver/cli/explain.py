"""`headroom explain`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from csi_driver.capacity.account import Part
from csi_driver.classes.disks import how_to_open
from csi_driver.cli import explain_volume, show
from csi_driver.diagnostics import explanations
from csi_driver.diagnostics.disks import learn_why_absent
from csi_driver.diagnostics.explanations import Explanation
from csi_driver.errors import InvalidRequest
from csi_driver.node import Node, Volume
from csi_driver.volumes import info, volume_names

BAR_WIDTH = 36
# The fields of a disk's use, in the order in which they are drawn.
_USES = {
    "foreign": ("▒", "magenta"),
    "outside": ("─", "dim"),
    "shared": ("▓", "cyan"),
    "ours": ("█", "blue"),
    "free": ("░", "green"),
    "stranded": ("·", "yellow"),
}
_MEANINGS = {
    Part.LABELS: "LVM's labels, and the ends of the disks",
    Part.OVERPROVISION: "promised beyond the pool's size",
    Part.FOREIGN: "held by volumes that are not Headroom's",
    Part.OUTSIDE: "outside the class's share of its disks",
    Part.STRANDED: "what legs have beyond the smallest",
    Part.METADATA: "RAID metadata and headers, set aside for maxVolumes",
    Part.REDUNDANCY: "copies and parity",
    Part.SPARE: "the setting spare",
    Part.QUOTA: "above the setting quota",
    Part.UNUSABLE: "see the note below",
    Part.ROUNDING: "less than one step",
    Part.USED: "volumes and snapshots",
    Part.WIPING: "deleted, and not yet wiped",
    Part.SHARED: "taken by other classes, or lent to copies",
    Part.BLOCKED: "see the note below",
}


def run(config: Path | None, what: str | None, more_disks: Sequence[int], as_json: bool) -> None:
    node = show.open_node(config)
    name = what or node.config.default_class or ""
    if settings := node.config.classes.get(name):
        group = node.groups[settings.volume_group]
        learn_why_absent(node)
        explanation = explanations.explain(group, group.cache.read(), name, more_disks)
        if as_json:
            show.print_json(explanation)
        else:
            show.console().print(*drawing(explanation), sep="\n")
        return
    volume = _volume(node, name)
    if more_disks:
        raise InvalidRequest("--add-disk is for a class, and this is a volume")
    if as_json:
        show.print_json(msgspec.Raw(info.document(volume)))
    else:
        show.console().print(*explain_volume.drawing(node, volume), sep="\n")


def _volume(node: Node, name: str) -> Volume:
    inventories = list(filter(None, (group.cache.read() for group in node.groups.values())))
    found = volume_names.matches(name, inventories)
    if not found:
        raise volume_names.not_found(name, inventories, node.config.classes)
    return volume_names.only(name, found)


def drawing(now: Explanation) -> Iterator[RenderableType]:
    yield Text(f"Class {now.class_name}: {now.layout} on volume group {now.volume_group}\n", "bold")
    if now.shares:
        yield from (_shares(now), "")
    if now.legs:
        yield from (_disks(now), _legend(now))
    if now.raw:
        yield from (_account(now), "")
    yield from map(show.text, _remarks(now))
    if then := now.with_added_disks:
        if not now.legs and any(each.classes == [now.class_name] for each in now.shares):
            yield Text("\nWith the new disks, the pool can grow into a larger share:\n", "bold")
            yield _shares(then)
            return
        if not now.legs:
            yield "\nA new disk changes nothing here" + (
                ", until `lvextend` gives it to the pool." if now.raw else "."
            )
            return
        gain = f"{show.size(then.total - now.total)} more" if then.total > now.total else "no more"
        figures = f"total {show.size(then.total)}, available {show.size(then.available)}"
        yield Text(f"\nWith the new disks: {figures}. That is {gain}.\n", "bold")
        yield _disks(then)


def _shares(of: Explanation) -> Table:
    """The bars follow each other, so that together they are the group."""
    table = show.table("", "", "", "", right=(1, 2))
    whole, before = sum(each.size for each in of.shares), 0
    for each in of.shares:
        # Rounding leaves a few extents even where the shares come to 100%.
        if each.classes or 200 * each.size > whole:
            parts = [(before, " ", ""), (each.size - each.free, *_USES["ours"]), (each.free, *_USES["free"])]
            table.add_row(
                ", ".join(each.classes) or "no class",
                "the rest" if each.percent is None else f"{each.percent:g}%",
                show.size(each.size),
                show.bar(parts, whole, BAR_WIDTH),
                style="bold" if of.class_name in each.classes else "",
            )
        before += each.size
    return table


def _disks(of: Explanation) -> Table:
    table = show.table("", "", "", "", right=[2])
    largest = max((disk.size for leg in of.legs for disk in leg.disks), default=0)
    for number, leg in enumerate(of.legs, start=1):
        label = f"leg {number}"
        for disk in leg.disks:
            parts = [(getattr(disk, use), *look) for use, look in _USES.items()]
            table.add_row(
                label, show.text(disk.path), show.size(disk.size), show.bar(parts, largest, BAR_WIDTH)
            )
            label = ""
        if not leg.disks:
            table.add_row(label, Text("no disk", "red"))
    return table


def _legend(of: Explanation) -> Text:
    seen = [use for use in _USES if any(getattr(disk, use) for leg in of.legs for disk in leg.disks)]
    return Text("   ").join(Text.assemble(_USES[use], f" {use}") for use in seen) + "\n"


def _account(of: Explanation) -> Table:
    table = show.table("", "", "", "", right=(1, 2))

    def add(label: str, count: int, meaning: str = "") -> None:
        table.add_row(
            label, show.size(count), Text(f"{count:,}", "dim"), meaning, style="" if meaning else "bold"
        )

    add("  raw", of.raw)
    for part, count in of.parts.items():
        if part is Part.USED:
            add("= total", of.total)
        if part is Part.AVAILABLE:
            add("= available", count)
        elif count or part is Part.USED:
            add(f"{'+' if count < 0 else '-'} {part}", abs(count), _MEANINGS[part])
    return table


def _remarks(of: Explanation) -> Iterator[str]:
    if of.parts[Part.STRANDED]:
        number, leg = min(enumerate(of.legs, start=1), key=lambda pair: pair[1].size)
        yield f"All legs fill alike, so the smallest sets the total: leg {number}, of {show.size(leg.size)}."
    if of.pool_disks:
        yield f"The pool lies on {', '.join(of.pool_disks)}."
    for each in of.pool_use:
        yield f"Its {each.part} is {each.percent:g}% full. If it needs room: {each.advice}"
    explained = (*of.closed_disks, *of.extra_partitions)
    if untagged := [disk for disk in of.unused_disks if disk not in explained and disk.startswith("/")]:
        yield f"The class may not use {', '.join(untagged)}: see its diskTag, and `pvs -o +pv_tags`."
    if of.extra_partitions:
        yield f"The class may not use {', '.join(of.extra_partitions)}: it uses one partition of each drive."
    if of.closed_disks and (advice := how_to_open(of.closed_disks)) not in (of.note or ""):
        yield f"{advice}."
    if of.shares_with:
        yield f"It shares its space with {', '.join(of.shares_with)}, so the total is as if it were alone."
        if of.legs:
            yield "A `share` for each would give them exact ledgers."
    if of.note:
        yield f"Note: {of.note}."
