"""Zeroing a mirror leg by leg. An array cannot pass a request for zeros on to its disks, and writes them."""

import os
from pathlib import Path

from csi_driver.host import blocks, files, mapper, targets
from csi_driver.lvm import device_name
from csi_driver.node import Volume


def of(volume: Volume) -> list[mapper.Mapping]:
    """The devices that hold the data of each leg. Empty unless all of them are there."""
    names = (device_name(volume.vg.name, f"{volume.lv.name}_rimage_{n}") for n in range(len(volume.lv.legs)))
    legs = list(map(mapper.by_name, names))
    return [mapper.with_node(leg) for leg in legs if leg] if all(legs) else []


def can_zero_themselves(volume: Volume) -> bool:
    """A chunk must be whole stripes, and no stripe is larger than an extent."""
    is_mirror = volume.lv.segment_type in ("raid1", "raid10")
    legs = of(volume) if is_mirror and volume.vg.extent_bytes <= blocks.ZERO_CHUNK_BYTES else []
    fits = all(leg.size_bytes * _stripes(volume) == volume.lv.size_bytes for leg in legs)
    return bool(legs) and fits and all(blocks.zeroes_itself(leg.path) for leg in legs)


def zero(volume: Volume, device: Path, start: int) -> blocks.Progress:
    """From `start` to the end of the volume. A sync could put back what it has read from another leg, so a
    chunk that meets one, or an error, goes through the array."""
    stripes, size = _stripes(volume), volume.lv.size_bytes
    step = blocks.ZERO_CHUNK_BYTES * stripes
    # O_EXCL fails on a device that is mounted, in any namespace.
    with files.opened(device, os.O_WRONLY | os.O_DIRECT | os.O_EXCL) as descriptor:
        for at in range(start // step * step, size, step):
            span = range(at, min(at + step, size))
            of_a_leg = range(span.start // stripes, span.stop // stripes)
            if not (_is_at_rest(volume) and _zero_legs(volume, of_a_leg) and _is_at_rest(volume)):
                blocks.zero(descriptor, span)
            yield span
        os.fsync(descriptor)


def _stripes(volume: Volume) -> int:
    return len(volume.lv.legs) // 2 if volume.lv.segment_type == "raid10" else 1


def _is_at_rest(volume: Volume) -> bool:
    array = targets.raid(volume.lv.device_name)
    return bool(array and not array.is_busy and array.legs == "A" * len(volume.lv.legs))


def _zero_legs(volume: Volume, span: range) -> bool:
    """No leg is kept open, which would stop its replacement."""
    legs = of(volume)
    try:
        for leg in legs:
            with files.opened(leg.path, os.O_WRONLY | os.O_DIRECT) as descriptor:
                if mapper.by_number(os.fstat(descriptor).st_rdev) != leg:
                    return False
                blocks.zero(descriptor, span)
    except OSError:
        return False
    return bool(legs)
