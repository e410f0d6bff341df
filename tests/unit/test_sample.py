"""The turns of CI's sample reach every lab test. The lab's tests are only collected."""

import os
import subprocess
import sys

from tests.lab import sample
from tests.lab.setting import ROOT


def test_successive_turns_reach_every_case(monkeypatch):
    for size, count in ((1, 1), (7, 2), (16, 3), (2, 3)):
        cases, reached = list(range(size)), set()
        for turn in range(100, 100 + -(-size // count)):
            monkeypatch.setattr(sample, "TURN", turn)
            reached.update(sample.in_turn(cases, count, start=5))
        assert reached == set(cases)


def test_the_sample_names_what_exists_and_says_what_it_leaves_out(tmp_path):
    outside_the_lab = {"LAB_DISK": "none", "HEADROOM_STATE_DIR": str(tmp_path), "HEADROOM_SAMPLE": "1"}
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider", "tests/lab"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | outside_the_lab, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"always runs: {name}" in done.stdout for name in sample.ALWAYS)
    assert "is left out: test_a_bad_day" in done.stdout
