"""Shares, on the model."""

import copy
from collections import Counter
from dataclasses import replace
from itertools import combinations

import msgspec
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from csi_driver.capacity.account import Part, thick_account
from csi_driver.capacity.choice import Choice
from csi_driver.capacity.extents import Run, per_disk
from csi_driver.capacity.thin import ThinPool, thin_figures
from csi_driver.classes.capacity import capacity_of, rivals_of
from csi_driver.config import Percent
from csi_driver.node.inventory import Inventory
from tests.pools import EXTENT, LINEAR, MIRROR, THICK_LAYOUTS, THIN, WORKED_SHARES
from tests.unit import groups
from tests.unit.model import Group, ledger_of, storage_class

disk_sizes = st.integers(4, 60)
classes = st.builds(
    storage_class,
    st.sampled_from([LINEAR, MIRROR, *THICK_LAYOUTS]),
    maxVolumes=st.integers(1, 5),
    spare=st.sampled_from([0, 0, 0, 2 * EXTENT, "10%"]),
    quota=st.sampled_from([None, None, None, "75%"]),
)
# For up to four classes. A class beyond a list's end has no share.
divisions = st.sampled_from([[50, 50], [50, 20, 30], [33, 33, 33], [60], [29, 7], [10, 45], [25] * 4, []])


def in_extents(group, name):
    figures = group.figures(name)
    return figures.total // EXTENT, figures.available // EXTENT


def with_shares(chosen, percents):
    shares = [*map(Percent, percents), *[None] * len(chosen)]
    return {
        name: msgspec.structs.replace(each, share=share)
        for name, each, share in zip("abcd", chosen, shares, strict=False)
    }


class Shares(RuleBasedStateMachine):
    @initialize(
        sizes=st.lists(disk_sizes, min_size=2, max_size=7),
        chosen=st.lists(classes, min_size=2, max_size=4),
        percents=divisions,
    )
    def start(self, sizes, chosen, percents):
        self.group, self.foreign = Group(sizes, with_shares(chosen, percents)), Counter()
        self.accept_totals()
        # Until the shares or the foreign volumes change, nobody can hold more than their budget.
        self.undisturbed = True

    def accept_totals(self):
        self.totals = {name: self.group.figures(name).total for name in self.group.classes}

    def apart_from(self, name):
        """The classes that do not compete with this one, and their figures."""
        own = self.group.classes[name].share
        return {
            other: self.group.figures(other)
            for other, each in self.group.classes.items()
            if other != name and (own or each.share)
        }

    def some_volume(self, data):
        held = [(name, i) for name, volumes in self.group.volumes.items() for i in range(len(volumes))]
        return data.draw(st.sampled_from(held))

    def has_volumes(self):
        return any(self.group.volumes.values())

    @rule(data=st.data())
    def create(self, data):
        name = data.draw(st.sampled_from(list(self.group.classes)))
        ledger, others = self.group.ledger(name), self.apart_from(name)
        if ledger and ledger.figures.available:
            choice = Choice(data.draw(st.frozensets(st.sampled_from(self.group.disks), max_size=1)))
            if most := ledger.room_within(choice) // ledger.step:
                self.group.create(name, ledger.step * data.draw(st.integers(1, most)), choice)
        assert self.apart_from(name) == others

    @precondition(has_volumes)
    @rule(data=st.data())
    def grow(self, data):
        name, index = self.some_volume(data)
        figures, others = self.group.figures(name), self.apart_from(name)
        if figures.room:
            self.group.grow(
                name, index, figures.step * data.draw(st.integers(1, figures.room // figures.step))
            )
        assert self.apart_from(name) == others

    @precondition(has_volumes)
    @rule(data=st.data(), wanted=st.integers(1, 12))
    def snapshot(self, data, wanted):
        name, index = self.some_volume(data)
        size, others = self.group.volumes[name][index].size_bytes, self.apart_from(name)
        if size <= self.group.figures(name).available:
            self.group.create(name, size)
            self.group.lend(name, wanted)
        assert self.apart_from(name) == others

    @precondition(lambda self: self.group.lent)
    @rule()
    def end_the_copies(self):
        self.group.end_copies()

    @precondition(has_volumes)
    @rule(data=st.data())
    def delete(self, data):
        self.group.delete(*self.some_volume(data))

    @rule(data=st.data())
    def keep_every_promise_at_once(self, data):
        """Each share, and one class with none, takes all that it was told, in any order."""
        trial = copy.deepcopy(self.group)
        names = [name for name, each in trial.classes.items() if each.share]
        names += [name for name in trial.classes if name not in names][:1]
        creates = []
        for name in names:
            figures = trial.figures(name)
            steps = figures.available // figures.step
            slots = trial.classes[name].max_volumes - len(trial.volumes[name])
            while steps:
                size = steps if slots == 1 else data.draw(st.integers(1, steps))
                creates.append((name, size * figures.step))
                steps, slots = steps - size, slots - 1
        for name, size in data.draw(st.permutations(creates)):
            trial.create(name, size)
        assert [trial.figures(name).available for name in names] == [0] * len(names)

    @precondition(lambda self: len(self.group.disks) < 9)
    @rule(size=disk_sizes)
    def add_a_disk(self, size):
        before = {name: self.group.figures(name) for name in self.group.classes}
        self.group.add_disk(size)
        for name, figures in before.items():
            assert self.group.figures(name).total >= figures.total
            assert self.group.figures(name).available >= figures.available
        self.accept_totals()

    @precondition(lambda self: self.group.free)
    @rule(data=st.data())
    def add_a_foreign_volume(self, data):
        extents = data.draw(st.lists(st.sampled_from(sorted(self.group.free)), min_size=1, unique=True))
        runs = [Run(disk, extent, 1) for disk, extent in extents]
        self.group.take(runs)
        self.foreign += per_disk(runs)
        self.disturbed()

    @rule(percents=divisions)
    def change_the_shares(self, percents):
        self.group.classes = with_shares(self.group.classes.values(), percents)
        self.disturbed()

    def disturbed(self):
        self.undisturbed = not self.has_volumes() and not self.group.lent
        self.accept_totals()

    @invariant()
    def stable_and_exact(self):
        alone = sum(not each.share for each in self.group.classes.values()) == 1
        for name, each in self.group.classes.items():
            figures, volumes = self.group.figures(name), self.group.volumes[name]
            ledger = max(0, figures.total - sum(volume.size_bytes for volume in volumes))
            assert figures.total == self.totals[name]
            assert figures.available <= ledger
            if self.undisturbed and (each.share or alone) and name not in dict(self.group.lent):
                assert figures.available == (ledger if len(volumes) < each.max_volumes else 0)

    @invariant()
    def within_the_budget_of_each_disk(self):
        sizes = Counter(dict(zip(self.group.disks, self.group.sizes, strict=True))) - self.foreign
        for name, each in self.group.classes.items():
            if each.share and self.undisturbed:
                held = per_disk(run for volume in self.group.volumes[name] for run in volume.runs)
                held += per_disk(run for of, run in self.group.lent if of == name)
                assert all(100 * held[disk] <= each.share.percent * sizes[disk] for disk in held)

    @invariant()
    def redundant(self):
        for volume in (volume for volumes in self.group.volumes.values() for volume in volumes):
            for one, other in combinations(volume.legs, 2):
                assert not {run.disk for run in one} & {run.disk for run in other}

    @invariant()
    def every_byte_is_accounted_for(self):
        extents = sum(self.group.sizes)
        for ledger in filter(None, map(self.group.ledger, self.group.classes)):
            parts = list(thick_account(ledger, ledger.figures, extents * EXTENT, extents, 0).values())
            assert (min(parts), sum(parts), parts[-1]) == (0, extents * EXTENT, ledger.figures.available)
            assert sum(parts[list(Part).index(Part.USED) :]) == ledger.figures.total


TestShares = Shares.TestCase
TestShares.settings = settings(max_examples=200, stateful_step_count=25)


@pytest.mark.parametrize(("disks", "chosen", "totals"), WORKED_SHARES)
def test_the_worked_examples(disks, chosen, totals):
    group = Group(disks, {str(n): storage_class(maxVolumes=4, **each) for n, each in enumerate(chosen)})
    assert [in_extents(group, name) for name in group.classes] == [(total, total) for total in totals]


def test_a_class_above_its_share_has_nothing_and_its_neighbour_promises_only_what_is_free():
    group = Group([100], {name: storage_class(LINEAR) for name in "ab"})
    group.create("a", 70 * EXTENT)
    group.classes = with_shares(group.classes.values(), [50, 50])
    assert (in_extents(group, "a"), in_extents(group, "b")) == ((50, 0), (50, 30))
    assert "its share has room for" in group.figures("a").obstacle
    group.delete("a", 0)
    assert in_extents(group, "a") == in_extents(group, "b") == (50, 50)


def test_a_budget_is_not_a_region():
    group = Group([100], with_shares([storage_class(LINEAR)] * 2, [50, 50]))
    for name, extents in (("a", 10), ("b", 10), ("a", 5)):
        group.create(name, extents * EXTENT)
    group.grow("a", 1, 3 * EXTENT)
    assert group.volumes["a"][1].runs == [Run("d000", 20, 5), Run("d000", 25, 3)]
    group.delete("a", 0)
    group.create("b", 10 * EXTENT)
    assert group.volumes["b"][1].runs == [Run("d000", 0, 10)]


def test_shares_of_different_tags_that_overdraw_a_disk_get_nothing():
    vg = groups.inventory_of([], "xyz", [Run(disk, 0, 10) for disk in "xyz"]).vg
    tags = {"x": {"fast"}, "y": {"fast", "slow"}, "z": {"other"}}
    inventory = Inventory(replace(vg, disks={d: replace(vg.disks[d], tags=frozenset(tags[d])) for d in tags}))
    chosen = {tag: storage_class(LINEAR, diskTag=tag, share="60%") for tag in ("fast", "slow", "other")}
    figures = {name: capacity_of(inventory, chosen, name).figures for name in chosen}
    assert [each.total // EXTENT for each in figures.values()] == [0, 0, 6]
    assert (
        figures["slow"].obstacle
        == "the shares of the disk /dev/y add up to more than 100%: fast 60%, slow 60%"
    )


def test_only_classes_with_no_share_compete():
    vg, chosen = groups.inventory_of([]).vg, with_shares([storage_class(LINEAR)] * 3, [50])
    assert [rivals_of(vg, chosen, name) for name in chosen] == [(), ("c",), ("b",)]


def test_a_class_with_no_share_says_when_nothing_is_left():
    inventory = groups.inventory_of([], free=[Run("d", 0, 10)])
    figures = capacity_of(inventory, with_shares([storage_class(LINEAR)] * 2, [100]), "b").figures
    assert (figures.total, figures.obstacle) == (
        0,
        "it has no share, and the shares of its disks leave nothing: a 100%",
    )


@pytest.mark.parametrize(
    ("limits", "extents"),
    [({"spare": "10%"}, 90), ({"quota": "29%"}, 29), ({"spare": "0.5%", "quota": "100%"}, 99)],
)
def test_percentages_are_of_the_total_without_them(limits, extents):
    assert (
        ledger_of(storage_class(MIRROR, maxVolumes=4, **limits), [104, 104]).figures.total == extents * EXTENT
    )
    thin = storage_class(THIN | {"overprovision": 2}, **limits)
    assert thin_figures(thin, thin.layout, ThinPool(EXTENT, 50 * EXTENT)).total == extents * EXTENT
