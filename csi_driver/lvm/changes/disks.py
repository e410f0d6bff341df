"""The LVM commands that put disks into a group, and change those that it has.

The first have neither `--yes` nor `--force`, and no input. So LVM, which opens a disk exclusively and looks
for signatures before it writes, has no one to ask, and gives up at any that it finds.
"""

import mmap
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

from csi_driver.lvm import settings
from csi_driver.lvm.changes import devices_file
from csi_driver.lvm.changes.run import change
from csi_driver.lvm.model import VolumeGroup, escaped
from csi_driver.lvm.nodes import remove_links_of

# Without blkid, LVM knows only three kinds of signature. An override also keeps a command out of the
# shells, where a question would wait for its answer.
_ALL_SIGNATURES = "allocation{use_blkid_wiping=1}"
# No flag can ask for an offset of zero.
_NO_OFFSET = "devices{data_alignment_offset_detection=0}"


def label(node: Path, uuid: str, head_bytes: int) -> None:
    """The first extent begins exactly at `head_bytes`. Left to itself, LVM would go by the I/O sizes that the
    disk reports, and could leave it fewer extents than were planned."""
    # The area begins at the second page.
    sizes = (f"--metadatasize={(head_bytes - mmap.PAGESIZE) >> 10}k", f"--dataalignment={head_bytes >> 10}k")
    area = (*sizes, "--pvmetadatacopies=1", "--metadataignore=n")
    devices_file.add([node])
    _change("pvcreate", f"--uuid={uuid}", "--norestorefile", *area, nodes=[node])


def create_group(name: str, nodes: Sequence[Path], tags: Set[str]) -> None:
    remove_links_of(name)
    devices_file.add(nodes)
    _change("vgcreate", *_adding(tags), name, nodes=nodes)


def extend_group(name: str, nodes: Sequence[Path]) -> None:
    devices_file.add(nodes)
    _change("vgextend", name, nodes=nodes)


def tag(vg: VolumeGroup, disk: str, tags: Set[str]) -> None:
    change(vg.scope, "pvchange", *_adding(tags), escaped(vg.disks[disk].path))


def enlarge(vg: VolumeGroup, disk: str) -> None:
    """To the size of its device. LVM asks before it shrinks one, and so gives up."""
    change(vg.scope, "pvresize", escaped(vg.disks[disk].path), overrides=_NO_OFFSET)


def _adding(tags: Set[str]) -> list[str]:
    return [f"--addtag={each}" for each in sorted(tags)]


def _change(command: str, *arguments: str, nodes: Iterable[Path]) -> None:
    # Where there is no devices file, LVM may start one. Only the driver would have it, and see no other disk.
    no_file = () if settings.current().devices_file.is_file() else ("--devicesfile", "")
    paths = (escaped(str(node)) for node in nodes)
    change((), command, *no_file, *arguments, *paths, overrides=f"{_ALL_SIGNATURES} {_NO_OFFSET}")
