"""The one way in which `lvm` is run."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from csi_driver.errors import NoExtents, ProgramFailed, Stalled, Unavailable
from csi_driver.host import udev
from csi_driver.host.programs import reading_from, run, run_hot
from csi_driver.lvm import namesakes, nodes, settings, shell, write_watch
from csi_driver.lvm.model import Scope
from csi_driver.lvm.screen import Screen

_T = TypeVar("_T")

_NO_EXTENTS = re.compile("[Ii]nsufficient .*(space|extents)|Not enough PVs with free space")
# LVM says this of each of the host's settings that one of ours replaces.
_OVERRIDDEN = re.compile(r".*WARNING: Ignoring duplicate config value.*\n?")
# A report would read the metadata's backup, and write it if it is old.
_NO_BACKUP = "backup{backup=0}"


@dataclass
class Epochs:
    """Each is replaced when such a thing happens, in any group. Who kept the old one can tell."""

    change: object = None
    hang: object = None
    # When a change last hung in its scan of the host's disks, on the monotonic clock.
    stall: float = -math.inf


epochs = Epochs()


def change(scope: Scope, command: str, *arguments: str, overrides: str = "") -> None:
    """Run a command for its effect: in a shell, unless a disk hangs or the shell cannot take it."""

    def attempt() -> None:
        if scope or overrides or not shell.try_run(_prepared(), [command, *arguments]):
            _run(scope, command, arguments, overrides)

    try:
        with _changing(command):
            _without_namesakes(scope, attempt)
    except NoExtents:
        raise
    except ProgramFailed as error:
        if marks := write_watch.after_failure(arguments):
            paths = " and ".join(sorted(mark.path for mark in marks))
            raise Unavailable(f"{command} failed, as writes are refused by {paths}") from error
        raise


def change_holding(lock: int, scope: Scope, command: str, *arguments: str) -> None:
    """`change` for a command that is to hold a lock until it ends, even if the driver dies first. It gets the
    lock as its standard input, since LVM closes every other descriptor."""
    with _changing(command):
        words = _words(scope, command, arguments, "")
        run("lvm", *words, environment=_prepared().environment, spawner=reading_from(lock))


@contextmanager
def _changing(command: str) -> Iterator[None]:
    try:
        with _explained(command):
            yield
    finally:
        epochs.change = object()
        if udev.is_running():
            nodes.remove_stale()


def lvm(scope: Scope, command: str, *arguments: str, overrides: str = "") -> str:
    """Run a command for its output, in a process that remembers nothing."""
    with _explained(command):
        return _without_namesakes(scope, lambda: _run(scope, command, arguments, f"{_NO_BACKUP} {overrides}"))


def _without_namesakes(scope: Scope, attempt: Callable[[], _T]) -> _T:
    if not scope and namesakes.may_have_changed():
        hide_namesakes()
    try:
        return attempt()
    except ProgramFailed as error:
        if not (name := namesakes.refused_name(error.stderr)):
            raise
    hide_namesakes(name)
    return attempt()


def hide_namesakes(needed: str = "") -> None:
    """It reads every disk, whatever LVM's hints say. See `namesakes.sort_out`."""
    now = _prepared()
    environment = now.environment_behind(Screen.now(now.scans_volumes, with_namesakes=True))
    words = _words((), "pvs", namesakes.LISTING, f'{_NO_BACKUP} devices{{hints="none"}}')
    namesakes.sort_out(run_hot("lvm", *words, environment=environment), needed)


def _run(scope: Scope, command: str, arguments: Sequence[str], overrides: str = "") -> str:
    return run_hot("lvm", *_words(scope, command, arguments, overrides), environment=_prepared().environment)


def _words(scope: Scope, command: str, arguments: Sequence[str], overrides: str) -> list[str]:
    devices = [f"--devices={path}" for path in scope]
    config = f"{settings.SHAPE} log{{report_command_log=0}} {overrides}".rstrip()
    return [command, *arguments, *devices, "--config", config]


def _prepared() -> settings.Settings:
    now = settings.current()
    if now.under_udev:
        nodes.prepare()
    return now


@contextmanager
def _explained(command: str) -> Iterator[None]:
    try:
        yield
    except ProgramFailed as error:
        kind = NoExtents if _NO_EXTENTS.search(error.stderr) else ProgramFailed
        raise kind(command, error.status, _OVERRIDDEN.sub("", error.stderr)) from None
    except Unavailable as error:
        if isinstance(error, Stalled):
            epochs.stall = time.monotonic()
        epochs.hang = object()
        raise
