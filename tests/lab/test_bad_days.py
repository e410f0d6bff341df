"""Ordinary calls and faults in any order, and on top of each other. tests/lab/bad_day.py has the steps.

Hypothesis draws short runs of steps, each with its own choice of rules. They all act on one node, since
making a node takes as long as many steps. Nothing is shrunk: a failure prints every step that was taken, in
the form that HEADROOM_REPLAY reads.
"""

import ast
import contextlib
import itertools
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tests.lab.bad_day import LAYOUTS, BadDay

THOROUGH = bool(os.environ.get("HEADROOM_THOROUGH"))
FIRST_SEED = int(os.environ.get("HEADROOM_SEED", "0"))
DAYS, STEPS = (10, 100) if THOROUGH else (1, 25)
NODE_FAULTS = [("kill",), ("fill_pool",), ("reboot", False), ("reboot", False), ("reboot", True)]

which = st.integers(0, 11)
seconds = st.sampled_from([0.05, 0.15, 0.3, 0.5, 0.8, 1.2, 2.0])
mishap = st.one_of(
    st.tuples(st.sampled_from(["kill", "kill", "kill", "reboot"]), seconds),
    st.tuples(st.just("fail_disk"), seconds, which),
)
# One call in three meets a fault.
fault = st.integers(0, 2).flatmap(lambda number: mishap if number == 2 else st.none())
# Users go on writing, which is what makes legs and copies differ.
writes = st.lists(st.tuples(which, st.integers(0, 95)), min_size=1, max_size=2)


class Run:
    """The steps that had an effect, up to a limit or the first failure."""

    def __init__(self, day, limit):
        self.day, self.limit, self.steps, self.failure = day, limit, [], None

    @property
    def over(self):
        return self.failure is not None or len(self.steps) >= self.limit

    def take(self, *step):
        if self.over:
            return
        self.steps.append(step)
        try:
            if getattr(self.day, step[0])(*step[1:]):
                self.day.check()
            else:
                self.steps.pop()
        # Hypothesis would repeat the steps to confirm it, on a node that is no longer the same.
        except Exception as error:
            self.failure = error


def machine_for(take_step):
    runs = []

    def take(*step):
        # The first run is always Hypothesis's simplest, which repeats one step.
        if len(runs) > 1:
            take_step(*step)

    def then(step, writes):
        take("create_if_empty")
        take(*step)
        for each in writes:
            take("write", *each)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            runs.append(self)

        @rule(kind=st.sampled_from(["block", "ext4"]), fault=fault, writes=writes)
        def create(self, kind, fault, writes):
            then(("create", kind, fault), writes)

        @rule(what=st.sampled_from(["clone", "grow"]), which=which, fault=fault, writes=writes)
        def clone_or_grow(self, what, which, fault, writes):
            then((what, which, fault), writes)

        # LVM makes no snapshot in a group that lacks a disk.
        @rule(which=which, fault=fault, writes=writes)
        def repair_and_snapshot(self, which, fault, writes):
            take("repair")
            then(("snapshot", which, fault), writes)

        @rule(which=which, fault=fault, other=st.none() | which)
        def delete(self, which, fault, other):
            take("delete", which, fault)
            if other is not None:
                take("toggle_staging", other)

        @rule(which=which, replugged=st.booleans(), briefly=st.booleans(), writes=writes)
        def fail_disk(self, which, replugged, briefly, writes):
            then(("blip", which, replugged) if briefly else ("fail_disk", which), writes)

        @rule(replugged=st.booleans(), writes=writes)
        def return_disk(self, replugged, writes):
            then(("return_disk", replugged), writes)

        @rule(which=which, how=st.sampled_from(["replace", "drain", "forget"]), fault=fault, writes=writes)
        def replace_disk(self, which, how, fault, writes):
            then(("replace_disk", which, how, fault), writes)
            if which % 2:
                take("scrub")

        @rule(step=st.sampled_from(NODE_FAULTS), writes=writes)
        def node_fault(self, step, writes):
            then(step, writes)

    return Machine


@contextlib.contextmanager
def a_day(rig, layout, limit):
    with contextlib.closing(BadDay(rig, layout)) as day:
        steps = Run(day, limit)
        try:
            yield steps
            if steps.failure:
                raise steps.failure
            day.finish()
        except BaseException:
            print(subprocess.getoutput("dmsetup status --noflush; lvs -o lv_name,lv_attr,lv_tags"))
            print("To replay, save these lines and name their file in HEADROOM_REPLAY:")
            print(*map(repr, [layout, *steps.steps]), sep="\n")
            raise


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("number", range(FIRST_SEED, FIRST_SEED + DAYS))
def test_a_bad_day(rig, number, layout, record_count):
    short_runs = settings(max_examples=6, stateful_step_count=5, phases=[Phase.generate])
    with a_day(rig, layout, STEPS) as steps:
        for round_ in itertools.takewhile(lambda _: not steps.over, itertools.count()):
            machine = seed(f"{layout} {number} {round_}")(machine_for(steps.take))
            run_state_machine_as_test(machine, settings=short_runs)
    record_count(f"steps on {layout}", len(steps.steps))
    for name, count in Counter(step[0] for step in steps.steps).items():
        record_count(f"steps, {name}", count)
    record_count("faults during a call", sum(isinstance(step[-1], tuple) for step in steps.steps))


if replay := os.environ.get("HEADROOM_REPLAY"):

    def test_replay(rig):
        layout, *lines = map(ast.literal_eval, Path(replay).read_text().splitlines())
        with a_day(rig, layout, len(lines)) as steps:
            for line in lines:
                steps.take(*line)
