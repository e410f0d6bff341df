"""Where the lab keeps its files, and what kind of node it is. The host and the guest both read this."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = (ROOT / ".lab").resolve()
# The only directory of the host that a guest can write to.
EXCHANGE = CACHE / "exchange"
DISK_DIRECTORY = os.environ.get("HEADROOM_LAB_DISK_DIR")

# For each LVM, the directories of .lab/layers that the guest lays over the host's files, from the top down.
_LAYERS = {"2.03.31": ("trixie",), "2.03.16": ("bookworm-lvm", "trixie")}


def _chosen(variable, *choices):
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise SystemExit(f"{variable} must be {' or '.join(choices)}, not {value}")
    return value


PROFILE = _chosen("HEADROOM_LAB_PROFILE", "udev", "bare", "systemd")
UDEV = PROFILE != "bare"
LVM = _chosen("HEADROOM_LAB_LVM", *_LAYERS)
LAYERS = _LAYERS[LVM]
KERNEL = _chosen("HEADROOM_LAB_KERNEL", "auto", "uml", "uml-stable", "qemu")
