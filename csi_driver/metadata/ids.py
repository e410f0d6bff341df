"""IDs: the logical volume's name, a dot, and the label of the node that made it.

The name is random, so a late retry of a delete cannot hit a newer volume of the same CSI name. Its last
digits are a digest of the others and the group's name, which tells where it belongs while that group is away.
"""

import hashlib
import re
import secrets
from enum import StrEnum

_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"


class Kind(StrEnum):
    VOLUME = "vol"
    SNAPSHOT = "snap"
    # The temporary LVM snapshot that a copy reads from.
    TEMPORARY = "tmp"

    @property
    def noun(self) -> str:
        return "temporary snapshot" if self is Kind.TEMPORARY else self.name.lower()


_ID = re.compile(rf"({'|'.join(Kind)})_[0-9a-f]{{24}}\.{_LABEL}")


def node_label(node_id: str) -> str:
    """The node's topology value: its ID if that is a valid Kubernetes label, else a digest of it."""
    if re.fullmatch(_LABEL, node_id):
        return node_id
    readable = re.sub("[^A-Za-z0-9]+", "-", node_id)[:46].strip("-")
    return f"{readable or 'node'}-{hashlib.sha256(node_id.encode()).hexdigest()[:16]}"


def new_id(kind: Kind, node: str, group: str) -> str:
    random = secrets.token_hex(8)
    return f"{kind}_{random}{_digest(random, group)}.{node}"


def names_group(id_: str, group: str) -> bool:
    """Whether the ID was made for this group. One whose digits are all random names none."""
    digits = lv_name_of(id_).partition("_")[2]
    return kind_of(id_) is not None and digits[16:] == _digest(digits[:16], group)


def _digest(random: str, group: str) -> str:
    return hashlib.sha256(f"{random}/{group}".encode()).hexdigest()[:8]


def kind_of(id_: str) -> Kind | None:
    """None if the ID is malformed."""
    match = _ID.fullmatch(id_)
    return Kind(match[1]) if match else None


def lv_name_of(id_: str) -> str:
    return id_.partition(".")[0]


def node_of(id_: str) -> str:
    return id_.partition(".")[2]


def layer_name(layer: str, id_: str) -> str:
    """That of a device above the volume. It ends with the volume's name, by which its mounts are known."""
    return f"headroom.{layer}-{lv_name_of(id_)}"
