"""Whether an array's legs agree, found by reading them. The kernel's letters can be wrong."""

import functools
import mmap
import operator
import os
import subprocess
import time
from typing import NamedTuple

from tests.lab.mishaps import await_healthy, raid_legs
from tests.pools import MIB

_PAGE = 4096
_LOOKS = 12


class Array(NamedTuple):
    level: str
    size: int
    legs: list

    @property
    def leg_bytes(self):
        count = len(self.legs)
        return self.size // {"raid1": 1, "raid10": count // 2, "raid5": count - 1}[self.level]

    def agrees(self, pieces):
        if self.level == "raid5":
            return not functools.reduce(operator.xor, map(int.from_bytes, pieces))
        if self.level == "raid10":
            return pieces[0::2] == pieces[1::2]
        return all(piece == pieces[0] for piece in pieces)

    def differing(self, offsets, length):
        descriptors = []
        try:
            descriptors += (os.open(leg, os.O_RDONLY | os.O_DIRECT) for leg in self.legs)
            with mmap.mmap(-1, length) as buffer:

                def pieces(at):
                    return [buffer[: os.preadv(each, [buffer], at)] for each in descriptors]

                return [at for at in offsets if not self.agrees(pieces(at))]
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


def _arrays():
    # It ends with an error if a device is removed meanwhile.
    tables = subprocess.run(["dmsetup", "table", "--target=raid"], capture_output=True, text=True)
    found = {}
    for words in map(str.split, tables.stdout.splitlines()):
        if len(words) > 6:
            # After the parameters come the number of legs, and each leg's metadata and data.
            legs = [f"/dev/dm-{each.partition(':')[2]}" for each in words[8 + int(words[5]) :: 2]]
            found[words[0].rstrip(":")] = Array(words[4].partition("_")[0], int(words[2]) * 512, legs)
    return found


def _lasting_differences(array):
    """A write in flight has reached some legs only, so what differs is read again."""
    pieces = array.differing(range(0, array.leg_bytes, MIB), MIB)
    pages = [page for at in pieces for page in range(at, min(at + MIB, array.leg_bytes), _PAGE)]
    for look in range(_LOOKS):
        if not (pages := pages and array.differing(pages[:1024], _PAGE)):
            break
        if look == _LOOKS // 2:
            # A page that changed while it was written differs until it is written again.
            os.sync()
        time.sleep(0.05 * look)
    return pages


def disagreement(name):
    """What is wrong with the active arrays that have `name` in theirs, or None."""
    letters = {array: legs for array, legs in raid_legs().items() if name in array}
    if set("".join(letters.values())) != {"A"}:
        return f"the kernel says {letters}"
    for each, array in _arrays().items():
        if name in each and (pages := _lasting_differences(array)):
            return f"the legs of {each} ({array.level}) disagree from byte {pages[0]} on"
    return None


def check_if_healthy(driver, id_, thin=False):
    """The volume was just called healthy. That only counts against the driver if it still is afterwards."""
    name = "-pool_t" if thin else id_.partition(".")[0]
    # A second look, as an array may have been set up anew during the first.
    for _ in range(2):
        try:
            wrong = disagreement(name)
        except OSError as error:
            wrong = f"a leg cannot be read: {error}"
        if not wrong or driver.condition(id_).message != "healthy":
            return
    raise AssertionError(f"{id_} is called healthy, but {wrong}")


def check_when_healthy(driver, id_, thin=False):
    await_healthy(driver, id_)
    check_if_healthy(driver, id_, thin)
