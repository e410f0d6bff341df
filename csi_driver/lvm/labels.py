"""The UUIDs that the driver chooses for the labels of new disks."""

import hashlib
import secrets
import string

_UUID_PARTS = (6, 4, 4, 4, 4, 4, 6)
_CHARACTERS = string.ascii_letters + string.digits


def new_uuid() -> str:
    return "-".join("".join(secrets.choice(_CHARACTERS) for _ in range(count)) for count in _UUID_PARTS)


def uuid_for(purpose: str) -> str:
    """A new UUID whose last six characters are a digest of the others and the purpose. So a label that was
    written just before a crash is recognised with no record."""
    start = new_uuid()[: -_UUID_PARTS[-1]]
    return start + _digest(start, purpose)


def is_for(uuid: str, purpose: str) -> bool:
    start = uuid[: -_UUID_PARTS[-1]]
    return uuid == start + _digest(start, purpose)


def _digest(start: str, purpose: str) -> str:
    digest = hashlib.sha256(f"{start}/{purpose}".encode()).digest()
    return "".join(_CHARACTERS[byte % len(_CHARACTERS)] for byte in digest[: _UUID_PARTS[-1]])
