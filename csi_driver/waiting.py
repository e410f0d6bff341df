"""Waiting with a deadline: for a condition, or for work that may hang on a disk."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")

# Gives the seconds for which this thread may still wait. Each call and each job sets its own.
time_left: ContextVar[Callable[[], float]] = ContextVar("time_left", default=lambda: float("inf"))


class Stopped(Exception):
    """A job ends before its work has. What is left is planned again."""


class Stop(threading.Event):
    """It tells a job to stop."""

    def sleep(self, seconds: float) -> None:
        if self.wait(seconds):
            raise Stopped

    def check(self) -> None:
        if self.is_set():
            raise Stopped


def backoff(failures: int, first_seconds: float, max_seconds: float) -> float:
    """The pause after so many failures in a row."""
    return float(min(first_seconds * 2 ** min(failures - 1, 16), max_seconds))


def wait_for(ready: Callable[[float], bool], seconds: float = float("inf")) -> bool:
    """Call `ready` with short timeouts until it is true. False once the seconds have passed, or the thread's
    own time has run out, as it does when its call or job is cancelled."""
    deadline = time.monotonic() + seconds

    def remaining() -> float:
        return min(deadline - time.monotonic(), time_left.get()())

    while not ready(max(0.0, min(0.5, remaining()))):
        if remaining() <= 0:
            return False
    return True


def poll(condition: Callable[[], bool], seconds: float, pause: float) -> bool:
    """`wait_for` a condition that can only be looked at."""

    def ready(timeout: float) -> bool:
        if condition():
            return True
        time.sleep(min(pause, timeout))
        return False

    return wait_for(ready, seconds)


def in_thread(work: Callable[[], _T]) -> Future[_T]:
    """Unlike an executor's thread, this one does not keep the process from ending while it hangs. It has the
    caller's options, but not its deadline."""
    future: Future[_T] = Future()
    context = copy_context()
    context.run(time_left.set, lambda: math.inf)
    threading.Thread(target=context.run, args=(_fulfil, future, work), daemon=True).start()
    return future


class Worker:
    """`in_thread` for work that is too frequent to start a thread each time. It does one thing at a time."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], object]]] = SimpleQueue()
        in_thread(self._serve)

    def submit(self, work: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        self._queue.put((future, work))
        return future

    def _serve(self) -> None:
        while True:
            _fulfil(*self._queue.get())


def _fulfil(future: Future[_T], work: Callable[[], _T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
