"""What all long work is made of.

Work is a request that is stored in tags, a pure plan, and steps. A step may be cut off anywhere, since the
next plan is made from the tags as they then are.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeVar

from csi_driver.engine.writer import Writer
from csi_driver.lvm import VolumeGroup
from csi_driver.node import Attempt, Group, Inventory, Node
from csi_driver.waiting import Stop

# What is left of a step once the group is unlocked.
Rest = Callable[[], object] | None


@dataclass(frozen=True)
class Activity:
    """What a plan needs to know beside one group's tags."""

    # The keys of jobs. Those that are paused failed a moment ago.
    running: frozenset[str] = frozenset()
    paused: frozenset[str] = frozenset()
    # The IDs that a call or a copy reads, or is about to, in whichever group.
    being_read: frozenset[str] = frozenset()
    # Those of the copies that are being built or filled, or whose group does not answer.
    unfinished_copies: frozenset[str] = frozenset()


class Situation(NamedTuple):
    inventory: Inventory
    activity: Activity = Activity()
    # The steps that come before this one in its plan, whether or not they are ready.
    earlier: Sequence["Step"] = ()


@dataclass(frozen=True)
class Context:
    """What a step or a call is given to change a group. No plan has one."""

    node: Node
    writer: Writer
    group: Group
    stop: Stop = field(default_factory=Stop)
    planned_from: Inventory | None = None

    @property
    def inventory(self) -> Inventory:
        """What the step was planned from. For a job, the group as it is."""
        return self.planned_from or self.group.cache.require()

    @property
    def vg(self) -> VolumeGroup:
        return self.inventory.vg


class Step(ABC):
    # Whether a round may take it more than once, as it does a move for each piece.
    repeats: ClassVar[bool] = False
    # Whether the calls and jobs that wait are woken after it.
    announces: ClassVar[bool] = False

    def ready(self, now: Situation) -> bool:
        return True

    @abstractmethod
    def describe(self, inventory: Inventory) -> str:
        """In the imperative, as in `move a leg of VOLUME to DISK`. It tells the step from all others."""

    def bytes_left(self, inventory: Inventory) -> int:
        """What it has still to write."""
        return 0

    def attempt(self, inventory: Inventory) -> Attempt | None:
        """How it is tried again after a failure. With none, the failure is that of whoever runs the plan."""
        return None

    @abstractmethod
    def run(self, context: Context) -> Rest:
        """With the group locked and just as it was planned from. It raises `Pending` if it has to wait."""


@dataclass(frozen=True)
class Job(Step):
    """A step that takes long. It has a thread of its own, and locks the group only when it needs to."""

    # A volume's ID, or words such as `the disks of group data`.
    id: str

    # For the log, which speaks of the `wipe of ID`.
    kind: ClassVar[str]
    max_pause_seconds: ClassVar[float] = 60.0

    @property
    def key(self) -> str:
        """Only one job runs for each key."""
        return self.id

    @property
    def look_seconds(self) -> float:
        """While it waits, it is looked at again so soon, or at the next announcement."""
        return 2.0

    def ready(self, now: Situation) -> bool:
        return self.key not in now.activity.paused

    def describe(self, inventory: Inventory | None = None) -> str:
        return f"{self.kind} of {self.id}"

    def attempt(self, inventory: Inventory | None = None) -> Attempt:
        return Attempt(self.key, None, self.max_pause_seconds, first_pause_seconds=1)

    @abstractmethod
    def run(self, context: Context) -> None:
        """If it raises `Pending`, it keeps its thread and is run again."""


_S = TypeVar("_S", bound=Step)


def ready_among(plan: Iterable[_S], inventory: Inventory) -> Iterator[_S]:
    earlier: list[Step] = []
    now = Situation(inventory, earlier=earlier)
    for step in plan:
        if step.ready(now):
            yield step
        earlier.append(step)
