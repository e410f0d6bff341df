"""The runner, on a group that is kept in memory."""

import itertools
import queue
import sys
import threading
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import pytest

from csi_driver import config
from csi_driver.capacity import Run, merged
from csi_driver.capacity.extents import without
from csi_driver.classes.space import Space
from csi_driver.engine import Job, Periodic, Runner, Step, carry_out, periodic
from csi_driver.errors import Unavailable, WrongState
from csi_driver.metadata import State, group_tags
from csi_driver.node import Attempt, Inventory, Pending
from csi_driver.waiting import Stopped
from csi_driver.work import due
from tests.pools import EXTENT, LINEAR, MIRROR
from tests.unit.groups import inventory_of, ours, record
from tests.unit.model import storage_class

WAIT_SECONDS = 30


class PowerCut(BaseException):
    pass


class Disks:
    """Both the cache and the writer. The power can be cut just before or just after any commit."""

    def __init__(self, vg, cut_at=None):
        self.vg, self.moments, self._cut_at = vg, 0, cut_at

    def read(self):
        return Inventory(self.vg)

    require = read

    def commit(self, **changes):
        self._moment()
        self.vg = replace(self.vg, sequence=self.vg.sequence + 1, **changes)
        self._moment()

    def _moment(self):
        self.moments += 1
        if self.moments == self._cut_at:
            raise PowerCut

    def _disks(self, freed=(), taken=()):
        free = without(
            merged([*freed, *(run for disk in self.vg.disks.values() for run in disk.free)]), taken
        )
        return {
            uuid: replace(disk, free=tuple(run for run in free if run.disk == uuid))
            for uuid, disk in self.vg.disks.items()
        }

    def update_group(self, vg, tags):
        new = tags.to_store()
        self.commit(tags=(self.vg.tags - (tags.stored - new)) | (new - tags.stored))

    def remove(self, volume):
        volumes = {name: lv for name, lv in self.vg.volumes.items() if name != volume.lv.name}
        self.commit(volumes=volumes, disks=self._disks(freed=volume.lv.runs))

    def reserve(self, vg, runs, class_name):
        of = record("tmp", runs[0].start, State.WIPING, class_name)
        lv = ours(record("tmp", runs[0].start, State.WIPING, class_name, serves=of.id), legs=(runs,))
        self.commit(volumes=self.vg.volumes | {lv.name: lv}, disks=self._disks(taken=runs))
        return of.id


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADROOM_STATE_DIR", str(tmp_path))


def boot(disks):
    """A driver that knows nothing but what is on the disks."""
    classes = {"main": storage_class(LINEAR), "safe": storage_class(MIRROR, maxVolumes=2)}
    node = due.open_node(config.Config(classes=classes), "node", serving=False)
    (group,) = node.groups.values()
    group.cache, group.zeros.follow = disks, lambda vg: None
    return Runner(node, disks, partial(due.changes, node)), group


def after_a_crash():
    """Two volumes are half built, two classes have unwiped extents, and the mirror has no leg assignment."""
    volumes = [
        ours(record("vol", number, state), legs=((Run("a", number, 1),),))
        for number, state in enumerate([State.BUILDING, State.READY, State.BUILDING])
    ]
    unwiped = {Run("a", 10, 2): "main", Run("b", 20, 3): "safe"}
    tags = {"theirs", *itertools.starmap(group_tags.unwiped_tag, unwiped.items())}
    return inventory_of(volumes, ("a", "b"), [Run("a", 3, 37), Run("b", 0, 40)], tags).vg


def settled(disks):
    runner, group = boot(disks)
    with group.lock.held():
        return runner.settle(group)


def test_it_takes_every_step_that_is_due():
    inventory = settled(Disks(after_a_crash()))
    assert sorted((each.record.state, each.lv.runs) for each in inventory.volumes.values()) == [
        (State.READY, [Run("a", 1, 1)]),
        (State.WIPING, [Run("a", 10, 2)]),
        (State.WIPING, [Run("b", 20, 3)]),
    ]
    assert not inventory.tags.unwiped
    assert set(inventory.tags.sharing) == {"safe"}
    assert "theirs" in inventory.vg.tags


def run_to_the_end(disks, wiped):
    while wiping := settled(disks).where(State.WIPING):
        wiped.update(wiping[0].lv.runs)
        disks.remove(wiping[0])
    return replace(disks.vg, sequence=0), wiped


def test_it_ends_in_the_same_state_wherever_it_is_cut_off_and_cut_off_again():
    undisturbed = Disks(after_a_crash())
    expected = run_to_the_end(undisturbed, set())
    assert undisturbed.moments == 16
    for cuts in itertools.product(range(1, undisturbed.moments + 1), repeat=2):
        vg, wiped = after_a_crash(), set()
        for cut_at in cuts:
            disks = Disks(vg, cut_at)
            with suppress(PowerCut):
                run_to_the_end(disks, wiped)
            vg = disks.vg
        assert run_to_the_end(Disks(vg), wiped) == expected, cuts


def test_making_room_for_a_volume_does_not_pass_through_the_replacement_of_disks():
    runner, group = boot(Disks(after_a_crash()))
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        with group.lock.held():
            Space(group, runner.settle(group), "main").for_volume(EXTENT)
    finally:
        sys.setprofile(None)
    assert any(file.endswith("classes/thick.py") for file in files)
    assert [file for file in files if "disks/replace" in file] == []


@dataclass(frozen=True)
class Mark(Step):
    """Puts its name into the group's tags, unless it is given something else to do."""

    name: str
    action: object = field(default=None, compare=False)
    is_retried: bool = False

    def describe(self, inventory):
        return f"mark {self.name}"

    def attempt(self, inventory):
        return Attempt(self.describe(inventory)) if self.is_retried else None

    def run(self, context):
        if self.action:
            return self.action(context)
        context.writer.commit(tags=context.vg.tags | {self.name})
        return None


def raising(error):
    def action(context):
        raise error

    return action


def unmarked(*steps):
    return lambda inventory: [step for step in steps if step.name not in inventory.vg.tags]


@pytest.fixture
def runner():
    return boot(Disks(inventory_of([]).vg))[0]


@pytest.fixture
def context(runner):
    return runner.context(*runner.node.groups.values())


def round_of(context, *steps):
    return [(each.step.name, type(each.error)) for each in carry_out(context, unmarked(*steps))]


def test_a_step_that_fails_or_waits_does_not_hold_up_the_next(context):
    steps = Mark("a", raising(WrongState("no"))), Mark("b", raising(Pending("later"))), Mark("c")
    assert round_of(context, *steps) == [("a", WrongState), ("b", Pending), ("c", type(None))]
    assert context.vg.tags == {"c"}


def test_a_step_is_tried_again_at_once_and_then_paused_until_there_is_news(context):
    step = Mark("a", raising(WrongState("no")), is_retried=True)
    assert [len(round_of(context, step)) for _ in range(3)] == [1, 1, 0]
    context.node.jobs.timetable.retry_now("vg")
    assert len(round_of(context, step)) == 1


def test_waiting_is_no_failure(context):
    step = Mark("a", raising(Pending("later")), is_retried=True)
    assert [len(round_of(context, step)) for _ in range(3)] == [1, 1, 1]


def test_a_step_that_repeats_without_effect_fails(context):
    class Repeating(Mark):
        repeats = True

    assert round_of(context, Repeating("a", lambda _: None)) == [("a", type(None)), ("a", WrongState)]


def test_a_step_runs_with_the_group_locked_and_its_rest_without(context):
    locked = []

    def action(given):
        locked.append(given.group.lock.is_mine)
        return lambda: locked.append(given.group.lock.is_mine)

    round_of(context, Mark("a", action))
    assert locked == [True, False]


def test_a_round_that_is_told_to_stop_takes_no_further_step(context):
    with pytest.raises(Stopped):
        round_of(context, Mark("a", lambda given: given.stop.set()), Mark("b"))
    assert not context.vg.tags


@pytest.mark.parametrize(
    ("error", "is_retried", "is_raised"),
    [(WrongState("no"), False, True), (WrongState("no"), True, False), (Unavailable("hangs"), True, True)],
)
def test_a_call_fails_with_a_step_unless_that_is_tried_again_by_itself(context, error, is_retried, is_raised):
    plan = unmarked(Mark("a", raising(error), is_retried), Mark("b"))
    runner = Runner(context.node, context.writer, lambda _, inventory: plan(inventory))
    if is_raised:
        with pytest.raises(type(error)):
            runner.settle(context.group)
    else:
        assert runner.settle(context.group).vg.tags == {"b"}


@dataclass(frozen=True)
class Chore(Job):
    action: object

    kind = "chore"
    look_seconds = 10 * WAIT_SECONDS

    def run(self, context):
        self.action(context)


def await_end(runner):
    while runner.node.jobs.running():
        announced = runner.node.jobs.watch()
        assert not runner.node.jobs.running() or announced(WAIT_SECONDS)


def test_one_job_runs_for_each_key_until_it_is_cancelled(runner, context):
    begun = queue.Queue()
    job = Chore("x", lambda given: (begun.put(1), given.stop.sleep(10 * WAIT_SECONDS)))
    runner.start(context.group, job)
    runner.start(context.group, job)
    begun.get(timeout=WAIT_SECONDS)
    runner.node.jobs.cancel("x")
    await_end(runner)
    assert begun.empty()
    assert not runner.node.jobs.failure_of("x")


def test_a_job_that_waits_keeps_its_key_and_goes_on_at_the_next_announcement(runner, context):
    tries, may_end = queue.Queue(), threading.Event()

    def action(given):
        ends = may_end.is_set()
        tries.put(ends)
        if not ends:
            raise Pending("later")

    runner.start(context.group, Chore("x", action))
    assert tries.get(timeout=WAIT_SECONDS) is False
    assert runner.node.jobs.running() == {"x"}
    may_end.set()
    runner.node.jobs.announce()
    assert tries.get(timeout=WAIT_SECONDS) is True
    await_end(runner)


def test_a_job_that_has_a_bug_is_given_up_for_now_with_its_reason(runner, context):
    runner.start(context.group, Chore("x", raising(KeyError("bug"))))
    await_end(runner)
    assert "bug" in runner.node.jobs.failure_of("x")


def test_no_job_starts_once_the_node_stops(runner, context):
    runner.node.jobs.stop(0)
    runner.start(context.group, Chore("x", lambda given: given.stop.sleep(WAIT_SECONDS)))
    assert not runner.node.jobs.running()


def test_periodic_work_backs_off_and_logs_a_lasting_failure_once(runner, monkeypatch):
    outcomes, pauses = iter([*[WrongState("no")] * 4, 7.0, WrongState("no"), None]), []
    logged = []
    monkeypatch.setattr(periodic.log, "warning", lambda text, *values, **_: logged.append(text % values))

    def look():
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    Periodic("look", look, lambda: nullcontext(pauses.append), retry_seconds=(1, 5)).run(runner.node)
    assert pauses == [1, 2, 4, 5, 7, 1]
    assert logged == ["cannot look: no"] * 2
