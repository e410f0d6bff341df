"""What the configuration file can say."""

from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from csi_driver.units import Amount, Bytes, Percent, Seconds

MAX_DISK_PATTERNS = 1024
MIN_BACKGROUND_RATE = 1 << 20


def _default(size: int) -> Bytes:
    """Through a factory, since msgspec cannot put a value of our own type into a schema."""
    field: Bytes = msgspec.field(default_factory=lambda: Bytes(size))
    return field


LvmName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9+_][A-Za-z0-9+_.-]*\Z", max_length=127)]
LvmTag = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._+/=!:&#-]+\Z", max_length=1024)]
Wipe = Literal["zero", "discard", "none"]


class Settings(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    pass


class Linear(Settings, frozen=True, tag="linear"):
    pass


class Raid1(Settings, frozen=True, tag="raid1"):
    copies: Annotated[int, Meta(ge=2, le=10)]


class Stripes(Settings, frozen=True):
    """What the striped layouts share. Each narrows `stripes` to what LVM can build."""

    stripes: int
    stripe_size: Bytes = _default(64 << 10)

    def __post_init__(self) -> None:
        if not 4 << 10 <= self.stripe_size <= 1 << 30 or self.stripe_size.bit_count() != 1:
            raise ValueError("stripeSize must be a power of two from 4Ki to 1Gi")


class Striped(Stripes, frozen=True, tag="striped"):
    stripes: Annotated[int, Meta(ge=2, le=128)]


class Raid10(Stripes, frozen=True, tag="raid10"):
    stripes: Annotated[int, Meta(ge=2, le=32)]


class Raid5(Stripes, frozen=True, tag="raid5"):
    stripes: Annotated[int, Meta(ge=2, le=63)]


class Raid6(Stripes, frozen=True, tag="raid6"):
    stripes: Annotated[int, Meta(ge=3, le=62)]


ThickSettings = Linear | Striped | Raid1 | Raid10 | Raid5 | Raid6


class Thin(Settings, frozen=True, tag="thin"):
    pool: LvmName
    overprovision: Annotated[float, Meta(ge=1, le=1000)] = 1.0
    size: Bytes | None = None
    threshold: Annotated[float, Meta(gt=0, le=100)] = 90.0
    # The layout of the data of a pool that the driver makes.
    backing: ThickSettings = Linear()

    def __post_init__(self) -> None:
        if self.size == 0:
            raise ValueError("size must be above zero")


LayoutSettings = ThickSettings | Thin
LAYOUT_TYPES: dict[str, type[Settings]] = {
    settings.__struct_config__.tag: settings for settings in get_args(LayoutSettings)
}


class StorageClass(Settings, frozen=True):
    volume_group: LvmName
    layout: LayoutSettings
    max_volumes: Annotated[int, Meta(ge=1, le=1_000_000)] = 128
    spare: Amount = _default(0)
    quota: Amount | None = None
    disk_tag: LvmTag | None = None
    wipe: Wipe = "zero"
    # Its part of each of its disks.
    share: Percent | None = None
    trim_every: Seconds | None = None
    # For the volumes that are made from now on.
    encrypted: bool = False


Pattern = Annotated[str, Meta(max_length=4096)]


class TaggedDisks(Settings, frozen=True):
    match: Pattern
    # The LVM tag that a class's diskTag names.
    tag: LvmTag


class GroupSettings(Settings, frozen=True):
    # Paths and globs of the disks that the group is made of, as long as they are blank.
    disks: Annotated[tuple[Pattern | TaggedDisks, ...], Meta(max_length=MAX_DISK_PATTERNS)] = ()
    # The same of blank disks that are kept for a repair.
    standby: Annotated[tuple[Pattern, ...], Meta(max_length=MAX_DISK_PATTERNS)] = ()
    repair_after: Seconds | None = None
    scrub_every: Seconds | None = None
    # In bytes a second.
    background_rate: Bytes | None = None
    # Its disks come back blank after a stop, and it is then made anew.
    ephemeral: bool = False

    def __post_init__(self) -> None:
        if self.background_rate is not None and self.background_rate < MIN_BACKGROUND_RATE:
            raise ValueError("backgroundRate is in bytes a second, and at least 1Mi. Is a unit missing?")
        if self.ephemeral and not self.disks:
            raise ValueError("ephemeral needs `disks`, from which the group is made anew")

    @property
    def patterns(self) -> tuple[str, ...]:
        return tuple(each if isinstance(each, str) else each.match for each in self.disks)


class Config(Settings, frozen=True):
    classes: dict[str, StorageClass]
    default_class: str | None = None
    volume_groups: dict[LvmName, GroupSettings] = {}
