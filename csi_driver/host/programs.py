"""Running programs, each under a deadline.

A program gets a session of its own, so that a signal meant for the driver does not stop it halfway, and so
that its children go with it when it overruns. It is then killed but not waited for: on a hung disk it may
never die. Until it does, the same command is refused, so that such processes do not pile up.
"""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import sh

from csi_driver.errors import ProgramFailed, Unavailable, WrongState
from csi_driver.host import options
from csi_driver.waiting import in_thread

_T = TypeVar("_T")

# Variables to set, or with None to unset.
Environment = Mapping[str, str | None]

_ENVIRONMENT = {
    "LC_ALL": "C",
    # LVM and dmsetup make device nodes themselves and never wait for udev, which a container may not reach.
    "DM_DISABLE_UDEV": "1",
    "LVM_SUPPRESS_FD_WARNINGS": "1",
}
_killed: dict[tuple[str, ...], Future[Any]] = {}


class Overran(Unavailable):
    """A program was killed at its deadline. `ended` comes when it has died."""

    def __init__(self, message: str, ended: Future[Any]) -> None:
        super().__init__(message)
        self.ended = ended


class _Ended(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes


# Runs a command for at most so many seconds.
_Spawner = Callable[[tuple[str, ...], dict[str, str], float | None], _Ended]


def _through_sh(command: tuple[str, ...], environment: dict[str, str], seconds: float | None) -> _Ended:
    process = sh.Command(command[0])(
        *command[1:], _env=environment, _in=b"", _tty_out=False, _new_session=True, _bg=True, _bg_exc=False
    ).process
    # sh's own timeouts either poll or wait for the killed program.
    ended = in_thread(process.wait)
    if not wait([ended], seconds).done:
        raise abandon(command, process.pid, ended)
    return _Ended(process.exit_code or 0, process.stdout, process.stderr)


def without_fork(
    command: tuple[str, ...],
    environment: dict[str, str],
    seconds: float | None,
    descriptors: tuple[int, ...] = (),
    stdin: int = subprocess.DEVNULL,
) -> _Ended:
    """The program also has the `descriptors` open."""
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        command,
        env=environment,
        stdin=stdin,
        stdout=pipe,
        stderr=pipe,
        start_new_session=True,
        pass_fds=descriptors,
    )
    try:
        stdout, stderr = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        raise abandon(command, process.pid, in_thread(process.communicate)) from None
    return _Ended(process.returncode, stdout, stderr)


def run(
    program: str,
    *arguments: str,
    environment: Environment | None = None,
    bounded: bool = True,
    spawner: _Spawner = _through_sh,
) -> str:
    """Return the program's output, or raise if it fails or, if it is `bounded`, overruns."""
    command = admitted((locate(program), *arguments))
    seconds = options.current().command_timeout if bounded else None
    ended = spawner(command, environment_with(environment or {}), seconds)
    if ended.status:
        raise ProgramFailed(program, ended.status, ended.stderr.decode(errors="replace"))
    return ended.stdout.decode(errors="replace")


def run_hot(program: str, *arguments: str, environment: Environment | None = None) -> str:
    """`run` for the way from a create to a mount. `sh` forks the interpreter; see tests/bench/spawning.py."""
    return run(program, *arguments, environment=environment, spawner=without_fork)


def parse_output(parse: Callable[[Iterator[str]], _T], program: str, *arguments: str) -> _T:
    """For output that is too long to keep. `parse` gets its lines as they come, with those of standard error,
    and must read them all or raise."""
    command = admitted((locate(program), *arguments))
    process = subprocess.Popen(
        command,
        env=environment_with({}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )

    def listen() -> _T:
        with process:
            result = parse(line.rstrip("\n") for line in process.stdout or ())
        if process.returncode:
            raise ProgramFailed(program, process.returncode, "")
        return result

    ended = in_thread(listen)
    if not wait([ended], options.current().command_timeout).done:
        raise abandon(command, process.pid, ended)
    return ended.result()


def within_deadline(work: Callable[[], _T], late: str) -> _T:
    """For a system call that may hang as a program would. `late` says what it means if it does."""
    try:
        return in_thread(work).result(options.current().command_timeout)
    except TimeoutError:
        raise Unavailable(late) from None


def locate(program: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise WrongState(f"{program} is not installed on this node")
    return path


def environment_with(more: Environment) -> dict[str, str]:
    merged = {**os.environ, **_ENVIRONMENT, **more}
    return {name: value for name, value in merged.items() if value is not None}


def admitted(command: tuple[str, ...]) -> tuple[str, ...]:
    """The command, unless the same one has overrun and is not dead yet."""
    for killed, ended in list(_killed.items()):
        if ended.done():
            _killed.pop(killed, None)
    if command in _killed:
        raise Unavailable(f"{Path(command[0]).name} still hangs from an earlier try, probably on a disk")
    return command


def abandon(command: tuple[str, ...], pid: int, ended: Future[Any]) -> Unavailable:
    _killed[command] = ended
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    seconds = options.current().command_timeout
    return Overran(f"{Path(command[0]).name} did not end within {seconds:g} s and was killed", ended)
