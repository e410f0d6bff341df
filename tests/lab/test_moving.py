"""While extents are moved, a write is kept or refused, and a read is right or an error."""

import contextlib
import itertools
import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.commands import headroom
from tests.lab.disks import disk_of, run
from tests.lab.driver import eventually
from tests.lab.mishaps import await_healthy
from tests.lab.rig import class_on, lv_of, noise, write
from tests.lab.shims import shim
from tests.lab.slow_moves import await_copy, slow_down
from tests.lab.upkeep import assert_tidy, await_no_order, members
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN, striped

PAGE = 4096
LAYOUTS = {
    "linear": (LINEAR, 1),
    "raid1": (MIRROR, 2),
    "striped": (striped("striped", 2), 2),
    "raid5": (striped("raid5", 2), 3),
}


def filled(driver, size):
    id_ = driver.create("v", size, "block").volume_id
    device = driver.stage(id_, "block") / "headroom-device"
    contents = bytearray(write(device, noise(size)))
    await_healthy(driver, id_)
    return id_, device, contents


@contextlib.contextmanager
def meanwhile(device, step):
    """Call `step` again and again, with the device open for direct, synced I/O."""
    stop, page = threading.Event(), mmap.mmap(-1, PAGE)
    descriptor = os.open(device, os.O_RDWR | os.O_DIRECT | os.O_DSYNC)

    def repeat():
        for number in itertools.takewhile(lambda _: not stop.wait(0.02), itertools.count()):
            step(descriptor, page, number)

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
            outcome.add_done_callback(lambda _: os.close(descriptor))
    outcome.result()


class Writer:
    """Each write goes to a page of its own, so that no later one hides its loss."""

    def __init__(self, contents):
        self.contents, self.refused, self.acknowledged = contents, {}, 0

    def __call__(self, descriptor, page, number):
        at = number * PAGE % len(self.contents)
        page[:] = noise(PAGE, number + 1)
        try:
            os.pwrite(descriptor, page, at)
        except OSError:
            self.refused[at] = page[:]
        else:
            self.contents[at : at + PAGE] = page
            self.acknowledged += 1

    def check(self, device):
        found = device.read_bytes()
        pages = ((at, found[at : at + PAGE]) for at in range(0, len(self.contents), PAGE))
        wrong = [
            at for at, page in pages if page not in (self.contents[at : at + PAGE], self.refused.get(at))
        ]
        assert self.acknowledged
        assert not wrong


@pytest.mark.long
@pytest.mark.parametrize(("layout", "legs"), LAYOUTS.values(), ids=LAYOUTS)
def test_no_write_is_lost_while_the_old_disk_is_away_for_a_second(rig, layout, legs):
    group, driver = rig.serve(*[5] * legs, layout=layout, maxVolumes=1)
    id_, device, contents = filled(driver, driver.figures()[0])
    old, new, writer = group.disks[0], disk_of(5), Writer(contents)
    slow_down(new, 300)
    with meanwhile(device, writer):
        headroom(driver, "replace", old.path, new.path, "--apply", "--no-wait")
        await_copy(regions=3)
        old.fail()
        time.sleep(1)
        old.recover()
        new.recover()
        eventually(lambda: old.path not in members(group))
    await_no_order(group)
    await_healthy(driver, id_)
    assert_tidy(group)
    is_redundant = layout["type"].startswith("raid")
    assert not (is_redundant and writer.refused)
    rig.reboot(driver, lambda: [disk.fail() for disk in group.disks[: 1 + is_redundant]])
    writer.check(driver.stage(id_, "block") / "headroom-device")


@pytest.mark.long
def test_a_sector_that_goes_bad_during_a_move_is_never_read_wrong(rig):
    group, driver = rig.serve(5, maxVolumes=1)
    _, device, contents = filled(driver, 5 * EXTENT)
    (old,), new, bad, errors = group.disks, disk_of(5), 4 * EXTENT, []

    def read(descriptor, page, _):
        try:
            os.preadv(descriptor, [page], bad)
        except OSError as error:
            errors.append(error)
        else:
            assert page[:] == contents[bad : bad + PAGE]

    slow_down(new, 300)
    with meanwhile(device, read):
        headroom(driver, "replace", old.path, new.path, "--apply", "--no-wait")
        await_copy()
        old.spoil(MIB + bad, PAGE)
        eventually(lambda: "gave errors" in driver.log)
    assert errors
    old.recover()
    new.recover()
    headroom(driver, "replace", old.path, new.path, "--apply")
    assert (members(group), device.read_bytes() == contents) == ({new.path}, True)


@pytest.mark.long
@pytest.mark.parametrize("layout", [LINEAR, THIN | {"size": "16Mi"}], ids=["linear", "thin"])
def test_a_tenant_writes_on_through_kills_on_both_sides_of_the_commit(rig, layout):
    """The first commit is killed before it begins, the second with its driver, and the third outlives it."""
    group, count = rig.group(7), rig.directory / "count"
    script = f"""if [ "$1" = vgcfgrestore ]; then echo >>{count}; case $(wc -l <{count}) in
        1) kill -KILL $PPID; exit 1 ;;
        2) "$REAL" "$@"; kill -KILL $PPID; exit 1 ;;
        3) cp ${{5#*=}} {count}.vg; kill -KILL $PPID; sleep 4
           exec "$REAL" $1 $2 $3 $4 --file={count}.vg $6 >/dev/null 2>&1 ;;
    esac; fi"""
    driver = rig.driver({"main": class_on(group, layout)}, environment=shim(rig, lvm=script))
    eventually(lambda: driver.figures()[1])
    id_, device, contents = filled(driver, 2 * EXTENT)
    driver.create("other", EXTENT, "block")
    (old,), new, writer = group.disks, disk_of(7), Writer(contents)
    with meanwhile(device, writer):
        headroom(driver, "replace", old.path, new.path, "--apply", "--no-wait")
        for _ in range(3):
            eventually(lambda: not driver.running)
            before = writer.acknowledged
            eventually(lambda before=before: writer.acknowledged > before)
            driver.start()
        await_no_order(group)
    assert not writer.refused
    assert_tidy(group)
    rig.reboot(driver, old.fail)
    writer.check(driver.stage(id_, "block") / "headroom-device")


@pytest.mark.long
def test_an_administrator_s_commands_during_a_piece_lose_nothing(rig):
    group, driver = rig.serve(5, maxVolumes=1)
    id_, device, contents = filled(driver, 4 * EXTENT)
    (old,), new, writer = group.disks, disk_of(6), Writer(contents)
    slow_down(new, 500)
    with meanwhile(device, writer):
        headroom(driver, "replace", old.path, new.path, "--apply", "--no-wait")
        await_copy(regions=1)
        run("lvm", "lvchange", "--refresh", lv_of(group, id_))
        group.add_foreign("theirs", 1, new.path)
        eventually(lambda: "reloaded the volume" in driver.log)
        new.recover()
        await_no_order(group)
    assert "theirs" in group.volumes()
    rig.reboot(driver, old.fail)
    writer.check(driver.stage(id_, "block") / "headroom-device")
