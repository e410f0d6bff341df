"""A new volume shows no earlier signature, whether its extents are blank or not."""

import shutil

import grpc
import pytest

from tests.lab.disks import run
from tests.lab.rig import class_on, device_of, write
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, layout_id, striped


def signatures(device):
    return run("wipefs", "--noheadings", "--output=TYPE", device).split()


def test_blank_extents_take_one_commit(rig):
    # The extents start far into the disk, and what lies before them is not blank.
    group = rig.group(12, options=["--dataalignment=3m"])
    driver = rig.driver({"main": class_on(group)})
    before = group.sequence()
    driver.create("v", 4 * EXTENT)
    assert group.sequence() == before + 1


@pytest.mark.parametrize("layout", [LINEAR, striped("striped", 2), MIRROR], ids=layout_id)
def test_a_signature_at_either_end_is_cleared(rig, layout):
    group = rig.group(*[9] * (1 if layout == LINEAR else 2), options=["--dataalignment=3m"])
    driver = rig.driver({"main": class_on(group, layout, wipe="none", maxVolumes=1)})
    size, _ = driver.figures()
    # LUKS2's second header at its deepest, and the superblock of an md array of format 0.90.
    md = bytes.fromhex("fc4e2ba9 00000000 5a000000").ljust(32, b"\0") + (1024).to_bytes(4, "little")
    luks = (b"SKUL\xba\xbe\0\2".ljust(256, b"\0") + (4 * MIB).to_bytes(8, "big")).ljust(512, b"\0")
    for offset, signature in ((4 * MIB, luks), (size - (64 << 10), md)):
        id_ = driver.create("earlier", size, "block").volume_id
        write(device_of(group, id_), signature, offset)
        assert signatures(device_of(group, id_))
        driver.delete(id_)
        id_ = driver.create("later", size).volume_id
        assert not signatures(device_of(group, id_))
        run("blkdiscard", "--zeroout", device_of(group, id_))
        driver.delete(id_)


def test_a_volume_that_cannot_be_activated_is_not_kept(rig):
    group = rig.group(4)
    settings = shutil.copytree("/etc/lvm", rig.directory / "lvm")
    (settings / "lvmlocal.conf").write_text('activation { volume_list=["another"] }')
    driver = rig.driver({"main": class_on(group)}, environment={"LVM_SYSTEM_DIR": str(settings)})
    with pytest.raises(grpc.RpcError):
        driver.create("v", EXTENT)
    assert not group.volumes()
