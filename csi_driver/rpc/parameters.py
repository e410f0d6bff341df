"""The parameters that say how a volume is formatted and encrypted, and how much I/O it may do."""

import re
from collections.abc import Iterable, Mapping

from csi_driver.errors import InvalidRequest
from csi_driver.host import mkfs_options
from csi_driver.host.throttle import MIN_IOPS
from csi_driver.units import parse_size
from csi_driver.volumes.attach.access import Access
from csi_driver.volumes.create import VolumeOptions

NAMES = ("readIOPS", "writeIOPS", "readBPS", "writeBPS", "mkfsOptions", "rootMode", "encrypted")
MAX_IOPS = 1_000_000_000
MIN_BPS, MAX_BPS = 4 << 10, 1 << 50


def volume_options(given: Mapping[str, str], accesses: Iterable[Access]) -> VolumeOptions:
    """Whether the options suit the volume's filesystem is left to its creation."""
    options, mode = given.get("mkfsOptions", "").strip(), given.get("rootMode", "").strip()
    if options:
        mkfs_options.check_for_any(options, {each.resolved(None) for each in accesses})
    if "rootMode" in given and not re.fullmatch("0?[0-7]{3,4}", mode):
        raise InvalidRequest(
            f"the parameter rootMode must be octal, such as 0770 or 2775, not {mode[:128]!r}"
        )
    return VolumeOptions(
        read_iops=_operations(given, "readIOPS"),
        write_iops=_operations(given, "writeIOPS"),
        read_bps=_bytes(given, "readBPS"),
        write_bps=_bytes(given, "writeBPS"),
        mkfs_options=options,
        root_mode=mode and f"{int(mode, 8):04o}",
    )


def must_be_encrypted(given: Mapping[str, str]) -> bool:
    """The class decides. This guards against a node whose configuration is not the one that was meant."""
    if given.get("encrypted", "true") != "true":
        raise InvalidRequest(
            "the parameter encrypted can only be 'true'. The class decides whether a volume is"
        )
    return "encrypted" in given


def _operations(given: Mapping[str, str], name: str) -> int:
    if name not in given:
        return 0
    text = given[name].strip()
    if not re.fullmatch("[0-9]{1,10}", text) or not MIN_IOPS <= int(text) <= MAX_IOPS:
        raise InvalidRequest(
            f"the parameter {name} must be a whole number from {MIN_IOPS} to {MAX_IOPS}, "
            f"not {text[:128]!r}. Leave it out for no ceiling"
        )
    return int(text)


def _bytes(given: Mapping[str, str], name: str) -> int:
    if name not in given:
        return 0
    try:
        rate = parse_size(given[name].strip())
    except ValueError as error:
        raise InvalidRequest(f"the parameter {name}: {error}") from None
    if not MIN_BPS <= rate <= MAX_BPS:
        raise InvalidRequest(
            f"the parameter {name} is in bytes a second, from 4Ki to 1Pi. Is a unit missing? "
            "Leave it out for no ceiling"
        )
    return int(rate)
