"""What a kind of background job consists of."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory
from csi_driver.node.node import Node


@dataclass(frozen=True)
class Activity:
    """What the planning of jobs needs to know beside one group's tags. The first four are IDs."""

    running: frozenset[str] = frozenset()
    # Their last job failed a moment ago.
    paused: frozenset[str] = frozenset()
    # Volumes that a call or a copy reads, or is about to, in whichever group.
    being_read: frozenset[str] = frozenset()
    # Copies that are being built or filled, or whose group does not answer.
    unfinished_copies: frozenset[str] = frozenset()
    # The group's classes whose time for a trim has come.
    to_trim: frozenset[str] = frozenset()
    # The group's RAID volumes and pools whose time for a scrub has come, by name.
    to_scrub: frozenset[str] = frozenset()
    has_background_rate: bool = False


@dataclass(frozen=True)
class Task:
    # The volume to work on, or the class.
    id: str
    # Only one job runs for each key.
    key: str
    # It cannot start yet, and no job's end will say when it can. The loop then looks again soon.
    blocked: bool = False


@dataclass(frozen=True)
class JobKind:
    name: str
    # Pure: the work of this kind that is not running.
    due: Callable[[Inventory, Activity], Iterable[Task]]
    # It is given the task's `id` and an event that tells it to stop, and returns whether it finished.
    run: Callable[[Node, Group, str, threading.Event], bool]
