"""Mounting with an SELinux label.

mount(8) drops such options, without a word, unless it finds the host's /etc/selinux and /sys/fs/selinux. A
container has neither, and the kubelet does not relabel a volume that it has asked to be mounted with a label.
"""

import ctypes
import os
from pathlib import Path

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
    arguments = bytes(device), bytes(point), fs_type.encode(), ctypes.c_ulong(flags), ",".join(rest).encode()
    if ctypes.CDLL(None, use_errno=True).mount(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
