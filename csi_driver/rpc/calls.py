"""What surrounds every call: admission, its deadline, its status code and its line in the log."""

import logging
import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import Message

from csi_driver import errors
from csi_driver.waiting import time_left

log = logging.getLogger(__name__)

# Calls that may touch a disk. Beyond this they are refused at once, which leaves threads for Probe.
MAX_CALLS = 240
# How long a call without a deadline waits for a wipe, a copy or its turn.
MAX_WAIT_SECONDS = 300.0
# gRPC drops a status whose text is much longer, and requests can put their own text into it.
MAX_MESSAGE_CHARS = 600

_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.Conflict: grpc.StatusCode.ALREADY_EXISTS,
    errors.Exhausted: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.OutOfRange: grpc.StatusCode.OUT_OF_RANGE,
    errors.Busy: grpc.StatusCode.ABORTED,
    errors.WrongState: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    Exception: grpc.StatusCode.INTERNAL,
}
_CHANGING = ("Create", "Delete", "Stage", "Unstage", "Publish", "Unpublish", "Expand")
# A list of what may be logged, so that secrets and mount flags cannot be.
_LOGGED_FIELDS = (
    "name",
    "volume_id",
    "snapshot_id",
    "source_volume_id",
    "staging_target_path",
    "target_path",
)


# Is told of each call's method, status code and seconds.
Observer = Callable[[str, str, float], None]


class Relayed(errors.HeadroomError):
    """A node's answer, which the cluster's controller passes on."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Options:
    """Where callers differ in what they can take, the answers that `headroom serve` was told to give."""

    # csi-sanity 5.4 fails on a capability that it does not know. The calls are served either way.
    advertise_health: bool = False
    # Kubernetes refuses a restore that asks for less than the snapshot's size, as the source's request may.
    snapshot_size_as_requested: bool = False


class Calls:
    def __init__(self, observe: Observer | None = None) -> None:
        self._observe = observe or (lambda *_: None)
        # gRPC gives each call an empty context, which would lack the command's options.
        self._context = copy_context()
        self.closing = threading.Event()
        self._admitted = threading.BoundedSemaphore(MAX_CALLS)

    def wrap(
        self, method: Callable[[Any], Message], limited: bool
    ) -> Callable[[Message, grpc.ServicerContext], Message]:
        name = method.__name__

        def handle(request: Message, context: grpc.ServicerContext) -> Message:
            started = time.monotonic()
            time_left.set(self._time_left(context, started))
            try:
                reply = self._admit(method, request) if limited else method(request)
            except Exception as error:
                seconds = time.monotonic() - started
                code, message = failure(name, request, error, seconds)
                self._observe(name, code.name, seconds)
                context.abort(code, message)
            seconds = time.monotonic() - started
            self._observe(name, "OK", seconds)
            log_success(name, request, reply, seconds)
            return reply

        return lambda request, context: self._context.copy().run(handle, request, context)

    def _admit(self, method: Callable[[Any], Message], request: Message) -> Message:
        if not self._admitted.acquire(blocking=False):
            raise errors.Unavailable(f"{MAX_CALLS} calls are running; try again")
        try:
            return method(request)
        except errors.Stalled:
            return method(request)
        finally:
            self._admitted.release()

    def _time_left(self, context: grpc.ServicerContext, started: float) -> Callable[[], float]:
        """Waiting ends early enough for the caller to hear ABORTED, and not its own timeout."""
        allowed = min(context.time_remaining(), MAX_WAIT_SECONDS)
        until = started + allowed - min(2.0, allowed / 4)
        return lambda: until - time.monotonic() if context.is_active() and not self.closing.is_set() else 0


def failure(method: str, request: Message, error: Exception, seconds: float) -> tuple[grpc.StatusCode, str]:
    """Log it, and return the status to answer with."""
    own = next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)
    code, message = error.code if isinstance(error, Relayed) else own, str(error)[:MAX_MESSAGE_CHARS]
    bug = not isinstance(error, errors.HeadroomError | OSError)
    call, facts = f"{method}{_subject(request)}: {code.name}", _facts(method, code.name, seconds)
    log.warning("%s in %.3f s: %r", call, seconds, message, exc_info=bug, extra=facts)
    return code, message


def log_success(method: str, request: Message, reply: Message, seconds: float) -> None:
    if method.removeprefix("Node").removeprefix("Controller").startswith(_CHANGING):
        facts = _facts(method, "OK", seconds)
        log.info("%s%s: OK in %.3f s%s", method, _subject(request), seconds, _made(reply), extra=facts)


def _facts(method: str, code: str, seconds: float) -> dict[str, object]:
    """For a log in JSON."""
    return {"facts": {"method": method, "code": code, "seconds": round(seconds, 6)}}


def _subject(request: Message) -> str:
    values = ((field, getattr(request, field, "")) for field in _LOGGED_FIELDS)
    return "".join(f" {field}={value[:256]!r}" for field, value in values if value)


def _made(reply: Any) -> str:
    if hasattr(reply, "volume"):
        return f": {reply.volume.volume_id}, {reply.volume.capacity_bytes} bytes"
    if hasattr(reply, "snapshot"):
        return f": {reply.snapshot.snapshot_id}, {'ready' if reply.snapshot.ready_to_use else 'copying'}"
    return ""
