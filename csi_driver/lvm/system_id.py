"""The system ID that the host's own LVM has, for a driver whose container has another name and machine ID."""

import hashlib
import hmac
import os
import uuid
from pathlib import Path

from csi_driver.host.files import text_of
from csi_driver.host.programs import run_hot

# LVM's own, for `appmachineid`.
_APPLICATION = bytes.fromhex("f64406832c2140e8ac5422d1089aae03")


def host_process() -> Path:
    """Where the chart mounts the host's /proc/1."""
    return Path(os.environ.get("HEADROOM_HOST_INIT") or "/host/init")


def of_host(source: str, file: str) -> str | None:
    """`source` and `file` are the host's settings. None where LVM is to be left to find it by itself."""
    root = host_process() / "root"
    if not os.access(root, os.X_OK):
        return None
    match source:
        case "uname":
            return run_hot("nsenter", f"--uts={host_process()}/ns/uts", "uname", "--nodename").strip()
        case "machineid":
            return _first_line(root / "etc/machine-id")
        case "appmachineid":
            machine = bytes.fromhex(_first_line(root / "etc/machine-id"))
            digest = hmac.digest(machine, _APPLICATION, hashlib.sha256)
            return uuid.UUID(bytes=digest[:16], version=4).hex if machine else ""
        case "file":
            return _first_line(root / file.lstrip("/"))
    return None


def _first_line(file: Path) -> str:
    lines = (line.strip() for line in text_of(file).splitlines())
    return next((line for line in lines if line and not line.startswith("#")), "")
