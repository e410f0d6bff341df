"""Running programs, each under a deadline.

A program gets a session of its own, so that a signal meant for the driver does not stop it halfway, and so
that its children go with it when it overruns. It is then killed but not waited for: on a hung disk it may
never die.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import threading

import sh

from csi_driver.errors import ProgramFailed, Unavailable, WrongState

DEFAULT_DEADLINE_SECONDS = 60.0
deadline_seconds = DEFAULT_DEADLINE_SECONDS

_ENVIRONMENT = {
    "LC_ALL": "C",
    # LVM and dmsetup make device nodes themselves and never wait for udev, which a container may not reach.
    # It also keeps the host's udev rules from acting on what tenants write into their volumes.
    "DM_DISABLE_UDEV": "1",
    "LVM_SUPPRESS_FD_WARNINGS": "1",
}


def run(program: str, *arguments: str) -> str:
    """Return the program's output, or raise if it fails or overruns."""
    ended = threading.Event()
    running = sh.Command(locate(program))(
        *arguments,
        _env=os.environ | _ENVIRONMENT,
        _in=b"",
        _tty_out=False,
        _new_session=True,
        _bg=True,
        _bg_exc=False,
        _done=lambda *_: ended.set(),
    )
    if not ended.wait(deadline_seconds):
        raise _abandon(program, running.pid)
    try:
        return str(running.stdout.decode(errors="replace"))
    except sh.ErrorReturnCode as error:
        raise ProgramFailed(program, error.exit_code, error.stderr.decode(errors="replace")) from None


def run_hot(program: str, *arguments: str) -> str:
    """`run` for programs that every call needs. `sh` forks the interpreter; see tests/bench/spawning.py."""
    process = subprocess.Popen(
        [locate(program), *arguments],
        env=os.environ | _ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    )
    try:
        stdout, stderr = process.communicate(timeout=deadline_seconds)
    except subprocess.TimeoutExpired:
        error = _abandon(program, process.pid)
        threading.Thread(target=process.communicate, daemon=True).start()
        raise error from None
    if process.returncode:
        raise ProgramFailed(program, process.returncode, stderr)
    return stdout


def locate(program: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise WrongState(f"{program} is not installed on this node")
    return path


def _abandon(program: str, pid: int) -> Unavailable:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return Unavailable(f"{program} did not end within {deadline_seconds:g} s and was killed")
