"""A volume's tags. docs/format.md describes them, and every later version must read them."""

from collections.abc import Set
from typing import Annotated
from urllib.parse import quote, unquote

import msgspec

from csi_driver.capacity import hints
from csi_driver.config import Wipe
from csi_driver.errors import InvalidRequest, WrongState
from csi_driver.host import mkfs_options
from csi_driver.host.throttle import Ceilings
from csi_driver.metadata import ids
from csi_driver.metadata.states import State

FORMAT = "1"
# Only encrypted volumes have it, so that a version which would take one for blank refuses it.
ENCRYPTED_FORMAT = "2"
PREFIX = "headroom."
# Enough for a name of 128 bytes that all need escaping. Only claim names and messages are ever cut.
_MAX_VALUE_CHARS = 384
# These have their own limits, and would change their meaning if they were cut.
_UNCUT = ("hints", "mkfs")
MAX_RECORD_BYTES = 3072 + 3 * (hints.MAX_BYTES + mkfs_options.MAX_BYTES)

# `Record.content`, beside the names of filesystems.
BLANK = "blank"
FORMATTING = "formatting"
RAW = "block"

_POOL = f"{PREFIX}pool="

_KINDS = {kind.value: kind for kind in ids.Kind}


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    state: State
    class_name: str = msgspec.field(name="class")
    layout: str
    wipe: Wipe
    name: str = ""
    # What CreateVolume asked for: filesystems or `block`, joined by `+`.
    access: str = ""
    # BLANK and FORMATTING are the only states in which a volume may be formatted.
    content: str = ""
    # The size that the filesystem was last made or grown to.
    filled_bytes: int = msgspec.field(name="filled", default=0)
    # The filesystem still has the UUID of the one that it was copied from.
    needs_new_uuid: bool = msgspec.field(name="twin", default=False)
    source: str = ""
    # For a temporary snapshot, the copy that reads it.
    serves: str = ""
    # For a snapshot, the moment that it holds.
    taken_ns: int = msgspec.field(name="taken", default=0)
    wiped_bytes: int = msgspec.field(name="wiped", default=0)
    # Why the copy failed, in words, and whether its temporary snapshot was too small.
    failure: str = ""
    overflowed: bool = False
    claim: str = ""
    namespace: str = ""
    # As `Hints` spells them.
    hints: str = ""
    info_file: bool = msgspec.field(name="info", default=False)
    # How far the copy, or in the state COPIED the zeroing of its gaps, has reached the disks.
    flushed_bytes: int = msgspec.field(name="flushed", default=0)
    # The copy has left out blocks that the filesystem does not use, and they are as it found them.
    has_gaps: bool = msgspec.field(name="gaps", default=False)
    # The name that the logical volume had before it was adopted.
    adopted: str = ""
    # The size that was last asked for, if more than that was granted. A snapshot has its source's.
    requested_bytes: int = msgspec.field(name="requested", default=0)
    # What the logical volume has beyond the granted size, for a LUKS header. Zero unless it is encrypted.
    header_bytes: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(name="header", default=0)
    read_bps: int = msgspec.field(name="rbps", default=0)
    write_bps: int = msgspec.field(name="wbps", default=0)
    read_iops: int = msgspec.field(name="riops", default=0)
    write_iops: int = msgspec.field(name="wiops", default=0)
    mkfs_options: str = msgspec.field(name="mkfs", default="")
    root_mode: Annotated[str, msgspec.Meta(pattern="^[0-7]*$")] = msgspec.field(name="mode", default="")
    # The filesystem is new, and its root is yet to get that mode.
    needs_mode: bool = msgspec.field(name="chmod", default=False)
    # Its xfs has been copied, so other extents may hold metadata with the same UUID.
    has_copies: bool = msgspec.field(name="copies", default=False)

    @property
    def is_raw(self) -> bool:
        """Whether its user may read all of its bytes."""
        return RAW in (self.content, *self.access.split("+"))

    @property
    def zeroes_for(self) -> str:
        """For a temporary volume that only holds extents: what is to grow onto them, if anything."""
        return self.source if self.serves == self.id else ""

    @property
    def is_encrypted(self) -> bool:
        return self.header_bytes > 0

    @property
    def content_on_disks(self) -> str:
        """What a copy finds there. An encrypted volume is copied as it is, header and all."""
        return RAW if self.is_encrypted else self.content

    @property
    def format(self) -> str:
        return ENCRYPTED_FORMAT if self.is_encrypted else FORMAT

    @property
    def ceilings(self) -> Ceilings:
        return Ceilings(self.read_bps, self.write_bps, self.read_iops, self.write_iops)

    @property
    def kind(self) -> ids.Kind | None:
        return _KINDS.get(self.id.partition("_")[0])

    @property
    def deleted(self) -> bool:
        return self.state in (State.DELETED, State.WIPING)

    def tags(self) -> frozenset[str]:
        fields = {"format": self.format, **msgspec.to_builtins(self)}
        return frozenset(
            f"{PREFIX}{key}={escaped(value)[: None if key in _UNCUT else _MAX_VALUE_CHARS]}"
            for key, value in fields.items()
        )


def escaped(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return quote(text, safe="+:/", errors="replace").replace("~", "%7E").replace("%", "#")


def unescaped(value: str) -> str:
    return unquote(value.replace("#", "%"))


def read_record(lv_name: str, tags: Set[str]) -> Record | None:
    """None for a volume that is not ours, which includes a renamed one, or a copy that LVM gave our tags."""
    pairs = [tag.removeprefix(PREFIX).partition("=")[::2] for tag in tags if tag.startswith(PREFIX)]
    if not any(
        key == "id" and ids.kind_of(value) and ids.lv_name_of(value) == lv_name for key, value in pairs
    ):
        return None
    fields = {key: unescaped(value) for key, value in pairs}
    if fields.get("format") not in (FORMAT, ENCRYPTED_FORMAT):
        raise WrongState(
            f"{lv_name} has tags of format {fields.get('format')}, and this version reads "
            f"{FORMAT} and {ENCRYPTED_FORMAT}"
        )
    if len(fields) < len(pairs):
        raise WrongState(f"{lv_name} has two {PREFIX}* tags with the same key")
    try:
        record = msgspec.convert(fields, Record, strict=False)
        hints.Hints.parse(record.hints)
    except (msgspec.ValidationError, InvalidRequest) as error:
        raise WrongState(f"{lv_name} has damaged {PREFIX}* tags: {error}") from error
    if record.format != fields["format"]:
        raise WrongState(f"{lv_name} has damaged {PREFIX}* tags: its format and its header disagree")
    return record


def own_tags(tags: Set[str]) -> set[str]:
    return {tag for tag in tags if tag.startswith(PREFIX)}


def id_tag(id_: str) -> str:
    return f"{PREFIX}id={escaped(id_)}"


def adopted_tag(former_name: str) -> str:
    return f"{PREFIX}adopted={escaped(former_name)}"


def pool_tag(pool: str) -> str:
    return f"{_POOL}{pool}"


def read_pools(tags: Set[str]) -> list[str]:
    return [tag.removeprefix(_POOL) for tag in tags if tag.startswith(_POOL)]
