"""A long-lived `lvm` shell, which saves a command the start of a process. One that overlaps with another
gets a shell of its own. Only one is kept, since each holds the memory that its last group's metadata took.

A shell holds no lock and no disk between commands. It does remember which devices it has rejected, and
whatever a failed command left behind, so it is replaced at any doubt.
"""

import contextlib
import re
import socket
import threading
from collections.abc import Sequence
from pathlib import Path

from csi_driver.errors import ProgramFailed
from csi_driver.host import mapper
from csi_driver.host.coprocess import MAX_LINE_BYTES, Coprocess, Ended
from csi_driver.host.programs import Environment
from csi_driver.lvm.settings import Settings

# After so long, a scan of the host's disks is taken to hang on one of them.
LATE_SECONDS = 5.0
MAX_WORDS = 60
# Its list of devices only grows.
MAX_COMMANDS = 500
# The C library then gives large buffers back when they are freed, which halves what a shell keeps.
_THRIFTY = {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}

# The shell has no way to quote everything, so it gets only words that need no quoting.
_WORD = re.compile(r"[A-Za-z0-9/_+.-][A-Za-z0-9/_+.:=!&#@\\-]*")
_END = re.compile(rb'"log_type":"status", "log_context":"shell", "log_ret_code":"\d+".*\s*\]\s*\}')
# Not read as JSON, since LVM does not escape a backslash.
_ROW = re.compile(
    r'\{"log_type":"(\w+)", "log_context":"\w*", "log_ret_code":"(\d+)", "log_message":"(.*)"\}'
)
_SUCCESS = 1
# Any `--config` makes LVM drop its caches. This one repeats a setting that it has.
_RELOAD = "--config=global/use_aio=0"


def _hangs_in_its_scan(pid: int) -> bool:
    """LVM reads all of the host's disks before it locks a group, and changes nothing without that lock."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        files = [link.readlink().name for link in Path(f"/proc/{pid}/fd").iterdir()]
    except OSError:
        return False
    return state == "D" and not any(name.startswith("V_") for name in files)


class _Shell:
    def __init__(self, settings: Settings, environment: Environment) -> None:
        self.settings, self.commands = settings, 0
        self._made_for = settings, environment, _generation
        self.coprocess = Coprocess("lvm", {**environment, **_THRIFTY})
        # The block devices from just before its last command.
        self._devices: set[int] = set()

    def run(self, words: Sequence[str]) -> None:
        self.commands += 1
        if self.settings.activation:
            # LVM 2.03.31 keeps a list of the active volumes, and misses new ones whose names sort last. It
            # would grow or snapshot such a volume behind the kernel's back, or free its extents while mapped.
            before, self._devices = self._devices, mapper.block_device_inodes()
            words = words if self._devices <= before else [*words, _RELOAD]
        rows = _ROW.findall(self.coprocess.ask(" ".join(words), _END, LATE_SECONDS, _hangs_in_its_scan))
        self._remove_drafts()
        status = int(rows[-1][1])
        if status != _SUCCESS:
            self.coprocess.close()
            said = (text.replace('\\"', '"') for kind, _, text in rows if kind in ("warn", "error"))
            raise ProgramFailed(words[0], status, "\n".join(said))

    def _remove_drafts(self) -> None:
        """On a full disk LVM leaves a file behind for each backup that fails. The name tells whose it is."""
        if directory := self.settings.backup_directory:
            with contextlib.suppress(OSError):
                for draft in directory.glob(f".lvm_{socket.gethostname()}_{self.coprocess.pid}_*"):
                    draft.unlink()

    def serves(self, settings: Settings, environment: Environment) -> bool:
        return self._made_for == (settings, environment, _generation) and self.commands < MAX_COMMANDS


_lock = threading.Lock()
_idle: list[_Shell] = []
_generation = 0


def try_run(settings: Settings, words: Sequence[str]) -> bool:
    """Run a command that prints nothing of use. False if no shell can, and it has not been started."""
    if len(words) > MAX_WORDS or sum(map(len, words)) + len(words) > MAX_LINE_BYTES:
        return False
    shell = _take(settings) if all(map(_WORD.fullmatch, words)) else None
    if shell is None:
        return False
    shell.run(words)
    with _lock:
        if _idle:
            _idle.pop().coprocess.close()
        _idle.append(shell)
    return True


def forget() -> None:
    """Use none of today's shells again."""
    global _generation
    with _lock:
        _generation += 1


def _take(settings: Settings) -> _Shell | None:
    environment = settings.environment
    with _lock:
        if _idle:
            shell = _idle.pop()
            if shell.serves(settings, environment) and shell.coprocess.running:
                return shell
            shell.coprocess.close()
    shell = _Shell(settings, environment)
    try:
        shell.run(["formats"])
    except (Ended, ProgramFailed):  # LVM can be built without a shell.
        return None
    return shell
