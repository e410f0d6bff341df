"""Mounting with an SELinux label.

mount(8) drops such options, without a word, unless it finds the host's /etc/selinux and /sys/fs/selinux. A
container has neither, and the kubelet does not relabel a volume that it has asked to be mounted with a label.
"""

import os
import sys
from pathlib import Path

from csi_driver.errors import ProgramFailed
from csi_driver.host.programs import run_hot

_LABELS = ("context=", "fscontext=", "defcontext=", "rootcontext=")
# Options that are flags of mount(2). Each is its bit, and the option that clears it.
_FLAGS = {
    "ro": (1, "rw"),
    "nosuid": (1 << 1, "suid"),
    "nodev": (1 << 2, "dev"),
    "noexec": (1 << 3, "exec"),
    "sync": (1 << 4, "async"),
    "dirsync": (1 << 7, None),
    "nosymfollow": (1 << 8, "symfollow"),
    "noatime": (1 << 10, "atime"),
    "nodiratime": (1 << 11, "diratime"),
    "silent": (1 << 15, "loud"),
    "relatime": (1 << 21, "norelatime"),
    "iversion": (1 << 23, "noiversion"),
    "strictatime": (1 << 24, "nostrictatime"),
    "lazytime": (1 << 25, "nolazytime"),
}
_CLEARING = {opposite: bit for bit, opposite in _FLAGS.values() if opposite}
# mount(8) keeps these from the kernel.
_FOR_FSTAB = ("defaults", "auto", "noauto", "nouser", "_netdev")
# In a process of its own, which can be given up when a disk hangs. Its status is the error's number.
_MOUNT = """import ctypes, os, sys
device, point, kind, flags, data = map(os.fsencode, sys.argv[1:])
failed = ctypes.CDLL(None, use_errno=True).mount(device, point, kind, ctypes.c_ulong(int(flags)), data)
sys.exit(ctypes.get_errno() if failed else 0)"""


def applies_to(options: tuple[str, ...]) -> bool:
    """Whether there is a label among the options, and the kernel has a policy to read it by."""
    if not any(option.startswith(_LABELS) for option in options):
        return False
    # Until a policy is loaded, the label of every process is a single word.
    return (
        "selinuxfs" in Path("/proc/filesystems").read_text()
        and ":" in Path("/proc/self/attr/current").read_text()
    )


def mount(device: Path, point: Path, fs_type: str, options: tuple[str, ...]) -> None:
    flags, rest = 0, []
    for option in options:
        if option in _FLAGS:
            flags |= _FLAGS[option][0]
        elif option in _CLEARING:
            flags &= ~_CLEARING[option]
        elif option not in _FOR_FSTAB and not option.startswith(("x-", "X-", "comment=")):
            rest.append(option)
    try:
        run_hot(sys.executable, "-ISc", _MOUNT, str(device), str(point), fs_type, str(flags), ",".join(rest))
    except ProgramFailed as error:
        raise OSError(error.status, os.strerror(error.status)) from None
