"""Checking the fields of requests, and turning them into the driver's own values."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from csi_driver import TOPOLOGY_KEY
from csi_driver.capacity import Hints, SizeRange
from csi_driver.errors import InvalidRequest
from csi_driver.host.filesystems import FILESYSTEMS
from csi_driver.host.luks import MAX_PASSPHRASE_BYTES
from csi_driver.host.mounts import options_of
from csi_driver.metadata import RAW
from csi_driver.volumes.attach.access import Access
from csi_driver.volumes.attach.encryption import Passphrases
from csi_proto import csi_pb2 as csi

MAX_NAME_BYTES = 128
MAX_PATH_BYTES = 4000
MAX_FLAGS_BYTES = 4096
KUBERNETES_PREFIX = "csi.storage.k8s.io/"

_Mode = csi.VolumeCapability.AccessMode
_SINGLE_NODE = (
    _Mode.SINGLE_NODE_WRITER,
    _Mode.SINGLE_NODE_READER_ONLY,
    _Mode.SINGLE_NODE_SINGLE_WRITER,
    _Mode.SINGLE_NODE_MULTI_WRITER,
)
# The control characters that CSI bans from names: all but tab, line feed and carriage return.
_BANNED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class Unsupported(InvalidRequest):
    """A capability that is well formed, but that no volume of this driver has."""


def required(value: str, field: str) -> str:
    if not value:
        raise InvalidRequest(f"{field} is required")
    return value


def name(value: str) -> str:
    if len(required(value, "name").encode()) > MAX_NAME_BYTES:
        raise InvalidRequest(f"name is longer than {MAX_NAME_BYTES} bytes")
    if _BANNED.search(value):
        raise InvalidRequest("name holds a control character")
    return value


def path(value: str, field: str) -> Path:
    result = Path(required(value, field))
    if not result.is_absolute() or not result.name or ".." in result.parts or "\0" in value:
        raise InvalidRequest(f"{field} must be an absolute path below /, with no '..' and no NUL")
    if len(os.fsencode(value)) > MAX_PATH_BYTES or any(len(os.fsencode(part)) > 255 for part in result.parts):
        raise InvalidRequest(f"{field} is longer than {MAX_PATH_BYTES} bytes, or has a part longer than 255")
    return result


def sizes(capacity: csi.CapacityRange) -> SizeRange:
    if capacity.required_bytes < 0 or capacity.limit_bytes < 0:
        raise InvalidRequest("capacity_range holds a negative size")
    return SizeRange(capacity.required_bytes, capacity.limit_bytes)


def parameters(given: Mapping[str, str], *valid: str) -> Mapping[str, str]:
    for key in given:
        if key not in valid and not key.startswith(KUBERNETES_PREFIX):
            raise InvalidRequest(
                f"unknown parameter {key[:128]!r}; valid: {', '.join([*valid, f'{KUBERNETES_PREFIX}*'])}"
            )
    return given


def placement(given: Mapping[str, str]) -> tuple[Hints, bool]:
    """The parameters `hints` and `infoFile`."""
    info_file = given.get("infoFile", "false")
    if info_file not in ("true", "false"):
        raise InvalidRequest(f"the parameter infoFile can only be 'true' or 'false', not {info_file[:128]!r}")
    return Hints.parse(given.get("hints", "")), info_file == "true"


def passphrases(secrets: Mapping[str, str]) -> Passphrases:
    """Each as it would be typed: without the byte-order mark and line ends that a file gives a Secret."""
    given = []
    for key in ("passphrase", "previousPassphrase"):
        given.append(secrets.get(key, "").removeprefix("\ufeff").rstrip("\r\n").encode())
        if len(given[-1]) > MAX_PASSPHRASE_BYTES:
            raise InvalidRequest(f"the secret's {key} is longer than {MAX_PASSPHRASE_BYTES} bytes")
        if b"\0" in given[-1]:
            raise InvalidRequest(f"the secret's {key} holds a NUL. Was it saved as UTF-16?")
    return Passphrases(*given)


def access(capability: csi.VolumeCapability, read_only: bool = False, mode_needed: bool = True) -> Access:
    mode, mount = capability.access_mode.mode, capability.mount
    if mode_needed and not (capability.WhichOneof("access_type") and mode):
        raise InvalidRequest("a volume capability, with an access type and an access mode, is required")
    if mode and mode not in _SINGLE_NODE:
        raise Unsupported("a volume is on one node's disks: only the single-node access modes work")
    if mount.fs_type and mount.fs_type not in FILESYSTEMS:
        raise Unsupported(f"unknown filesystem {mount.fs_type[:128]!r}; valid: {', '.join(FILESYSTEMS)}")
    if sum(len(flag.encode()) + 1 for flag in mount.mount_flags) > MAX_FLAGS_BYTES:
        raise InvalidRequest(f"mount_flags is longer than {MAX_FLAGS_BYTES} bytes")
    options = options_of(list(mount.mount_flags))
    return Access(
        kind=RAW if capability.HasField("block") else mount.fs_type or None,
        options=options,
        read_only=read_only or mode == _Mode.SINGLE_NODE_READER_ONLY or "ro" in options,
        exclusive=mode == _Mode.SINGLE_NODE_SINGLE_WRITER,
    )


def accesses(capabilities: Iterable[csi.VolumeCapability]) -> tuple[Access, ...]:
    result = tuple(access(capability) for capability in capabilities)
    if not result:
        raise InvalidRequest("volume_capabilities is required")
    return result


def is_here(topology: csi.Topology, node_label: str) -> bool:
    """Segments with other drivers' keys say nothing about this one."""
    return topology.segments.get(TOPOLOGY_KEY, node_label) == node_label
