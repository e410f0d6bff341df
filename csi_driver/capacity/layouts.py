"""Each layout's arithmetic, beside the lvcreate flags that build it."""

from dataclasses import dataclass

from csi_driver import config

# A RAID leg's metadata is 8 KiB and a bitmap, which LVM keeps to 256 KiB by widening its regions. From
# this extent size up, that is one extent at any volume size. Below it LVM sizes the metadata for the
# volume's first segment and never grows it, so a volume built in steps could outgrow its bitmap.
MIN_RAID_EXTENT_BYTES = 512 << 10


@dataclass(frozen=True)
class Layout:
    # Stored with each volume. Layouts of one name cost the same.
    name: str
    legs: int = 1
    data_legs: int = 1
    # For each leg of each volume.
    metadata_extents: int = 0
    flags: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        """The `type` of the configuration."""
        return self.name.partition(":")[0]

    @property
    def has_parity(self) -> bool:
        return self.kind in ("raid5", "raid6")

    @property
    def min_extent_bytes(self) -> int:
        return MIN_RAID_EXTENT_BYTES if self.metadata_extents else 0


def layout_of(settings: config.LayoutSettings) -> Layout:
    match settings:
        case config.Linear():
            return Layout("linear", flags=("--type=linear",))
        case config.Raid1(copies):
            return Layout(f"raid1:{copies}", copies, 1, 1, ("--type=raid1", f"--mirrors={copies - 1}"))
        case config.Striped(stripes):
            return _striped("striped", settings, legs=stripes, metadata_extents=0)
        case config.Raid10(stripes):
            return _striped("raid10", settings, legs=2 * stripes, flags=("--mirrors=1",))
        case config.Raid5(stripes):
            return _striped("raid5", settings, legs=stripes + 1)
        case config.Raid6(stripes):
            return _striped("raid6", settings, legs=stripes + 2)
        case config.Thin(pool):
            return Layout(f"thin:{pool}", flags=("--type=thin", f"--thinpool={pool}"))


def _striped(
    kind: str, settings: config.Stripes, legs: int, metadata_extents: int = 1, flags: tuple[str, ...] = ()
) -> Layout:
    stripes = settings.stripes
    flags = (f"--type={kind}", f"--stripes={stripes}", f"--stripesize={settings.stripe_size >> 10}k", *flags)
    return Layout(f"{kind}:{stripes}", legs, stripes, metadata_extents, flags)
