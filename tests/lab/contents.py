"""What the volumes of a bad day must hold, and checking that they do."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

PIECE, PAGE = 64 << 10, 4096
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


def read(path):
    with Path(path).open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.readall()


def check_contents(volume, staging, excused, encrypted):
    """With `excused`, a filesystem need not be readable. An encrypted volume is noise where unwritten."""
    if volume.kind == "block":
        contents, expected = read(staging / "headroom-device"), bytearray(volume.size)
        for offset, data in volume.pieces.items():
            expected[offset : offset + PIECE] = data
        assert len(contents) == volume.size
        pages = range(0, volume.size, PAGE) if contents != expected else ()
        wrong = [at for at in pages if contents[at : at + PAGE] != expected[at : at + PAGE]]
        # Where nothing was written, the superblock and bitmap of an earlier array may show.
        lost = {
            at: contents[at : at + 16]
            for at in wrong
            if at - at % PIECE in volume.pieces
            or not (encrypted or contents.startswith((b"DmRd", b"bitm"), at))
        }
    else:
        contents = read(f"/dev/dm-{os.minor(staging.stat().st_dev)}")
        files = volume.pieces.items()
        lost = not excused and [name for name, data in files if read(staging / name) != data]
    strangers = {int(owner) for owner in set(MARK.findall(contents))} - set(volume.owners)
    assert not strangers, f"{volume.id} holds what volumes {strangers} wrote"
    assert not lost, f"{volume.id} has lost data that was synced: {lost}"
