"""Running `lvm` for its output, and what `changes/run.py` shares with that."""

import json
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from csi_driver.errors import NoExtents, ProgramFailed, Stalled, Unavailable
from csi_driver.host.programs import run_hot
from csi_driver.lvm import namesakes, nodes, settings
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


def lvm(scope: Scope, command: str, *arguments: str, overrides: str = "") -> str:
    """Run a command for its output, in a process that remembers nothing."""
    with explained(command):
        return without_namesakes(
            scope, lambda: run_alone(scope, command, arguments, f"{_NO_BACKUP} {overrides}")
        )


def rows(scope: Scope, command: str, *arguments: str, overrides: str = "") -> list[dict[str, str]]:
    """Those of `pvs`, `vgs` or `lvs`."""
    output = lvm(scope, command, "--reportformat=json", *arguments, overrides=overrides)
    return list(json.loads(output)["report"][0][command.removesuffix("s")])


def without_namesakes(scope: Scope, attempt: Callable[[], _T]) -> _T:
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
    now = prepared()
    environment = now.environment_behind(Screen.now(now.scans_volumes, with_namesakes=True))
    words = words_of((), "vgs", namesakes.LISTING, f'{_NO_BACKUP} devices{{hints="none"}}')
    namesakes.sort_out(run_hot("lvm", *words, environment=environment), needed)


def run_alone(scope: Scope, command: str, arguments: Sequence[str], overrides: str = "") -> str:
    return run_hot("lvm", *words_of(scope, command, arguments, overrides), environment=prepared().environment)


def words_of(scope: Scope, command: str, arguments: Sequence[str], overrides: str) -> list[str]:
    devices = [f"--devices={path}" for path in scope]
    config = f"{settings.SHAPE} log{{report_command_log=0}} {overrides}".rstrip()
    return [command, *arguments, *devices, "--config", config]


def prepared() -> settings.Settings:
    now = settings.current()
    if now.under_udev:
        nodes.prepare()
    return now


@contextmanager
def explained(command: str) -> Iterator[None]:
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
