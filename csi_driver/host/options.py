"""The flags of a command that the code which talks to the host goes by.

They hold within a `with` block, and in the threads that `waiting.in_thread` starts from there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

DEFAULT_COMMAND_TIMEOUT = 60.0


class HostOptions(NamedTuple):
    # In seconds. A program that runs for longer is killed.
    command_timeout: float = DEFAULT_COMMAND_TIMEOUT
    # A path within the hierarchy or a whole one, `off`, or empty for the pods' cgroup.
    io_cgroup: str = ""


_DEFAULTS = HostOptions()
_options: ContextVar[HostOptions] = ContextVar("options", default=_DEFAULTS)


def current() -> HostOptions:
    return _options.get()


@contextmanager
def using(options: HostOptions) -> Iterator[None]:
    token = _options.set(options)
    try:
        yield
    finally:
        _options.reset(token)
