"""Which node and which process serve a group. With no driver, a command stands in until one starts."""

import os
from collections.abc import Callable
from typing import BinaryIO

from csi_driver.errors import Unavailable, WrongState
from csi_driver.host import locks, state
from csi_driver.metadata import ids
from csi_driver.waiting import in_thread, poll

# A command ends the step that it is at before it hands a group over.
HANDOVER_SECONDS = 120.0
_NODE_FILE = "node.json"


class OtherDriver(Unavailable):
    """Another process serves this group."""


class NotOurs(WrongState):
    """The group of this name that is here has to be imported before this node serves it."""


def note_node_id(node_id: str) -> None:
    """For the commands, which are not given the driver's --node-id."""
    if state.recall(_NODE_FILE, str) != node_id:
        state.remember(_NODE_FILE, node_id)


def known_node_label() -> str:
    """For a command. Empty if nothing tells."""
    node_id = os.environ.get("HEADROOM_NODE_ID") or state.recall(_NODE_FILE, str)
    return ids.node_label(node_id) if node_id else ""


class Ownership:
    def __init__(self, name: str) -> None:
        self._name, self._uuid = name, ""
        self._file: BinaryIO | None = None
        self._standing_in: BinaryIO | None = None
        self._resigned = False

    def require(self, uuid: str) -> None:
        """Take the group of this UUID, unless this process has it already."""
        if self._resigned or (uuid != self._uuid and not self._take(uuid) and not self._take_over(uuid)):
            raise OtherDriver(f"another Headroom process serves volume group {self._name}")

    def _take(self, uuid: str) -> bool:
        if file := locks.try_lock(uuid):
            self._file, self._uuid = file, uuid
        return file is not None

    def _take_over(self, uuid: str) -> bool:
        stand_in = f"stand-in.{self._name}"
        if not self._standing_in and locks.is_held(stand_in):
            with locks.shared(f"wanted.{self._name}"):
                poll(lambda: self._take(uuid) or not locks.is_held(stand_in), HANDOVER_SECONDS, 0.1)
        return self._uuid == uuid or self._take(uuid)

    def stand_in(self) -> bool:
        """For a command, before it reads the group. False if another command does, or a driver waits."""
        self._standing_in = None if self.is_wanted else locks.try_lock(f"stand-in.{self._name}")
        return self._standing_in is not None

    @property
    def is_wanted(self) -> bool:
        return locks.is_held(f"wanted.{self._name}")

    def resign(self) -> None:
        """Every later read of the group fails, so nothing in this process changes it again."""
        self._resigned = True
        for file in filter(None, (self._file, self._standing_in)):
            file.close()


def is_served(name: str, uuid: str) -> bool:
    """By a driver or a command. A driver that starts during the test is not turned away by it."""
    lock = locks.try_lock(f"stand-in.{name}")
    if lock is None:
        return True
    with lock:
        return locks.is_held(uuid)


def wake_driver(name: str) -> None:
    """Tell whoever serves the group that its tags call for work."""
    locks.ring(f"bell.{name}")


def on_wake(name: str, react: Callable[[], None], stopped: Callable[[], bool]) -> None:
    def listen() -> None:
        for _ in locks.rings(f"bell.{name}"):
            if stopped():
                return
            react()

    in_thread(listen)
