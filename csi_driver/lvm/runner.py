"""The one way in which `lvm` is run."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from csi_driver.errors import NoExtents, ProgramFailed, Stalled, Unavailable
from csi_driver.host import udev
from csi_driver.host.programs import reading_from, run, run_hot
from csi_driver.lvm import nodes, settings, shell
from csi_driver.lvm.model import Scope

_NO_EXTENTS = re.compile("[Ii]nsufficient .*(space|extents)|Not enough PVs with free space")
# LVM says this of each of the host's settings that one of ours replaces.
_OVERRIDDEN = re.compile(r".*WARNING: Ignoring duplicate config value.*\n?")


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
    with _changing(command):
        if scope or overrides or not shell.try_run(_prepared(), [command, *arguments]):
            _run(scope, command, arguments, overrides)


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
        # A report would read the metadata's backup, and write it if it is old.
        return _run(scope, command, arguments, f"backup{{backup=0}} {overrides}")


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
