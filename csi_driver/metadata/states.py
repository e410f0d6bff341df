"""The life of a volume, a snapshot or a temporary snapshot. docs/format.md draws this table."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from csi_driver.errors import WrongState
from csi_driver.metadata.ids import Kind


class State(StrEnum):
    """The values are stored in tags."""

    # Never handed out, and holds nothing. It is removed unless a running call is at work on it.
    BUILDING = "building"
    COPYING = "copying"
    # The copy is whole. Its temporary snapshot is still to be removed, or its gaps to be zeroed.
    COPIED = "copied"
    FAILED = "failed"
    READY = "ready"
    # Gone for the caller, but intact for as long as copies read from it.
    DELETED = "deleted"
    WIPING = "wiping"


class Event(Enum):
    CREATE = auto()
    CREATE_WHOLE = auto()
    RESERVE_UNWIPED = auto()
    FINISH_BUILDING = auto()
    START_COPY = auto()
    END_COPY = auto()
    FAIL_COPY = auto()
    FINISH_COPY = auto()
    DELETE = auto()
    START_WIPE = auto()
    RELEASE = auto()
    REMOVE = auto()


@dataclass(frozen=True)
class Transition:
    # None stands for a logical volume that does not exist.
    sources: tuple[State | None, ...]
    target: State | None
    kinds: tuple[Kind, ...] = tuple(Kind)


_PERMANENT, _TEMPORARY = (Kind.VOLUME, Kind.SNAPSHOT), (Kind.TEMPORARY,)
_NOT_DELETED = (State.BUILDING, State.COPYING, State.COPIED, State.FAILED, State.READY)

TRANSITIONS: Mapping[Event, Transition] = {
    Event.CREATE: Transition((None,), State.BUILDING, _PERMANENT),
    # One command makes all of it, or it is adopted.
    Event.CREATE_WHOLE: Transition((None,), State.READY, (Kind.VOLUME, Kind.TEMPORARY)),
    Event.RESERVE_UNWIPED: Transition((None,), State.WIPING, _TEMPORARY),
    Event.FINISH_BUILDING: Transition((State.BUILDING,), State.READY, _PERMANENT),
    Event.START_COPY: Transition((State.BUILDING,), State.COPYING, _PERMANENT),
    Event.END_COPY: Transition((State.COPYING,), State.COPIED, _PERMANENT),
    Event.FAIL_COPY: Transition((State.COPYING, State.COPIED), State.FAILED, _PERMANENT),
    # A restore has no temporary snapshot, and so skips `copied` unless it has gaps.
    Event.FINISH_COPY: Transition((State.COPYING, State.COPIED), State.READY, _PERMANENT),
    Event.DELETE: Transition(_NOT_DELETED, State.DELETED, _PERMANENT),
    Event.START_WIPE: Transition((State.DELETED,), State.WIPING, _PERMANENT),
    Event.RELEASE: Transition((State.READY,), State.WIPING, _TEMPORARY),
    # Straight from `ready` or `deleted` where there is nothing to wipe, or it cannot be wiped in place.
    Event.REMOVE: Transition((State.BUILDING, State.READY, State.DELETED, State.WIPING), None),
}


def after(event: Event, kind: Kind | None, state: State | None) -> State | None:
    """The state that the event leads to. It is an error if the table does not allow it."""
    transition = TRANSITIONS[event]
    if state not in transition.sources or kind not in transition.kinds:
        raise WrongState(f"{event.name} does not apply to a {kind and kind.noun} in the state {state}")
    return transition.target
