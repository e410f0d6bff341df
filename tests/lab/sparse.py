"""The file that is a guest's disk, and the bound on what it takes of the host's."""

import contextlib
import os
import shutil
import subprocess
import threading

from tests.pools import GIB, MIB

# Tests carve their disks out of it in order, and never use a part twice.
DISK_BYTES = 2 << 40
_DEFAULT_LIMIT_MIB = 8192
_HOST_RESERVE_BYTES = GIB // 2


class SparseDisk:
    """The guest writes an offset into `freed_file` once it has finished with all that lies before it."""

    def __init__(self, path, freed_file):
        self.path, self.freed_file = path, freed_file
        self.limit_bytes = int(os.environ.get("HEADROOM_LAB_DISK_MIB") or _DEFAULT_LIMIT_MIB) * MIB
        self.peak_bytes = 0
        # Why the guest was stopped, if it was.
        self.trouble = None
        with path.open("wb") as file:
            file.truncate(DISK_BYTES)

    @property
    def used_bytes(self):
        return self.path.stat().st_blocks * 512

    def watch(self, stop_guest):
        """For the length of one boot."""
        self.freed_file.write_text("")
        self._freed, self.trouble, self._ended = 0, None, threading.Event()
        self._watcher = threading.Thread(target=self._watch, args=(stop_guest,), daemon=True)
        self._watcher.start()

    def stop_watching(self):
        self._ended.set()
        self._watcher.join()
        with contextlib.suppress(FileNotFoundError):  # The machine has been closed.
            self._give_back()

    def _watch(self, stop_guest):
        with contextlib.suppress(FileNotFoundError):
            while not self.trouble and not self._ended.wait(0.5):
                self.peak_bytes = max(self.peak_bytes, self.used_bytes)
                self._give_back()
                self.trouble = self._find_trouble()
        if self.trouble:
            stop_guest()

    def _give_back(self):
        text = self.freed_file.read_text()
        if text.endswith("\n") and int(text) > self._freed:
            part = ["--offset", str(self._freed), "--length", str(int(text) - self._freed)]
            # If the host's filesystem cannot do this, the limit still holds.
            subprocess.run(["fallocate", "--punch-hole", *part, self.path], capture_output=True)
            self._freed = int(text)

    def _find_trouble(self):
        if (used := self.used_bytes) > self.limit_bytes:
            return (
                f"The lab was stopped: its disk takes {used // MIB} MiB, and the limit is "
                f"{self.limit_bytes // MIB} MiB. HEADROOM_LAB_DISK_MIB sets the limit."
            )
        if (free := shutil.disk_usage(self.path).free) < _HOST_RESERVE_BYTES:
            return f"The lab was stopped: only {free // MIB} MiB are free in {self.path.parent}."
        return None
