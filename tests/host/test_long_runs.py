"""What makes a long run safe to start: a confined kernel, a bounded disk, shards, and resuming."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import confinement, turns
from tests.lab.machine import Machine
from tests.lab.setting import EXCHANGE, ROOT
from tests.pools import MIB

FILL = """
import time
from tests.lab.disks import Disk
from tests.lab.rig import Rig, write
for _ in range({rounds}):
    with Rig():
        write(Disk({mib} << 20).path, b"x" * ({mib} << 20))
        time.sleep({seconds})
    time.sleep(1)
"""
TESTS = """
import os, time, pytest

@pytest.mark.parametrize("number", range(6))
def test_each(number):
    with open(os.environ["RAN"], "a") as file:
        print(number, file=file)
    time.sleep(0.1)
    assert str(number) != os.environ.get("FAILS")
"""


def test_space_is_given_back_after_each_test(monkeypatch):
    monkeypatch.setenv("HEADROOM_LAB_DISK_MIB", "50")
    with Machine() as machine:
        output = list(machine.run(["python", "-c", FILL.format(rounds=3, mib=20, seconds=1)], seconds=600))
        assert machine.status == 0, output
        assert machine.disk.peak_bytes >= 20 * MIB
        assert machine.disk.used_bytes < MIB


def test_a_guest_that_outgrows_its_disk_is_stopped(monkeypatch):
    monkeypatch.setenv("HEADROOM_LAB_DISK_MIB", "10")
    with Machine() as machine:
        output = list(machine.run(["python", "-c", FILL.format(rounds=1, mib=20, seconds=60)], seconds=600))
        assert machine.status is None
    assert "the limit is 10 MiB" in output[-1]


def test_a_confined_command_has_one_processor_and_its_own_processes():
    if not confinement.pid_namespace():
        pytest.skip("this machine allows no PID namespace")
    look = "import os; print(os.readlink('/proc/self/ns/pid'), *os.sched_getaffinity(0))"
    with confinement.quietest_processor() as processor:
        command = confinement.confined([sys.executable, "-c", look], processor)
        namespace, *processors = subprocess.check_output(command, text=True).split()
    assert namespace != str(Path("/proc/self/ns/pid").readlink())
    assert processors == [str(processor)]


def test_guests_spread_over_the_processors(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {2, 5})
    take = confinement.quietest_processor
    with take() as first:
        with take() as second, take() as third:
            assert (first, second, third) == (2, 5, 2)
        with take() as again:
            assert again == 5


@pytest.fixture
def start_pytest(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)

    def start(**variables):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.lab.turns", "test_some.py"]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "RAN": str(tmp_path / "ran")} | variables
        return subprocess.Popen(command, cwd=tmp_path, env=environment)

    return start


def test_shards_run_each_test_once(start_pytest, tmp_path):
    (tmp_path / "claims").mkdir()
    shards = [start_pytest(LAB_CLAIMS=str(tmp_path / "claims"), FAILS="4") for _ in range(2)]
    assert sorted(shard.wait() for shard in shards) == [0, 1]
    assert sorted((tmp_path / "ran").read_text().split()) == list("012345")


def test_a_run_resumes_with_what_has_not_passed(start_pytest, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADROOM_RESUME", "1")
    monkeypatch.setenv("HEADROOM_RECORDS_OF_THIS_TEST", str(tmp_path))
    statuses = [start_pytest(FAILS=fails).wait() for fails in ("4", "", "")]
    shutil.rmtree(EXCHANGE / "passed" / turns.state_of(ROOT))
    assert statuses == [1, 0, 0]
    assert (tmp_path / "ran").read_text().split() == list("0123454")


def test_records_are_for_one_state_of_the_source_and_one_lvm(tmp_path, monkeypatch):
    (tmp_path / "csi_driver").mkdir()
    states = []
    for text, lvm in (("a", "old"), ("b", "old"), ("b", "new"), ("a", "old")):
        (tmp_path / "csi_driver/module.py").write_text(text)
        monkeypatch.setattr(turns, "LVM", lvm)
        states.append(turns.state_of(tmp_path))
    assert len(set(states)) == 3
    assert states[0] == states[-1]
