"""An `lvm` that is killed with a volume or a pool suspended."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from csi_driver.host import mapper
from tests.lab.contents import read
from tests.lab.disks import dmsetup
from tests.lab.driver import Code, eventually, refused
from tests.lab.rig import class_on, fs_bytes, node_of, noise, write
from tests.lab.shims import shim
from tests.pools import EXTENT, MIB, MIRROR, THIN


def none_is_suspended():
    return "Suspended" not in dmsetup("info", "-c", "--noheadings", "-o", "suspended")


@pytest.mark.parametrize(
    ("layout", "end"),
    [(MIRROR, "sleep 600"), (THIN | {"size": "40Mi"}, "kill -KILL 0")],
    ids=["raid1-overruns", "thin-dies"],
)
def test_it_is_resumed_as_the_metadata_says(rig, layout, end):
    group, armed = rig.group(16, 16), rig.directory / "armed"
    script = (
        f'if [ "$1" = lvextend ] && mv {armed} {armed}.fired; then . {armed}.fired; {end}; fi 2>/dev/null'
    )
    driver = rig.driver(
        {"main": class_on(group, layout)}, environment=shim(rig, lvm=script), options=["--command-timeout=10"]
    )
    id_ = driver.create("v", 2 * EXTENT).volume_id
    root, name = driver.stage(id_), node_of(group, id_).name
    data = write(root / "file", noise(MIB))
    if layout is MIRROR:
        # After the commit: the metadata has the new size, and the kernel the old.
        commit = '"$REAL" "$@" --driverloaded=n >/dev/null'
        armed.write_text(f"{commit}; dmsetup suspend --nolockfs {name}\n")
    else:
        pool = f"{name.rpartition('-')[0]}-pool-tpool"
        armed.write_text(f"dmsetup suspend --nolockfs {name}; dmsetup suspend --nolockfs {pool}\n")
    with refused(Code.UNAVAILABLE, "lvm"):
        driver.expand(id_, 6 * EXTENT)
    eventually(none_is_suspended, 30)
    more = write(root / "more", noise(MIB, 1))
    assert driver.expand(id_, 6 * EXTENT) == 6 * EXTENT
    assert fs_bytes(root) > 4 * EXTENT
    assert read(root / "file") == data
    assert read(root / "more") == more


def children_named(driver, program):
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            name, _, rest = file.read_text().partition(" (")[2].rpartition(") ")
            if name == program and int(rest.split()[1]) == driver.pid:
                found.append(int(file.parent.name))
    return found


def test_a_thin_snapshot_that_is_cut_off_while_the_pool_makes_it(rig):
    group, driver = rig.serve(16, layout=THIN | {"size": "40Mi"})
    id_ = driver.create("v", 2 * EXTENT).volume_id
    root, name = driver.stage(id_), node_of(group, id_).name
    data = write(root / "file", noise(MIB))
    group.disks[0].crawl(100)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(driver.snapshot, "s", id_)
        # The driver itself suspends the volume for a moment first, with dmsetup.
        looks = 0
        while not call.done() and looks < 8:
            looks = looks + 1 if mapper.is_suspended(name) and not children_named(driver, "dmsetup") else 0
            time.sleep(0.01)
        for pid in children_named(driver, "lvm"):
            os.kill(pid, signal.SIGKILL)
    group.disks[0].recover()
    eventually(none_is_suspended, 30)
    more = write(root / "more", noise(MIB, 1))
    restored = driver.create("restored", 0, source=driver.snapshot("again", id_).snapshot_id).volume_id
    for place in (root, driver.stage(restored)):
        assert read(place / "file") == data
        assert read(place / "more") == more
