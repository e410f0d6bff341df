"""Mounts are known by their devices, whatever becomes of paths and names."""

import os
import stat
from pathlib import Path

import pytest

from tests.lab.disks import run, settle
from tests.lab.driver import Code, Mode, refused
from tests.lab.mishaps import device_name, kernel_name, with_data
from tests.lab.rig import checksum, device_of, lv_of, noise, write
from tests.pools import EXTENT, MIB


@pytest.mark.parametrize("kind", ["ext4", "block"])
def test_the_kubelets_directory_is_a_bind_mount(rig, kind):
    _, driver = rig.serve(10)
    home, kubelet = rig.directory / "home", rig.directory / "kubelet"
    for directory in (home, kubelet):
        directory.mkdir()
    run("mount", "--make-shared", "-t", "tmpfs", "disk", home)
    (home / "kubelet").mkdir()
    run("mount", "--bind", home / "kubelet", kubelet)
    driver.directory = kubelet
    id_ = driver.create("v", EXTENT, kind).volume_id
    driver.attach(id_, kind, mode=Mode.SINGLE_NODE_SINGLE_WRITER)
    assert len(rig.mounts()) == 2 + 4
    with refused(Code.FAILED_PRECONDITION, "single writer"):
        driver.publish(id_, kind, pod="second", mode=Mode.SINGLE_NODE_SINGLE_WRITER)
    driver.detach(id_)
    assert len(rig.mounts()) == 2


def test_the_path_that_a_btrfs_mount_shows_is_gone(rig):
    group, driver = rig.serve(70, wipe="none")
    id_ = with_data(driver, "v", 1, kind="btrfs")
    # The mount shows the path under which btrfs first saw the device.
    node = Path("/dev/soon-gone")
    os.mknod(node, stat.S_IFBLK | 0o600, device_of(group, id_).stat().st_rdev)
    run("btrfs", "device", "scan", "--forget")
    run("mount", "--no-canonicalize", node, driver.staging(id_))
    node.unlink()
    assert run("findmnt", "-no", "SOURCE", driver.staging(id_)).strip() == str(node)
    driver.publish(id_, "btrfs")
    with refused(Code.FAILED_PRECONDITION, "is mounted at"):
        driver.delete(id_)
    driver.detach(id_)
    assert not rig.mounts()


@pytest.mark.parametrize("kind", ["ext4", "block"])
def test_a_volume_that_was_renamed_is_detached(rig, kind):
    group, driver = rig.serve(10)
    id_, other = (driver.create(name, EXTENT, kind).volume_id for name in "ab")
    driver.attach(id_, kind)
    theirs = driver.attach(other, kind)
    run("lvm", "lvrename", lv_of(group, id_), "renamed")
    driver.call("NodeUnpublishVolume", volume_id=id_, target_path=str(theirs))
    for _ in range(2):
        driver.detach(id_)
    assert not driver.target(id_).exists()
    assert len(rig.mounts()) == 2


def test_a_raw_volume_that_was_removed_is_detached(rig):
    group, driver = rig.serve(10)
    id_ = driver.create("v", EXTENT, "block").volume_id
    driver.attach(id_, "block")
    number = kernel_name(group, id_)
    run("lvm", "lvremove", "--yes", lv_of(group, id_))
    successor = driver.create("w", EXTENT, "block").volume_id
    assert kernel_name(group, successor) == number
    driver.detach(id_)
    assert not rig.mounts()
    assert list(driver.volumes()) == [successor]


def test_a_raw_volume_that_the_host_deactivated_does_not_lead_to_the_next(rig):
    group, driver = rig.serve(10)
    id_ = driver.create("v", EXTENT, "block").volume_id
    write(driver.stage(id_, "block") / "headroom-device", noise(MIB))
    before = checksum(device_of(group, id_))
    run("lvm", "lvchange", "-an", lv_of(group, id_))
    driver.create("w", EXTENT, "block")
    with refused(Code.FAILED_PRECONDITION, "not staged"):
        driver.publish(id_, "block")
    assert checksum(driver.attach(id_, "block")) == before


@pytest.mark.everywhere
def test_a_raw_volume_is_refreshed_grown_and_then_published(rig):
    group, driver = rig.serve(10)
    id_ = driver.create("v", EXTENT, "block").volume_id
    write(driver.stage(id_, "block") / "headroom-device", noise(EXTENT))
    before = checksum(device_of(group, id_))
    run("lvm", "lvchange", "--refresh", lv_of(group, id_))
    driver.expand(id_, 2 * EXTENT)
    settle()
    for pod, readonly in (("writer", False), ("reader", True)):
        assert checksum(driver.publish(id_, "block", pod=pod, readonly=readonly), EXTENT) == before


def test_a_raw_volume_that_was_staged_from_a_node_in_dev_mapper(rig):
    """As format 1's first release staged it. That node has since been replaced."""
    group, driver = rig.serve(10)
    id_ = driver.create("v", EXTENT, "block").volume_id
    node, staged = Path(f"/dev/mapper/{device_name(group, id_)}.old"), driver.staging(id_) / "headroom-device"
    os.mknod(node, stat.S_IFBLK | 0o600, device_of(group, id_).stat().st_rdev)
    staged.parent.mkdir()
    staged.touch()
    run("mount", "--bind", node, staged)
    node.unlink()
    assert driver.attach(id_, "block").is_block_device()
    driver.detach(id_)
    assert not rig.mounts()
