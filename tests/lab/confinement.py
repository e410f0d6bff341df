"""Keeping a guest's kernel to one processor, and away from the host's other processes."""

import contextlib
import fcntl
import functools
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path


@contextlib.contextmanager
def quietest_processor():
    """The one with the fewest guests, counting those of this user's other runs."""
    for turn in itertools.count():
        for processor in sorted(os.sched_getaffinity(0)):
            name = f"headroom-lab-{os.getuid()}-cpu{processor}-{turn}.lock"
            with Path(tempfile.gettempdir(), name).open("a") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield processor
                return


@functools.cache
def pid_namespace():
    """The words that start a command in a PID namespace of its own, or none if this machine allows none."""
    for user in ([], ["--user", "--map-root-user"]):
        words = ["unshare", *user, "--pid", "--fork", "--kill-child"]
        if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
            # The first process of a namespace ignores most signals, so it is a shell and not the kernel.
            return [*words, "sh", "-c", '"$@"; exit', "sh"]
    print("This machine allows no PID namespace, so the lab's kernel runs without one.", file=sys.stderr)
    return []


def confined(command, processor):
    """User-mode Linux signals processes by number. It and its processes take turns through ptrace, which
    is far quicker on one processor. It dies with the thread that started it."""
    pinned = ["taskset", "--cpu-list", str(processor)]
    return [*pinned, "setpriv", "--pdeathsig", "KILL", *pid_namespace(), *command]
