"""The LVM commands that put disks into a group.

None has `--yes` or `--force`, and each runs with no input. So LVM, which opens a disk exclusively and looks
for signatures before it writes, has no one to ask, and gives up at any that has appeared.
"""

from collections.abc import Iterable
from pathlib import Path

from csi_driver.lvm import settings
from csi_driver.lvm.model import escaped
from csi_driver.lvm.nodes import remove_links_of
from csi_driver.lvm.runner import change

# Without blkid, LVM knows only three kinds of signature. An override also keeps a command out of the
# shells, where a question would wait for its answer.
_ALL_SIGNATURES = "allocation{use_blkid_wiping=1}"


def label(node: Path, uuid: str, area_bytes: int) -> None:
    area = (f"--metadatasize={area_bytes >> 10}k", "--pvmetadatacopies=1", "--metadataignore=n")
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
    change((), command, *no_file, *arguments, *paths, overrides=_ALL_SIGNATURES)
