"""The legs that have been seen to fall behind.

A leg that drops out is told nothing. If the node then boots with that leg alone, the disks cannot show that
it is stale. So the node keeps a file for each array that has such a leg.
"""

import msgspec

from csi_driver.host import state
from csi_driver.lvm.model import LogicalVolume, Part


class Stale(msgspec.Struct, frozen=True):
    legs: frozenset[int] = frozenset()
    # The disks that had newer data when an operator chose an older leg.
    overruled: frozenset[str] = frozenset()
    # The other legs, if the volume has since been seen in use without them.
    doubted: frozenset[int] = frozenset()


def _name(holder: LogicalVolume, part: Part) -> str:
    return f"stale/{holder.device_uuid}{part.name.removeprefix(holder.name)}.json"


def read(holder: LogicalVolume, part: Part) -> Stale:
    return state.recall(_name(holder, part), Stale) or Stale()


def write(holder: LogicalVolume, part: Part, stale: Stale) -> None:
    if stale.legs:
        state.remember(_name(holder, part), stale)
    else:
        state.forget(_name(holder, part))
