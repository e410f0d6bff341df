"""The last commit that a group was seen to have while it lacked a disk.

A disk that is away misses commits. If the node then boots with that disk alone, LVM shows the group as it
was: a volume that is in use may be half built there. And commits on top of that could win over the newer ones
when their disks return, since LVM goes by the highest number.
"""

import msgspec

from csi_driver.host import state
from csi_driver.lvm.model import VolumeGroup


class Commit(msgspec.Struct, frozen=True):
    sequence: int
    # The UUIDs of the disks that have it.
    disks: frozenset[str]


def _name(vg: VolumeGroup) -> str:
    return f"commits/{vg.uuid}.json"


def missed(vg: VolumeGroup) -> Commit | None:
    """A later commit, with those of its disks that are absent. If none is, an older number is the doing of
    `vgcfgrestore`."""
    known = state.recall(_name(vg), Commit) if vg.missing_disks else None
    if known is None or known.sequence <= vg.sequence:
        return None
    absent = known.disks - {disk.uuid for disk in vg.disks.values() if disk.is_here}
    return Commit(known.sequence, absent) if absent else None


def note(vg: VolumeGroup) -> None:
    known = state.recall(_name(vg), Commit)
    if vg.missing_disks:
        if (now := Commit(vg.sequence, frozenset(vg.disks.keys() - vg.missing_disks))) != known:
            state.remember(_name(vg), now)
    # An empty disk that returns makes the group whole at once, and is stale until the next commit.
    elif known and known.sequence != vg.sequence:
        state.forget(_name(vg))
