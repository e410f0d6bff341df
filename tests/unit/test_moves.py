"""The plan for a disk that leaves, on groups that are built in memory."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csi_driver.capacity.extents import Run, merged, per_disk, section, without
from csi_driver.capacity.layouts import layout_of
from csi_driver.classes.capacity import capacity_of
from csi_driver.disks import sync_rates
from csi_driver.disks.discovery import blank
from csi_driver.disks.replace import outcome, planner
from csi_driver.disks.replace.disk_steps import WipeDisk
from csi_driver.disks.replace.move import Move
from csi_driver.disks.replace.replace_job import Backlog
from csi_driver.host.targets import Raid
from csi_driver.lvm.model import Part
from csi_driver.metadata import group_tags, orders, scrub_tags
from csi_driver.metadata.orders import Action, Former, Order
from csi_driver.node.inventory import Inventory
from csi_driver.node.rate_limit import RateLimit
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, striped
from tests.unit.groups import inventory_of, logical_volume, ours, record
from tests.unit.model import storage_class


class Node:
    """Its volumes are placed by the classes' own ledgers."""

    def __init__(self, sizes, **classes):
        self.classes = classes
        free = [Run(disk, 0, size) for disk, size in sizes.items()]
        self.vg = inventory_of([], sizes, free).vg

    @property
    def inventory(self):
        return Inventory(self.vg)

    def capacity(self, name):
        projection = planner.project(self.inventory, self.classes) if self.inventory.tags.leaving else None
        return capacity_of(self.inventory, self.classes, name, projection=projection)

    def figures(self, name):
        return self.capacity(name).figures

    def create(self, name, steps_, hints=""):
        capacity, layout = self.capacity(name), layout_of(self.classes[name].layout)
        if (size := steps_ * capacity.figures.step) and size <= capacity.figures.available:
            return self.put(name, capacity.ledger.place(size).legs, size, hints, layout)
        return None

    def put(self, name, legs, size=EXTENT, hints="", layout=None):
        layout = layout or layout_of(self.classes[name].layout)
        of = record("vol", len(self.vg.volumes), class_name=name, layout=layout.name, hints=hints)
        self.set(ours(of, size_bytes=size, legs=legs, segment_type=layout.kind))
        return of.id

    def set(self, lv):
        old = self.vg.volumes.get(lv.name)
        freed = old.runs if old else []
        assert not without(lv.runs, [*freed, *(run for disk in self.vg.disks.values() for run in disk.free)])
        disks = {
            name: replace(
                disk, free=without(merged([*disk.free, *(r for r in freed if r.disk == name)]), lv.runs)
            )
            for name, disk in self.vg.disks.items()
        }
        self.vg = replace(self.vg, disks=disks, volumes=self.vg.volumes | {lv.name: lv})

    def change_disk(self, name, size=None, **fields):
        disk = inventory_of([], [name], [Run(name, 0, size)]).vg.disks[name] if size else self.vg.disks[name]
        self.vg = replace(self.vg, disks=self.vg.disks | {name: replace(disk, **fields)})

    def lose(self, name):
        self.change_disk(name, missing=True, path="[unknown]")

    def order(self, *arguments, **fields):
        self.vg = replace(self.vg, tags=self.vg.tags | Order(*arguments, **fields).tags())
        return self.plan()

    def plan(self):
        return planner.plan(self.inventory, self.classes)

    def move_one_extent(self, move=None):
        """False if no move is ready."""
        move = move or next((step for step in self.plan().ready if isinstance(step, Move)), None)
        if move:
            legs, disk = list(move.lv.legs), move.source[0].disk
            rest = section(move.source, 1, per_disk(move.source).total())
            legs[move.leg] = outcome.moved(legs[move.leg], disk, (*section(move.target, 0, 1), *rest))
            self.set(replace(move.lv, legs=tuple(legs)))
        return bool(move)


def kinds(plan):
    return [type(step).__name__ for step in plan.steps]


def mirror_on(node, one, other, **options):
    starts = [node.vg.disks[disk].free[0].start for disk in (one, other)]
    legs = tuple((Run(d, at, 1), Run(d, at + 1, 1)) for d, at in zip((one, other), starts, strict=True))
    return node.put("main", legs, **options)


layouts = st.sampled_from([LINEAR, MIRROR, striped("striped", 2), striped("raid5", 2)])


@settings(max_examples=60)
@given(
    st.lists(st.integers(12, 30), min_size=4, max_size=6),
    st.lists(layouts, min_size=1, max_size=2),
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 5)), min_size=2, max_size=8),
    st.booleans(),
)
def test_an_accepted_order_ends_as_planned_whatever_is_created_meanwhile(sizes, chosen, creates, drain):
    shared = {"share": "50%"} if len(chosen) > 1 else {}
    classes = {str(n): storage_class(each, maxVolumes=4, **shared) for n, each in enumerate(chosen)}
    node = Node({f"d{n}": size for n, size in enumerate(sizes)}, **classes)
    creates = [(str(which % len(classes)), size) for which, size in creates]
    for each in creates[::2]:
        node.create(*each)
    totals = [node.figures(name).total for name in classes]
    node.change_disk("new", sizes[0])
    plan = node.order("d0", Action.DRAIN) if drain else node.order("d0", Action.REPLACE, "new")
    assert not plan.left
    planned = [node.figures(name).total for name in classes]
    assert planned == totals or drain
    later = creates[1::2]
    while node.move_one_extent():
        if later:
            node.create(*later.pop())
        assert not node.plan().left
    assert kinds(node.plan()) == ["RemoveDisk", "Finish"]
    for lv in node.vg.volumes.values():
        disks = [disk for leg in lv.held.shape for disk in leg]
        assert "d0" not in disks
        assert len(set(disks)) == len(disks)
    assert [node.figures(name).total for name in classes] == planned


def test_one_plan_serves_a_whole_drain_until_something_else_changes():
    node = Node({"a": 40, "b": 40}, main=storage_class(MIRROR, maxVolumes=16))
    for size in range(1, 6):
        node.create("main", size)
    node.change_disk("c", 40)
    plan = node.order("a", Action.DRAIN)
    backlog, pieces = Backlog(node.vg, plan.ready), 0
    while step := backlog.next(node.vg):
        node.move_one_extent(step)
        pieces += 1
    assert pieces == sum(size + 1 for size in range(1, 6))
    assert [merged(lv.runs) for lv in node.vg.volumes.values()] == [
        merged(lv.runs) for lv in plan.after.volumes.values()
    ]
    assert "Move" not in kinds(node.plan())

    node.change_disk("d", 40)
    node.vg = replace(node.vg, tags=frozenset(), disks={n: d for n, d in node.vg.disks.items() if n != "a"})
    plan = node.order("b", Action.DRAIN)
    backlog = Backlog(node.vg, plan.ready)
    assert backlog.next(node.vg)
    node.create("main", 1)
    assert backlog.next(node.vg) is None


@given(
    *[st.lists(st.builds(Run, st.sampled_from("ab"), st.integers(0, 30), st.integers(1, 9)), max_size=6)] * 2
)
def test_runs_less_others_are_the_extents_that_remain(runs, holes):
    def extents(runs):
        return [(run.disk, at) for run in runs for at in range(run.start, run.end)]

    assert extents(without(runs, holes)) == [each for each in extents(runs) if each not in extents(holes)]


def test_a_drain_keeps_to_the_leg_assignment():
    node = Node({"a": 20, "b": 10, "c": 10, "d": 40}, main=storage_class(MIRROR, maxVolumes=4))
    mirror_on(node, "a", "d")
    mirror_on(node, "b", "d")
    moves = [step for step in node.order("a", Action.DRAIN).steps if isinstance(step, Move)]
    assert [{run.disk for run in move.target} <= {"b", "c"} for move in moves] == [True]
    assert node.figures("main").total == 15 * EXTENT


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ("+diskTag=fast", "", "+diskTag=fast would not hold"),
        ("+apart=@db", "group=db", "a required hint to keep apart would not hold"),
        ("group=db", "+apart=@db", "a required hint to keep apart would not hold"),
    ],
)
def test_required_hints_hold_afterwards(first, second, reason):
    node = Node({"a": 4, "b": 4}, main=storage_class(LINEAR))
    node.change_disk("a", tags=frozenset({"fast"}))
    id_ = node.put("main", ((Run("a", 0, 1),),), hints=first)
    node.put("main", ((Run("b", 0, 1),),), hints=second)
    assert [(each.name, each.reason, each.refuses) for each in node.order("a", Action.DRAIN).left] == [
        (id_, reason, True)
    ]
    assert node.figures("main").available == 0
    node.change_disk("c", 4, tags=frozenset({"fast"}))
    assert (node.plan().left, node.plan().steps[0].target) == ((), (Run("c", 0, 1),))


def test_a_drain_keeps_within_the_share():
    classes = {name: storage_class(LINEAR, share="50%") for name in ("main", "other")}
    node = Node({"a": 8, "b": 8}, **classes)
    node.create("main", 6)
    (left,) = node.order("a", Action.DRAIN).left
    assert "within its class's share" in left.reason


def test_a_missing_disk_is_given_up_last_and_a_volume_only_by_its_own_uuid():
    node = Node({"a": 8, "b": 8, "new": 8}, main=storage_class(MIRROR), plain=storage_class(LINEAR))
    mirror_on(node, "a", "b")
    lost = node.put("plain", ((Run("a", 4, 1),),))
    node.lose("a")
    plan = node.order("a", Action.REPLACE, "new", lose=frozenset({"another volume of that name"}))
    assert (kinds(plan), [each.name for each in plan.left]) == (["Rebuild"], [lost])
    plan = node.order(
        "a", Action.REPLACE, "new", lose=frozenset({orders.key_of(node.inventory.volumes[lost].lv)})
    )
    assert kinds(plan) == ["Discard", "Rebuild", "RemoveMissingDisks", "Finish"]
    assert plan.ready == plan.steps[:2]
    # It is back before anything was done.
    node.change_disk("a", path="/dev/a")
    assert kinds(node.plan())[:3] == ["Rejoin", "Move", "Move"]
    assert "Discard" not in kinds(node.plan())


def test_no_leg_is_vacated_while_that_would_end_an_array_or_change_a_foreign_one():
    def planned(*others):
        node = Node({"a": 8, "b": 8, "c": 8}, main=storage_class(MIRROR))
        mirror_on(node, "a", "b")
        for lv in others:
            node.set(lv)
        node.lose("a")
        return kinds(node.order("a", Action.FORGET))

    assert planned() == ["DropMissingLegs", "RemoveMissingDisks", "Finish"]
    theirs = logical_volume("theirs", segment_type="raid1", legs=((Run("a", 4, 2),), (Run("c", 0, 2),)))
    dead = ours(record("vol", 9), segment_type="raid1", legs=((Run("a", 4, 2),), (Run("a", 6, 2),)))
    assert planned(theirs) == planned(dead) == []


def test_a_foreign_snapshot_keeps_its_lost_origin():
    node = Node({"a": 8, "b": 8}, main=storage_class(LINEAR))
    id_ = node.put("main", ((Run("a", 0, 1),),))
    lv = node.inventory.volumes[id_].lv
    node.set(logical_volume("theirs", segment_type="thin", pool="pool", origin=lv.name))
    node.lose("a")
    plan = node.order("a", Action.FORGET, lose=frozenset({orders.key_of(lv)}))
    assert (plan.steps, [each.name for each in plan.left]) == ((), ["theirs"])


def test_the_figures_know_that_no_leg_goes_to_larger_sectors():
    node = Node({"a": 4, "coarse": 4, "fine": 6}, main=storage_class(LINEAR))
    for name in node.vg.disks:
        node.change_disk(name, sector_bytes=4096 if name == "coarse" else 512)
    node.put("main", ((Run("a", 0, 4),),), 4 * EXTENT)
    assert node.order("a", Action.DRAIN).after.disks["fine"].free == (Run("fine", 4, 2),)


@pytest.mark.parametrize(("sector_bytes", "is_refused"), [(512, False), (4096, True)])
def test_a_leg_does_not_go_to_larger_sectors_even_if_another_leg_has_them(sector_bytes, is_refused):
    node = Node({"a": 4, "coarse": 4, "new": 4}, main=storage_class(MIRROR))
    for name, size in {"a": 512, "coarse": 4096, "new": sector_bytes}.items():
        node.change_disk(name, sector_bytes=size)
    node.put(
        "main", ((Run("a", 0, 1), Run("a", 1, 2)), (Run("coarse", 0, 1), Run("coarse", 1, 2))), 2 * EXTENT
    )
    left = node.order("a", Action.DRAIN).left
    assert ["larger sectors" in each.reason for each in left] == [True] * is_refused


def test_listed_extents_are_offered_to_no_class_while_a_disk_leaves():
    node = Node({"a": 4, "b": 4}, main=storage_class(LINEAR))
    node.vg = replace(node.vg, tags=frozenset({group_tags.unwiped_tag(Run("b", 0, 3), "main")}))
    assert node.order("a", Action.DRAIN).ready[0] == WipeDisk("b", (Run("b", 0, 3),))
    assert (node.figures("main").total, node.figures("main").available) == (4 * EXTENT, 0)
    assert node.capacity("main").ledger is None


@given(st.text(max_size=40), st.sampled_from(Action))
def test_orders_and_former_disks_are_read_as_they_were_written(path, action):
    order = Order("he2Qf9-lh6K", action, "new", path, frozenset("a"), frozenset("b"), frozenset({"x=y:z"}))
    former = Former("he2Qf9-lh6K", 1798375639, action, True, "new", path)
    tags = {*order.tags(), former.tag, group_tags.stuck_tag(path), *scrub_tags.Scrub("check", 7, 8).tags()}
    assert all(
        set(tag) <= set("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_+.-/=!:&#")
        for tag in tags
    )
    assert (orders.read(tags), orders.read_former(tags)) == ({order.disk: order}, {order.disk: former})
    assert scrub_tags.read(tags) == ("check", 7, 8)


def test_a_label_is_recognised_only_for_its_purpose():
    uuid = blank.uuid_for("group/disk")
    assert blank.is_for(uuid, "group/disk")
    assert not blank.is_for(uuid, "group/other")
    assert not blank.is_for(blank.new_uuid(), "group/disk")


@given(
    st.lists(st.sampled_from(["idle", "resync", "recover"]), max_size=12), st.booleans(), st.integers(1, 999)
)
def test_all_background_work_together_stays_within_the_rate(actions, scrubbing, mebibytes):
    pace = RateLimit(mebibytes * MIB)

    def array(name, action, rate, adjustable=True):
        status = Raid("Aa" if action == "recover" else "AA", 50, action, 0)
        return sync_rates.Array(logical_volume(name), Part(name, "raid1", (), rate), status, adjustable)

    arrays = [array(str(number), action, 0) for number, action in enumerate(actions)]
    arrays += [array("scrubbed", "check", sync_rates.scrub_rate(pace), False)] * scrubbing
    rates, own = sync_rates.divide(pace, arrays)
    busy = [rates.get(each.part.name, each.part.sync_rate) for each in arrays if each.status.is_busy]
    assert all(busy)
    assert sum(busy) + own <= pace.ceiling
    if "recover" in actions:
        assert (
            actions[int(max(rates, key=lambda name: rates[name] * (actions[int(name)] != "idle")))]
            == "recover"
        )
