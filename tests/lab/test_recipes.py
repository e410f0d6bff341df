"""Each recipe of docs/recovery.md, as it is written, in a group with a running snapshot and a thin pool."""

import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab.disks import run
from tests.lab.driver import Code, refused
from tests.lab.mishaps import (
    SECRET,
    await_healthy,
    disks_of,
    has_data,
    recipe,
    with_secret,
)
from tests.lab.rig import device_of, noise, write
from tests.lab.upkeep import Busy
from tests.manual import ROOT
from tests.pools import EXTENT, MIB


@pytest.fixture
def node(rig):
    node = Busy(rig)
    node.start_snapshot()
    return node


def follow(node, heading, **variables):
    """The copy is let go only once the recipe has begun."""
    with ThreadPoolExecutor() as pool:
        done = pool.submit(recipe, heading, group=node.group.name, **variables)
        node.gate.open()
        done.result()


def test_no_recipe_is_left_out():
    manual = (ROOT / "docs/recovery.md").read_text()
    headings = re.findall("^### (.*)", manual, re.MULTILINE)
    assert len(headings) == manual.count("```sh")
    assert set(headings) == set(
        re.findall(r'(?:follow\(node, |recipe\()"(\w.*?)"', Path(__file__).read_text())
    )


def test_wiping_free_space(rig):
    group, driver = rig.serve(4, 4)
    id_ = with_secret(driver, "v", 2 * EXTENT)
    (old,) = disks_of(group, id_.partition(".")[0])
    run("lvm", "pvmove", "-i0", old.path)
    assert old.holds(SECRET)
    recipe("Wiping free space", group=group.name)
    assert not old.holds(SECRET)
    assert device_of(group, id_).read_bytes().startswith(SECRET)


@pytest.mark.long
@pytest.mark.parametrize("damaged", [False, True], ids=["sound metadata", "damaged metadata"])
def test_a_thin_pool_that_has_failed(node, damaged):
    driver, name = node.driver, node.group.name.replace("-", "--")
    device = device_of(node.group, node.thin)
    # The pool's metadata alone gets errors, as it would from a disk under a pool with no mirror.
    table = run("dmsetup", "table", f"{name}-pool_tmeta")
    reads_only = f"0 {table.split()[1]} error"
    for each in (reads_only, table):
        run("dmsetup", "reload", f"{name}-pool_tmeta", "--table", each)
        run("dmsetup", "resume", f"{name}-pool_tmeta")
        if each is reads_only:
            where = (f"of={device}", "bs=4k", "seek=1000", "count=1", "oflag=direct", "conv=fsync")
            subprocess.run(["dd", "if=/dev/zero", *where], capture_output=True)
    condition = driver.condition(node.thin)
    assert condition.abnormal
    assert "A thin pool that has failed" in condition.message
    with refused(Code.FAILED_PRECONDITION, "thin pool pool"):
        driver.stage(node.thin)
    metadata = f"/dev/mapper/{name}-pool_tmeta"
    if damaged:
        # A tree that a repair can build anew. The superblock says where the map of free data blocks is.
        with Path(metadata).open("rb") as file:
            (block,) = struct.unpack_from("<Q", file.read(4096), 64 + 16)
        write(metadata, noise(4096), block * 4096)
    follow(node, "A thin pool that has failed", pool="pool")
    assert has_data(driver, node.thin)
    write(driver.staging(node.thin) / "later", noise(MIB // 4))
    assert ("pool_meta0" in node.group.volumes()) == damaged
    if damaged:
        message = driver.condition(node.thin).message
        assert message.startswith("degraded: the metadata of thin pool pool has no redundancy")
        run("sh", "-c", re.search("`(.*)`", message)[1])
    await_healthy(driver, node.thin)
