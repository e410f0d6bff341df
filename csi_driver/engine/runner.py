"""The runner, which alone takes steps. It orders them, tries them again after a pause, and logs them."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from csi_driver.engine.step import Context, Job, Step
from csi_driver.engine.writer import Writer
from csi_driver.errors import HeadroomError, Unavailable, WrongState
from csi_driver.host.devices import printable
from csi_driver.node import Attempt, Group, Inventory, Node, Pending
from csi_driver.waiting import Stopped, in_thread, time_left, wait_for

log = logging.getLogger(__name__)

# Gives the steps that are ready, in their order.
Planner = Callable[[Inventory], Iterable[Step]]


class Outcome(NamedTuple):
    step: Step
    attempt: Attempt | None
    error: HeadroomError | OSError | None


def carry_out(context: Context, plan: Planner) -> Iterator[Outcome]:
    """One round: plan, take the first step that is ready, and plan again, until none is left. A step that
    fails or has to wait is passed over for the rest of the round."""
    group, jobs = context.group, context.node.jobs
    passed: set[str] = set()
    last: object = None

    def first_of(inventory: Inventory) -> tuple[Step, Attempt | None] | None:
        steps = (step for step in plan(inventory) if step.describe(inventory) not in passed)
        attempts = ((step, step.attempt(inventory)) for step in steps)
        return next((pair for pair in attempts if not pair[1] or jobs.timetable.may_try(pair[1])), None)

    while True:
        context.stop.check()
        with ExitStack() as lock:
            lock.enter_context(group.lock.held())
            inventory = group.cache.read()
            if inventory is None or (first := first_of(inventory)) is None:
                return
            (step, attempt), error = first, None
            try:
                if (step, inventory.vg.sequence) == last:
                    raise WrongState(f"the step to {step.describe(inventory)} had no effect")
                rest = step.run(replace(context, planned_from=inventory))
                lock.close()
                last = None if rest else (step, inventory.vg.sequence)
                if rest:
                    rest()
            except (HeadroomError, OSError) as failure:
                context.stop.check()
                error = failure
        if error or not step.repeats:
            passed.add(step.describe(inventory))
        if attempt and not error:
            jobs.timetable.note_success(attempt)
        elif attempt and not isinstance(error, Pending):
            pause = jobs.timetable.note_failure(attempt)
            log.warning("cannot %s, and will try again in %g s: %s", step.describe(inventory), pause, error)
        if step.announces and not error:
            jobs.announce()
        yield Outcome(step, attempt, error)


class Runner:
    def __init__(
        self, node: Node, writer: Writer, changes: Callable[[Group, Inventory], Iterable[Step]]
    ) -> None:
        """`changes` plans the short steps that come before any allocation."""
        self.node, self.writer, self._changes = node, writer, changes

    def context(self, group: Group, inventory: Inventory | None = None) -> Context:
        return Context(self.node, self.writer, group, planned_from=inventory)

    def settle(self, group: Group) -> Inventory | None:
        """With the group locked: take those steps, and return the group as the last plan saw it. One that is
        tried again by itself holds up nothing, unless LVM hangs, as the next would hang too."""
        settled: Inventory | None = None

        def plan(inventory: Inventory) -> Iterable[Step]:
            nonlocal settled
            settled = inventory
            return self._changes(group, inventory)

        for _, attempt, error in carry_out(self.context(group), plan):
            settled = None
            if error and (attempt is None or isinstance(error, Unavailable | OSError)):
                raise error
        if settled:
            group.zeros.follow(settled.vg)
        return settled

    def start(self, group: Group, job: Job) -> None:
        """Nothing happens if a job of its key runs already, or is paused."""
        jobs = self.node.jobs

        def work(context: Context) -> None:
            time_left.set(lambda: 0 if context.stop.is_set() else math.inf)
            try:
                self._try(job, lambda: _until_done(job, context))
            finally:
                jobs.end(job.key)

        if jobs.timetable.may_try(job.attempt()) and (stop := jobs.begin(job.key)):
            in_thread(partial(work, Context(self.node, self.writer, group, stop)))

    def run(self, group: Group, job: Job) -> None:
        """`start` on the caller's own thread, for work that may hang on a disk. A job that has to wait is
        paused as if it had failed."""
        if self.node.jobs.timetable.may_try(job.attempt()):
            self._try(job, lambda: job.run(self.context(group)))

    def _try(self, job: Job, work: Callable[[], None]) -> None:
        timetable, started, outcome = self.node.jobs.timetable, time.monotonic(), "ended"
        try:
            work()
        except Stopped:
            outcome = "stopped"
        except Exception as error:
            timetable.note_failure(job.attempt(), str(error))
            if not isinstance(error, Pending):
                words = f"{job.describe()} failed, and will be tried again: {error}"
                log.warning("%s", printable(words), exc_info=not isinstance(error, HeadroomError | OSError))
            return
        timetable.note_success(job.attempt())
        log.info("%s %s after %.3f s", job.describe(), outcome, time.monotonic() - started)


def _until_done(job: Job, context: Context) -> None:
    jobs = context.node.jobs
    while True:
        announced = jobs.watch()
        try:
            return job.run(context)
        except Pending:
            jobs.timetable.note_success(job.attempt())
            wait_for(announced, job.look_seconds)
            context.stop.check()
