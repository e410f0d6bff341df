"""What the volumes of a bad day must hold, and checking that they do."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tests.lab.tenant import PAGE, Tenant

PIECE = 64 << 10
# For trying the other checks on a driver that hands out raw volumes with what their extents held.
OLD_BYTES_ARE_ALLOWED = bool(os.environ.get("HEADROOM_ALLOW_OLD_BYTES"))
MARK = re.compile(rb"<<(\d{6}):\d{5}>>")


@dataclass
class Volume:
    """What a volume or snapshot must hold: by offset on a raw one, and by file name on ext4."""

    id: str
    kind: str
    size: int
    # Its own number, and those of the volumes that it was copied from.
    owners: tuple
    pieces: dict = field(default_factory=dict)
    staged: bool = False
    faults_before: int = 0
    # Who writes to its start. A copy has that of its source, and the moments between which it was made.
    tenant: Tenant | None = None
    copied_between: tuple = ()

    @property
    def is_in_use(self):
        return bool(self.tenant) and not self.copied_between

    @property
    def first_piece(self):
        return self.tenant.size if self.tenant else 0


def read(path):
    with Path(path).open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.readall()


def check_contents(volume, staging, excused, encrypted):
    """With `excused`, a filesystem need not be readable. A raw volume is zeros where it is unwritten,
    unless it is encrypted."""
    if volume.kind == "block":
        contents, expected = read(staging / "headroom-device"), bytearray(volume.size)
        for offset, data in volume.pieces.items():
            expected[offset : offset + PIECE] = data
        assert len(contents) == volume.size
        if volume.copied_between:
            volume.tenant.check_copy(contents, *volume.copied_between)
        first = volume.first_piece
        pages = range(first, volume.size, PAGE) if contents[first:] != expected[first:] else ()
        wrong = [at for at in pages if contents[at : at + PAGE] != expected[at : at + PAGE]]
        lost = {at: contents[at : at + 16] for at in wrong if at - at % PIECE in volume.pieces}
        if wrong and not (lost or encrypted or OLD_BYTES_ARE_ALLOWED):
            raise AssertionError(f"{volume.id} has old bytes in {len(wrong)} pages, from byte {wrong[0]} on")
    else:
        contents = read(f"/dev/dm-{os.minor(staging.stat().st_dev)}")
        files = volume.pieces.items()
        lost = not excused and [name for name, data in files if read(staging / name) != data]
    strangers = {int(owner) for owner in set(MARK.findall(contents))} - set(volume.owners)
    assert not strangers, f"{volume.id} holds what volumes {strangers} wrote"
    assert not lost, f"{volume.id} has lost data that was synced: {lost}"
