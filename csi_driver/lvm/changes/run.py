"""Running an LVM command for its effect."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from csi_driver.errors import NoExtents, ProgramFailed, Unavailable
from csi_driver.host import udev
from csi_driver.host.programs import run, without_fork
from csi_driver.lvm import nodes, shell, write_watch
from csi_driver.lvm.model import Scope
from csi_driver.lvm.runner import epochs, explained, prepared, run_alone, without_namesakes, words_of


def change(scope: Scope, command: str, *arguments: str, overrides: str = "") -> None:
    """Run a command for its effect: in a shell, unless a disk hangs or the shell cannot take it."""

    def attempt() -> None:
        if scope or overrides or not shell.try_run(prepared(), [command, *arguments]):
            run_alone(scope, command, arguments, overrides)

    try:
        with _changing(command):
            without_namesakes(scope, attempt)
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
        words = words_of(scope, command, arguments, "")
        run("lvm", *words, environment=prepared().environment, spawner=partial(without_fork, stdin=lock))


@contextmanager
def _changing(command: str) -> Iterator[None]:
    try:
        with explained(command):
            yield
    finally:
        epochs.change = object()
        if udev.is_running():
            nodes.remove_stale()
