"""Which process serves a group. Each `Ownership` has files of its own, and so stands for a process."""

import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from csi_driver.host import locks
from csi_driver.node import ownership
from csi_driver.node.ownership import OtherDriver, Ownership
from csi_driver.waiting import poll

WAIT_SECONDS = 30


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "DIRECTORY", tmp_path)


def driver(name="vg", uuid="uuid"):
    found = Ownership(name)
    found.require(uuid)
    return found


def standing_in():
    command = Ownership("vg")
    assert command.stand_in()
    command.require("uuid")
    return command


def test_a_group_has_one_driver_at_a_time_whatever_it_is_called():
    assert not ownership.is_served("vg", "uuid")
    first = driver()
    first.require("uuid")
    assert ownership.is_served("vg", "uuid")
    with pytest.raises(OtherDriver):
        driver("renamed")
    driver("vg", "another")
    first.resign()
    driver()


def test_a_process_that_has_resigned_never_serves_again():
    first = driver()
    first.resign()
    with pytest.raises(OtherDriver):
        first.require("uuid")


def test_a_command_does_not_take_a_group_from_a_driver_or_another_command():
    first, command = driver(), Ownership("vg")
    assert command.stand_in()
    assert not Ownership("vg").stand_in()
    with pytest.raises(OtherDriver):
        command.require("uuid")
    first.require("uuid")


def test_a_driver_waits_until_the_command_has_handed_over():
    command = standing_in()
    assert not command.is_wanted
    with ThreadPoolExecutor() as pool:
        started = pool.submit(driver)
        assert poll(lambda: command.is_wanted, WAIT_SECONDS, 0.01)
        assert not started.done()
        command.resign()
        assert not started.result(WAIT_SECONDS).is_wanted
    with pytest.raises(OtherDriver):
        command.require("uuid")


def test_a_driver_gives_up_on_a_command_that_does_not_hand_over(monkeypatch):
    monkeypatch.setattr(ownership, "HANDOVER_SECONDS", 0.2)
    command = standing_in()
    with pytest.raises(OtherDriver):
        driver()
    command.require("uuid")


def test_no_command_stands_in_while_a_driver_waits():
    with locks.shared("wanted.vg"):
        assert not Ownership("vg").stand_in()


def test_a_command_wakes_whoever_listens_for_its_group():
    ownership.wake_driver("vg")  # With no listener, this does not wait.
    woken, stopped = queue.Queue(), []
    ownership.on_wake("vg", lambda: woken.put("vg"), lambda: bool(stopped))
    assert poll(lambda: ownership.wake_driver("vg") or not woken.empty(), WAIT_SECONDS, 0.01)
    stopped.append(True)
    ownership.wake_driver("vg")
