"""Ordinary calls and faults in any order, and on top of each other.

tests/lab/day_steps.py draws the steps, and tests/lab/bad_day.py takes them. Nothing is shrunk: a failure
prints every step that was taken, in the form that HEADROOM_REPLAY reads.
"""

import ast
import contextlib
import math
import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.lab.bad_day import BadDay
from tests.lab.day_steps import Dice
from tests.lab.day_users import LAYOUTS
from tests.lab.faults import THOROUGH

FIRST_SEED = int(os.environ.get("HEADROOM_SEED", "0"))
# The writes between the steps are not counted.
DAYS, STEPS = (4, 30) if THOROUGH else (1, 10)
# An operator's command waits for as long as its work takes. This only keeps a broken day from hanging.
_STEP_SECONDS = 300


@contextlib.contextmanager
def bounded():
    earlier = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the step does not end"))
    signal.alarm(_STEP_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, earlier)


def live_through(rig, layout, steps, limit=math.inf):
    """Returns the day, and the steps that had an effect."""
    taken = []
    with contextlib.closing(BadDay(rig, layout)) as day:
        try:
            day.open()
            for name, *arguments in steps:
                taken.append((name, *arguments))
                with bounded():
                    if getattr(day, name)(*arguments):
                        day.check(legs=name != "write")
                    else:
                        taken.pop()
                if sum(step[0] != "write" for step in taken) >= limit:
                    break
            with bounded():
                day.finish(which=len(taken))
        except BaseException:
            print(
                subprocess.getoutput(
                    "dmsetup status --noflush; lvs -a --nolocking -o lv_name,lv_attr,lv_tags"
                )
            )
            print("To replay, save these lines and name their file in HEADROOM_REPLAY:")
            print(*map(repr, [layout, *taken]), sep="\n")
            raise
    return day, taken


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("number", range(FIRST_SEED, FIRST_SEED + DAYS))
def test_a_bad_day(rig, number, layout, record_count):
    day, taken = live_through(rig, layout, Dice(f"{layout} {number}").steps(), STEPS)
    for name, count in Counter(step[0] for step in taken).items():
        record_count(f"steps, {name}", count)
    record_count("acknowledged writes of tenants", sum(tenant.acknowledged for tenant in rig.tenants))
    record_count("cuts at a commit", day.countdown.cuts)


if replay := os.environ.get("HEADROOM_REPLAY"):

    def test_replay(rig):
        layout, *steps = map(ast.literal_eval, Path(replay).read_text().splitlines())
        live_through(rig, layout, steps)
