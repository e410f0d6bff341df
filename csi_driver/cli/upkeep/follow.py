"""Following work until it ends, and doing it in this process for as long as no driver does."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn

from csi_driver import service
from csi_driver.cli import show
from csi_driver.errors import HeadroomError
from csi_driver.node import Group, Node, ownership
from csi_driver.work.due import open_node

LOOK_SECONDS = 1.0
# Between the lines that a pipe gets, as under `kubectl exec` without -t.
LINE_SECONDS = 10.0
STOP_SECONDS = 90.0
# A group can be unreadable for a moment, as while a disk fails.
MAX_FAILED_LOOKS = 10


def is_served(group: Group) -> bool:
    return group.cache.last is None or ownership.is_served(group.name, group.cache.last.vg.uuid)


def follow(node: Node, groups: list[Group], remaining_bytes: Callable[[], int | None]) -> None:
    """Until `remaining_bytes` gives None."""
    failed = 0
    with closing(_StandIn(node)) as stand_in, closing(_Meter()) as meter:
        while True:
            stand_in.attend(groups)
            try:
                if (remaining := remaining_bytes()) is None:
                    return
                meter.show(remaining)
                failed = 0
            except HeadroomError:
                if (failed := failed + 1) == MAX_FAILED_LOOKS:
                    raise
            time.sleep(LOOK_SECONDS)


class _StandIn:
    """It serves all groups, since a copy in one can keep a volume in another from being wiped."""

    def __init__(self, node: Node) -> None:
        self._config = node.config
        self._serving: Node | None = None

    def attend(self, groups: list[Group]) -> None:
        if self._serving is None and not all(map(is_served, groups)):
            node_id = os.environ.get("HEADROOM_NODE_ID") or socket.gethostname()
            self._serving = open_node(self._config, node_id)
            try:
                if all(each.stand_in() for each in self._ownerships()):
                    service.start(self._serving, standing_in=True)
                    return
            except ownership.OtherDriver:  # It has yet to find this group.
                pass
            self.close()
        elif any(each.is_wanted for each in self._ownerships()):
            self.close()

    def _ownerships(self) -> list[ownership.Ownership]:
        groups = self._serving.groups.values() if self._serving else ()
        return [group.cache.ownership for group in groups if group.cache.ownership]

    def close(self) -> None:
        if self._serving:
            self._serving.jobs.stop(STOP_SECONDS)
            with ExitStack() as locks:
                for group in self._serving.groups.values():
                    locks.enter_context(group.lock.held())
                    ownership.wake_driver(group.name)  # Its listener then ends.
                for each in self._ownerships():
                    each.resign()
        self._serving = None


class _Meter:
    def __init__(self) -> None:
        self._console = show.console(stderr=True)
        columns = (BarColumn(), TextColumn("{task.description}", markup=False))
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task("")
        self._started = self._printed = time.monotonic()
        self._done, self._last = 0, -1

    def show(self, remaining: int) -> None:
        """Work can be added on the way, so what is done is summed up from the falls."""
        now, first = time.monotonic(), self._last < 0
        self._done, self._last = self._done + max(0, self._last - remaining), remaining
        words = f"{show.size(self._done)} done, {show.size(remaining)} to go"
        if self._done and remaining:
            seconds = round(remaining * (now - self._started) / self._done)
            words += f", about {timedelta(seconds=seconds)} left"
        if self._console.is_terminal:
            self._bar.start()
            total = self._done + remaining
            self._bar.update(self._task, completed=self._done, total=total, description=words)
        elif (first and remaining) or now - self._printed >= LINE_SECONDS:
            self._printed = now
            self._console.print(words)

    def close(self) -> None:
        self._bar.stop()
