"""The LVM commands that put disks into a group.

None has `--yes` or `--force`, and each runs with no input. So LVM, which opens a disk exclusively and looks
for signatures before it writes, has no one to ask, and gives up at any that has appeared.
"""

import mmap
from collections.abc import Iterable
from pathlib import Path

from csi_driver.lvm import settings
from csi_driver.lvm.model import escaped
from csi_driver.lvm.nodes import remove_links_of
from csi_driver.lvm.runner import change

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
    _change("pvcreate", f"--uuid={uuid}", "--norestorefile", *area, nodes=[node])


def create(name: str, nodes: Iterable[Path]) -> None:
    remove_links_of(name)
    _change("vgcreate", name, nodes=nodes)


def extend(name: str, nodes: Iterable[Path]) -> None:
    _change("vgextend", name, nodes=nodes)


def _change(command: str, *arguments: str, nodes: Iterable[Path]) -> None:
    # Where there is no devices file, LVM may start one. Only the driver would have it, and see no other disk.
    no_file = () if settings.current().devices_file.is_file() else ("--devicesfile", "")
    paths = (escaped(str(node)) for node in nodes)
    change((), command, *no_file, *arguments, *paths, overrides=f"{_ALL_SIGNATURES} {_NO_OFFSET}")
