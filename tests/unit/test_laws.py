"""The capacity laws, on the model."""

import copy
from itertools import combinations

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from csi_driver.capacity.account import Part, thick_account
from csi_driver.capacity.choice import Choice
from csi_driver.capacity.extents import Run
from tests.pools import EXTENT, THICK_LAYOUTS
from tests.unit.model import Group, storage_class

disk_sizes = st.integers(1, 40)
classes = st.builds(
    storage_class,
    st.sampled_from(THICK_LAYOUTS),
    maxVolumes=st.integers(1, 7),
    spare=st.sampled_from([0, 0, 1, 3 * EXTENT]),
    quota=st.sampled_from([None, None, None, 17 * EXTENT + 5]),
    encrypted=st.sampled_from([False, False, True]),
)


class Laws(RuleBasedStateMachine):
    """Each ledger is built anew from the disks and the record, so every step is also a restart."""

    @initialize(
        sizes=st.lists(disk_sizes, min_size=2, max_size=8), chosen=st.lists(classes, min_size=1, max_size=2)
    )
    def start(self, sizes, chosen):
        self.group = Group(sizes, dict(zip("ab", chosen, strict=False)))
        self.foreign = []
        self.accept_totals()

    def accept_totals(self):
        self.totals = {name: self.group.figures(name).total for name in self.group.classes}

    def some_class(self, data):
        return data.draw(st.sampled_from(list(self.group.classes)))

    def some_volume(self, data):
        held = [(name, i) for name, volumes in self.group.volumes.items() for i in range(len(volumes))]
        return data.draw(st.sampled_from(held))

    def has_volumes(self):
        return any(self.group.volumes.values())

    @rule(data=st.data())
    def create(self, data):
        name = self.some_class(data)
        figures = self.group.figures(name)
        if figures.available:
            self.group.create(
                name, figures.step * data.draw(st.integers(1, figures.available // figures.step))
            )

    @rule(data=st.data())
    def create_with_hints(self, data):
        name, disks = self.some_class(data), st.frozensets(st.sampled_from(self.group.disks), max_size=3)
        choice = Choice(data.draw(disks), tuple(data.draw(st.lists(disks, max_size=2))))
        ledger = self.group.ledger(name)
        if not ledger.figures.available:
            return
        most = ledger.room_within(choice) // ledger.step
        # Tight: one step more is not available, or some leg has too few extents where it is allowed.
        free = [
            [disk for disk, _ in self.group.free if disk in share - choice.barred] for share in ledger.shares
        ]
        metadata = ledger.layout.metadata_extents
        assert most * ledger.step == ledger.figures.available or any(
            len(leg) < most + 1 + ledger.slot_extents or (metadata and len(set(leg)) == len(leg))
            for leg in free
        )
        if most:
            self.group.create(name, ledger.step * data.draw(st.sampled_from([1, most])), choice)

    @invariant()
    def every_byte_is_accounted_for(self):
        extents = sum(self.group.sizes)
        for name in self.group.classes:
            ledger = self.group.ledger(name)
            account = thick_account(ledger, ledger.figures, extents * EXTENT + 7, extents, 0)
            parts = list(account.values())
            assert (min(parts), sum(parts), parts[-1]) == (0, extents * EXTENT + 7, ledger.figures.available)
            assert sum(parts[list(Part).index(Part.USED) :]) == ledger.figures.total
            assert account[Part.UNUSABLE] == 0
            assert account[Part.SHARED] == 0 or ledger.pool.neighbours or ledger.pool.lent or self.foreign

    @rule(data=st.data())
    def keep_the_promise(self, data):
        name, trial = self.some_class(data), copy.deepcopy(self.group)
        figures = trial.figures(name)
        steps = figures.available // figures.step
        slots = trial.classes[name].max_volumes - len(trial.volumes[name])
        while steps:
            size = steps if slots == 1 else data.draw(st.integers(1, steps))
            trial.create(name, size * figures.step)
            steps, slots = steps - size, slots - 1
        assert trial.figures(name).available == 0

    @precondition(has_volumes)
    @rule(data=st.data())
    def delete(self, data):
        self.group.delete(*self.some_volume(data))

    @precondition(has_volumes)
    @rule(data=st.data())
    def grow(self, data):
        name, index = self.some_volume(data)
        figures = self.group.figures(name)
        if figures.room:
            self.group.grow(
                name, index, figures.step * data.draw(st.integers(1, figures.room // figures.step))
            )

    @precondition(has_volumes)
    @rule(data=st.data(), wanted=st.integers(1, 12))
    def start_a_copy(self, data, wanted):
        """A snapshot, clone or restore: a volume like any other, and a temporary snapshot."""
        name, index = self.some_volume(data)
        size = self.group.volumes[name][index].size_bytes
        if size <= self.group.figures(name).available:
            self.group.create(name, size)
            before = self.group.figures(name)
            borrowed = self.group.lend(name, wanted)
            assert min(wanted, before.room // before.step) <= borrowed <= wanted
            assert self.group.figures(name).room >= before.room - borrowed * before.step

    @precondition(lambda self: self.group.lent)
    @rule()
    def end_the_copies(self):
        self.group.end_copies()

    @precondition(lambda self: len(self.group.disks) < 10)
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
        self.foreign.append([Run(disk, extent, 1) for disk, extent in extents])
        self.group.take(self.foreign[-1])
        self.accept_totals()

    @precondition(lambda self: self.foreign)
    @rule()
    def remove_a_foreign_volume(self):
        self.group.give_back(self.foreign.pop())
        self.accept_totals()

    @invariant()
    def stable(self):
        assert {name: self.group.figures(name).total for name in self.group.classes} == self.totals

    @invariant()
    def ledger(self):
        for name, volumes in self.group.volumes.items():
            figures = self.group.figures(name)
            ledger = max(0, figures.total - sum(volume.size_bytes for volume in volumes))
            assert figures.available % figures.step == figures.total % figures.step == 0
            if len(volumes) >= self.group.classes[name].max_volumes:
                assert figures.available == 0
            elif len(self.group.classes) == 1 and not self.group.lent:
                assert figures.available == ledger
            else:
                assert figures.available <= ledger

    @invariant()
    def redundant(self):
        for volume in (volume for volumes in self.group.volumes.values() for volume in volumes):
            for one, other in combinations(volume.legs, 2):
                assert not {run.disk for run in one} & {run.disk for run in other}


TestLaws = Laws.TestCase
TestLaws.settings = settings(max_examples=1000, stateful_step_count=25)
