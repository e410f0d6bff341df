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
import threading
from collections.abc import Mapping
from pathlib import Path

import sh

from csi_driver.errors import ProgramFailed, Unavailable, WrongState

DEFAULT_DEADLINE_SECONDS = 60.0
deadline_seconds = DEFAULT_DEADLINE_SECONDS

# Variables to set, or with None to unset.
Environment = Mapping[str, str | None]

_ENVIRONMENT = {
    "LC_ALL": "C",
    # LVM and dmsetup make device nodes themselves and never wait for udev, which a container may not reach.
    "DM_DISABLE_UDEV": "1",
    "LVM_SUPPRESS_FD_WARNINGS": "1",
}
_killed: dict[tuple[str, ...], threading.Thread] = {}


def run(program: str, *arguments: str, bounded: bool = True) -> str:
    """Return the program's output, or raise if it fails or, if it is `bounded`, overruns."""
    command = admitted((locate(program), *arguments))
    running = sh.Command(command[0])(
        *arguments,
        _env=environment_with({}),
        _in=b"",
        _tty_out=False,
        _new_session=True,
        _bg=True,
        _bg_exc=False,
    )
    # sh's own timeouts either poll or wait for the killed program.
    waiter = threading.Thread(target=running.process.wait, daemon=True)
    waiter.start()
    waiter.join(deadline_seconds if bounded else None)
    if waiter.is_alive():
        raise abandon(command, running.pid, waiter)
    ended = running.process
    if ended.exit_code:
        raise ProgramFailed(program, ended.exit_code, ended.stderr.decode(errors="replace"))
    return str(ended.stdout.decode(errors="replace"))


def run_hot(program: str, *arguments: str, environment: Environment | None = None) -> str:
    """`run` for the way from a create to a mount. `sh` forks the interpreter; see tests/bench/spawning.py."""
    command = admitted((locate(program), *arguments))
    process = subprocess.Popen(
        command,
        env=environment_with(environment or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    )
    try:
        stdout, stderr = process.communicate(timeout=deadline_seconds)
    except subprocess.TimeoutExpired:
        waiter = threading.Thread(target=process.communicate, daemon=True)
        waiter.start()
        raise abandon(command, process.pid, waiter) from None
    if process.returncode:
        raise ProgramFailed(program, process.returncode, stderr)
    return stdout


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
    for killed, waiter in list(_killed.items()):
        if not waiter.is_alive():
            _killed.pop(killed, None)
    if command in _killed:
        raise Unavailable(f"{Path(command[0]).name} still hangs from an earlier try, probably on a disk")
    return command


def abandon(command: tuple[str, ...], pid: int, waiter: threading.Thread) -> Unavailable:
    _killed[command] = waiter
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return Unavailable(f"{Path(command[0]).name} did not end within {deadline_seconds:g} s and was killed")
