"""How much a new thin pool takes, and which disks it should go on."""

from collections.abc import Mapping

from csi_driver.capacity.figures import round_up

# LVM's defaults. It doubles the chunk until the metadata is no larger than the usual size.
_CHUNK_BYTES = 64 << 10
_BYTES_PER_CHUNK = 64
_LEAST_METADATA_BYTES = 2 << 20
_USUAL_METADATA_BYTES = 128 << 20


def needed_extents(size_bytes: int, extent_bytes: int, has_spare: bool) -> int:
    """For the data, the metadata, and the group's one spare of that size, with LVM's defaults."""
    data = round_up(size_bytes, extent_bytes)
    metadata = data // _CHUNK_BYTES * _BYTES_PER_CHUNK
    while metadata > _USUAL_METADATA_BYTES:
        metadata //= 2
    metadata = round_up(max(metadata, _LEAST_METADATA_BYTES), extent_bytes)
    return (data + metadata * (1 if has_spare else 2)) // extent_bytes


def disk_choices(free: Mapping[str, int], extents: int) -> list[list[str]]:
    """Sets of disks to try in turn: the fewest that hold so many extents, then one more each time.

    The loss of any disk under a pool ends it, and LVM would put the metadata on a disk of its own."""
    disks = sorted((disk for disk in free if free[disk]), key=lambda disk: -free[disk])
    choices = [disks[:count] for count in range(1, len(disks) + 1)]
    return [choice for choice in choices if sum(free[disk] for disk in choice) >= extents] or choices[-1:]
