"""The capacity laws and the data, through the socket, against real LVM."""

import hashlib
import itertools

import grpc
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.lab.driver import Code, refused
from tests.lab.rig import Rig, checksum, class_on, device_of, noise, write
from tests.pools import LINEAR, MIRROR, THIN, layout_id, striped

SLOTS = 5


class Laws(RuleBasedStateMachine):
    layout = None
    # For each run in turn. With a share, a linear class has the rest of the disks.
    shares = None

    def __init__(self):
        super().__init__()
        self.rig = Rig()
        self.names = (f"name {number}" for number in itertools.count())
        # By ID: the size, and the length and checksum of what was written.
        self.sizes, self.contents = {}, {}

    def teardown(self):
        self.rig.__exit__()

    @initialize(disks=st.lists(st.integers(9, 16), min_size=5, max_size=7))
    def start(self, disks):
        self.neighbours, self.share = [], next(self.shares)
        if self.share:
            self.group = self.rig.group(*(2 * each + 1 for each in disks))
            layout = {key: value for key, value in self.layout.items() if key != "size"}
            main = class_on(self.group, layout, maxVolumes=SLOTS, share=self.share)
            self.driver = self.rig.driver(
                {"main": main, "rest": class_on(self.group, maxVolumes=100, wipe="none")}
            )
            self.rest = self.driver.figures("rest")[0]
            self.let_the_neighbour_take(50)
        else:
            self.group, self.driver = self.rig.serve(*disks, layout=self.layout, maxVolumes=SLOTS)
        reply = self.driver.capacity()
        self.total, self.step = reply.total_capacity, reply.minimum_volume_size.value
        self.create(1)

    @property
    def room(self):
        return max(0, self.total - sum(self.sizes.values()))

    @property
    def available(self):
        return self.room if len(self.sizes) < SLOTS else 0

    def pick(self, index, prefix=""):
        ids = [id_ for id_ in self.sizes if id_.startswith(prefix)]
        return ids[index % len(ids)]

    def has_volumes(self):
        return any(id_.startswith("vol") for id_ in self.sizes)

    def check(self, id_):
        length, digest = self.contents[id_]
        assert checksum(device_of(self.group, id_), length) == digest

    def fill(self, id_):
        data = write(device_of(self.group, id_), noise(self.sizes[id_], seed=next(self.names)))
        self.contents[id_] = (len(data), hashlib.sha256(data).hexdigest())

    @precondition(lambda self: self.available)
    @rule(steps=st.integers(1, 5))
    def create(self, steps):
        size = min(steps * self.step, self.available)
        volume = self.driver.create(next(self.names), size - 1, "block")
        self.sizes[volume.volume_id] = volume.capacity_bytes
        assert volume.capacity_bytes == size
        self.fill(volume.volume_id)

    @rule()
    def tight(self):
        with refused(Code.RESOURCE_EXHAUSTED):
            self.driver.create(next(self.names), self.available + 1, "block")
        if self.available:
            self.driver.delete(self.driver.create(next(self.names), self.available, "block").volume_id)
            self.driver.await_available(self.available)

    @precondition(lambda self: len(self.sizes) > 1)
    @rule(index=st.integers(0, SLOTS))
    def delete(self, index):
        id_ = self.pick(index)
        self.check(id_)
        self.driver.delete(id_)
        del self.sizes[id_]
        self.driver.await_available(self.available)

    @precondition(lambda self: self.has_volumes() and self.room)
    @rule(index=st.integers(0, SLOTS), steps=st.integers(1, 6))
    def expand(self, index, steps):
        id_ = self.pick(index, "vol")
        self.sizes[id_] += min(steps * self.step, self.room)
        self.driver.stage(id_, "block")
        assert self.driver.expand(id_, self.sizes[id_]) == self.sizes[id_]
        self.driver.unstage(id_)
        self.check(id_)

    def copy(self, source, size, make):
        try:
            id_, granted = make()
        except grpc.RpcError as error:
            id_, code = None, error.code()
        if id_ is None:
            # One that fits exactly is refused too, if that leaves no room for a temporary snapshot.
            assert (code, size >= self.available) == (Code.RESOURCE_EXHAUSTED, True)
            return
        assert granted == size <= self.available
        self.sizes[id_], self.contents[id_] = size, self.contents[source]
        if source.startswith("vol"):
            self.fill(source)
        self.check(id_)

    @precondition(has_volumes)
    @rule(index=st.integers(0, SLOTS))
    def snapshot(self, index):
        source = self.pick(index, "vol")

        def make():
            snapshot = self.driver.snapshot(next(self.names), source)
            return snapshot.snapshot_id, snapshot.size_bytes

        self.copy(source, self.sizes[source], make)

    def create_from(self, source, more):
        size = self.sizes[source] + more * self.step

        def make():
            volume = self.driver.create(next(self.names), size, "block", source=source)
            return volume.volume_id, volume.capacity_bytes

        self.copy(source, size, make)

    @precondition(has_volumes)
    @rule(index=st.integers(0, SLOTS), more=st.integers(0, 1))
    def clone(self, index, more):
        self.create_from(self.pick(index, "vol"), more)

    @precondition(lambda self: any(id_.startswith("snap") for id_ in self.sizes))
    @rule(index=st.integers(0, SLOTS), more=st.integers(0, 1))
    def restore(self, index, more):
        self.create_from(self.pick(index, "snap"), more)

    @precondition(lambda self: self.share)
    @rule(percent=st.sampled_from([30, 100]))
    def let_the_neighbour_take(self, percent):
        if size := self.driver.figures("rest")[1] * percent // 100:
            self.neighbours.append(self.driver.create(next(self.names), size, "block", of="rest"))
        else:
            self.driver.delete(self.neighbours.pop(0).volume_id)
            self.driver.await_available(self.left_to_the_neighbour, "rest")

    @property
    def left_to_the_neighbour(self):
        return self.rest - sum(each.capacity_bytes for each in self.neighbours)

    @rule()
    def restart(self):
        self.driver.restart()

    @precondition(lambda self: len(self.group.disks) < 9)
    @rule(extents=st.integers(2, 12))
    def add_a_disk(self, extents):
        self.group.add_disk(extents)
        before, self.total = self.total, self.driver.figures()[0]
        assert self.total >= before
        if self.share:
            self.rest = self.driver.figures("rest")[0]

    @invariant()
    def stable_ledger_and_redundant(self):
        assert self.driver.figures() == (self.total, self.available)
        assert not self.share or self.driver.figures("rest") == (self.rest, self.left_to_the_neighbour)
        self.group.check_legs_apart()


@pytest.mark.parametrize(
    "layout",
    [
        LINEAR,
        MIRROR,
        striped("striped", 2),
        striped("raid5", 2),
        striped("raid10", 2),
        striped("raid6", 3),
        THIN | {"size": "160Mi"},
    ],
    ids=layout_id,
)
@pytest.mark.long
def test_laws(layout):
    shares = itertools.cycle([None, "50%"])
    machine = type(f"Laws of {layout_id(layout)}", (Laws,), {"layout": layout, "shares": shares})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=3, stateful_step_count=10, phases=[Phase.generate])
    )
