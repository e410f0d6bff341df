"""Each recipe of docs/failures.md, as it is written, in a group with a running snapshot and a thin pool."""

import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from csi_driver.errors import WrongState
from csi_driver.lvm import repair
from csi_driver.lvm.report import read_group
from tests.lab.disks import disk_of, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.mishaps import (
    SECRET,
    await_healthy,
    copy_gate,
    disks_of,
    has_data,
    make_mirrored_pool,
    raid_legs,
    recipe,
    temporary_snapshot,
    with_data,
)
from tests.lab.rig import class_on, device_of, lv_of, noise, write
from tests.manual import ROOT
from tests.pools import EXTENT, MIB, MIRROR, THIN

EXTENTS = 24


class Node:
    """A mirror that is being snapshotted onto `disk`, and a volume in a mirrored pool."""

    def __init__(self, rig):
        self.rig, self.group, self.gate = rig, rig.group(EXTENTS - 3, EXTENTS), copy_gate(rig)
        make_mirrored_pool(self.group, 3)
        layouts = {"mirror": MIRROR, "thin": THIN, "linear": {"type": "linear"}}
        classes = {name: class_on(self.group, layout) for name, layout in layouts.items()}
        self.driver = rig.driver(classes, environment=self.gate.environment)
        self.ids = self.mirror, self.thin = [
            with_data(self.driver, of, EXTENT, of=of) for of in ("mirror", "thin")
        ]
        self.snapshot = self.driver.snapshot("s", self.mirror, wait=False).snapshot_id
        eventually(self.gate.reached)
        self.disk = disks_of(self.group, temporary_snapshot(self.group))[0]
        assert disks_of(self.group, "lvol0_pmspare") == [self.disk]
        (self.other,) = set(self.group.disks) - {self.disk}

    def follow(self, heading, **variables):
        """The copy is let go only once the recipe has begun."""
        with ThreadPoolExecutor() as pool:
            done = pool.submit(recipe, heading, group=self.group.name, **variables)
            self.gate.open()
            done.result()

    def write_later(self):
        for id_ in self.ids:
            write(self.driver.stage(id_) / "later", noise(MIB // 4))

    def survives_the_loss_of(self, disk):
        eventually(lambda: set(raid_legs().values()) == {"AA"})
        await_healthy(self.driver, *self.ids)
        self.group.check_legs_apart()
        assert self.driver.figures("mirror")[1]
        self.rig.reboot(self.driver, disk.fail)
        for id_ in self.ids:
            assert has_data(self.driver, id_)
            assert (self.driver.staging(id_) / "later").read_bytes() == noise(MIB // 4)


@pytest.fixture
def node(rig):
    return Node(rig)


def test_no_recipe_is_left_out():
    manual = (ROOT / "docs/failures.md").read_text()
    headings = re.findall("^### (.*)", manual, re.MULTILINE)
    assert len(headings) == manual.count("```sh")
    assert set(headings) == set(re.findall(r'(?:follow|recipe)\(\s*"(\w.*?)"', Path(__file__).read_text()))


@pytest.mark.long
def test_a_disk_that_came_back(node):
    node.disk.fail()
    node.write_later()
    run("lvm", "lvchange", "--addtag=meanwhile", lv_of(node.group, node.mirror))
    node.disk.replug()
    assert (
        f"vgextend --restoremissing {node.group.name} {node.disk.path}"
        in node.driver.condition(node.thin).message
    )
    node.follow("A disk that came back", disk=node.disk.path)
    node.survives_the_loss_of(node.other)


@pytest.mark.long
@pytest.mark.everywhere
def test_replacing_a_disk(node):
    node.rig.reboot(node.driver, node.disk.fail)
    node.write_later()
    node.follow("Replacing a disk", new=disk_of(EXTENTS).path)
    node.survives_the_loss_of(node.other)


@pytest.mark.long
def test_giving_up_partial_volumes_and_wiping_free_space(node):
    driver, group = node.driver, node.group
    plain = driver.create("plain", driver.figures("linear")[1], "block", of="linear").volume_id
    write(device_of(group, plain), SECRET * (driver.volumes()[plain].capacity_bytes // len(SECRET)))
    node.disk.fail()
    node.write_later()
    with pytest.raises(AssertionError, match="still partial LVs"):
        node.follow("Replacing a disk", new=disk_of(EXTENTS).path)
    assert driver.condition(plain).message.startswith("partial")
    recipe("Giving up partial volumes", group=group.name, lost=plain.partition(".")[0])
    assert node.other.holds(SECRET)
    recipe("Wiping free space", group=group.name)
    assert not node.other.holds(SECRET)
    await_healthy(driver, *node.ids)
    assert all(has_data(driver, id_) for id_ in node.ids)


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
    node.follow("A thin pool that has failed", pool="pool")
    assert has_data(driver, node.thin)
    write(driver.staging(node.thin) / "later", noise(MIB // 4))
    assert ("pool_meta0" in node.group.volumes()) == damaged
    if damaged:
        message = driver.condition(node.thin).message
        assert message.startswith("degraded: the metadata of thin pool pool has no redundancy")
        run("sh", "-c", re.search("`(.*)`", message)[1])
    await_healthy(driver, node.thin)


@pytest.mark.long
def test_the_same_steps_as_code(node):
    def group():
        return read_group(node.group.name)

    node.disk.fail()
    node.write_later()
    node.gate.open()
    eventually(lambda: not any(name.startswith("tmp_") for name in group().volumes))
    node.disk.recover()
    repair.restore_disks(group())
    for id_ in node.ids:
        repair.resync(group(), group().volumes[id_.partition(".")[0]])
    await_healthy(node.driver, *node.ids)
    node.driver.delete(node.snapshot)
    eventually(lambda: len(group().volumes) == 3)

    node.disk.fail()
    new = node.group.add_disk(EXTENTS)
    with pytest.raises(WrongState, match="parts of pool, vol_"):
        repair.remove_missing_disks(group())
    (onto,) = (disk.uuid for disk in group().disks.values() if disk.path == new.path)
    for name in group().volumes:
        repair.rebuild(group(), group().volumes[name], onto)
    repair.remove_missing_disks(group())
    node.survives_the_loss_of(node.other)
