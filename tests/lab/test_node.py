"""Filesystems, raw block devices and mounts."""

import os
from pathlib import Path

import pytest

from tests.lab.disks import mapped_devices, run
from tests.lab.driver import Code, Mode, capability, refused
from tests.lab.rig import checksum, class_on, device_of, noise, write
from tests.lab.setting import UDEV
from tests.lab.shims import shim
from tests.pools import EXTENT, MIB, MIRROR


def options_at(path):
    return set(run("findmnt", "-no", "OPTIONS", path).strip().split(","))


@pytest.mark.parametrize(("kind", "granted"), [("ext4", 4 * MIB), ("xfs", 300 * MIB), ("btrfs", 256 * MIB)])
def test_the_smallest_filesystem_through_its_life(rig, kind, granted):
    group, driver = rig.serve(100, wipe="none")
    volume = driver.create("v", 1, kind)
    id_ = volume.volume_id
    assert volume.capacity_bytes == granted
    target = driver.attach(id_, kind)
    driver.attach(id_, kind)
    assert len(rig.mounts()) == 2
    assert run("findmnt", "-no", "FSTYPE", target).strip() == kind
    data = write(target / "file", noise(MIB))
    space, inodes = driver.stats(id_).usage
    assert MIB <= space.used < space.total <= granted
    assert inodes.used + inodes.available == inodes.total

    reader = driver.publish(id_, kind, pod="reader", readonly=True)
    with pytest.raises(OSError, match="Read-only"):
        (reader / "new").touch()
    with refused(Code.ALREADY_EXISTS):
        driver.publish(id_, kind, pod="reader")
    driver.unpublish(id_, "reader")
    for _ in range(2):
        driver.detach(id_)
    assert not rig.mounts()
    assert not target.exists()

    # As after a reboot, and with no filesystem named.
    run("lvm", "vgchange", "-an", group.name)
    assert (driver.restart().attach(id_, "") / "file").read_bytes() == data


def test_a_small_xfs_claim_is_rounded_up(rig):
    _, driver = rig.serve(100)
    assert driver.create("v", 100 * MIB, "xfs").capacity_bytes == 300 * MIB


def test_xfs_gets_only_the_features_that_the_kernel_has(rig):
    """setarch makes the kernel say that it is a 2.6, so that this mkfs.xfs is the newer one."""
    group = rig.group(100)
    driver = rig.driver({"main": class_on(group)}, start=False)
    driver.launch("setarch", "--uname-2.6")
    id_ = driver.create("v", 1, "xfs").volume_id
    assert "bigtime=0" in run("xfs_info", driver.stage(id_, "xfs"))


@pytest.mark.everywhere
def test_raw_block(rig):
    group, driver = rig.serve(10, 10, layout=MIRROR)
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    target = driver.attach(id_, "block")
    assert target.is_block_device()
    write(target, noise(2 * EXTENT))
    assert [usage.total for usage in driver.stats(id_).usage] == [2 * EXTENT]
    before = checksum(target)

    readers = [driver.publish(id_, "block", pod=pod, readonly=True) for pod in ("one", "one", "two")]
    with pytest.raises(PermissionError):
        write(readers[0], b"x" * 512)
    driver.unpublish(id_, "one")
    assert checksum(readers[2]) == checksum(target) == before
    write(target, b"still writable")
    driver.unpublish(id_, "two")
    driver.detach(id_)
    assert not list(driver.staging(id_).iterdir())
    driver.delete(id_)
    driver.await_available(6 * EXTENT)
    assert mapped_devices() == {disk.name for disk in group.disks}


def test_access_modes(rig):
    _, driver = rig.serve(10)
    id_ = driver.create("v", EXTENT).volume_id
    with refused(Code.FAILED_PRECONDITION, "not staged"):
        driver.publish(id_)
    assert "ro" in options_at(driver.attach(id_, mode=Mode.SINGLE_NODE_READER_ONLY))
    with refused(Code.ALREADY_EXISTS, "read-only"):
        driver.stage(id_)
    driver.detach(id_)
    driver.attach(id_, mode=Mode.SINGLE_NODE_SINGLE_WRITER)
    with refused(Code.FAILED_PRECONDITION, "single writer"):
        driver.publish(id_, pod="second", mode=Mode.SINGLE_NODE_SINGLE_WRITER)
    assert "rw" in options_at(driver.publish(id_, pod="second", mode=Mode.SINGLE_NODE_MULTI_WRITER))
    with refused(Code.ALREADY_EXISTS, "not as block"):
        driver.stage(id_, "block")


def test_a_used_volume_is_never_formatted(rig):
    group = rig.group(250)
    broken = rig.directory / "broken"
    environment = shim(rig, blkid=f"[ ! -e {broken} ] || {{ echo 'cannot read' >&2; exit 4; }}")
    driver = rig.driver({"main": class_on(group)}, environment=environment)
    erased, raw, by_hand, other = (driver.create(name, 8 * MIB).volume_id for name in "abcd")
    for id_ in (erased, other):
        driver.stage(id_)
        driver.unstage(id_)
    run("wipefs", "-a", device_of(group, erased))
    write(driver.attach(raw, "block"), noise(MIB))
    driver.detach(raw)
    run("mkswap", device_of(group, by_hand))
    devices = [device_of(group, id_) for id_ in (erased, raw, by_hand, other)]
    before = [checksum(device) for device in devices]

    for id_, word in ((erased, "no filesystem"), (raw, "no filesystem"), (by_hand, "swap")):
        with refused(Code.FAILED_PRECONDITION, "will not be formatted", word):
            driver.stage(id_)
    with refused(Code.FAILED_PRECONDITION, "holds ext4"):
        driver.stage(other, "xfs")
    broken.touch()
    with refused(Code.INTERNAL, "blkid"):
        driver.stage(other)
    assert [checksum(device) for device in devices] == before


def test_a_new_volume_does_not_inherit_a_filesystem(rig):
    _, driver = rig.serve(2, wipe="none")
    old = driver.create("old", 2 * EXTENT).volume_id
    (driver.attach(old) / "secret").touch()
    driver.detach(old)
    driver.delete(old)
    assert not (driver.attach(driver.create("new", 2 * EXTENT).volume_id) / "secret").exists()


def test_a_busy_unmount_is_an_error_and_the_retry_works(rig):
    _, driver = rig.serve(10)
    id_ = driver.create("v", EXTENT).volume_id
    with (driver.attach(id_) / "file").open("w"), refused(Code.FAILED_PRECONDITION, "busy"):
        driver.unpublish(id_)
    assert len(rig.mounts()) == 2
    driver.detach(id_)
    assert not rig.mounts()


def test_mount_flags_are_applied_exactly_and_never_logged(rig):
    group = rig.group(10)
    seen = rig.directory / "seen"
    environment = shim(rig, mount=f'printf "%s\\n" "$@" >>{seen}')
    driver = rig.driver({"main": class_on(group)}, environment=environment)
    id_ = driver.create("v", EXTENT).volume_id
    with refused(Code.INVALID_ARGUMENT, "mount flags"):
        driver.stage(id_, flags=["nonsense=hunter2"])
    with refused(Code.INVALID_ARGUMENT, "cannot change what is mounted"):
        driver.stage(id_, flags=["noatime,bind"])
    context = 'context="system_u:object_r:container_file_t:s0:c1,c2"'
    driver.stage(id_, flags=["noatime", "nosuid,commit=17", context])
    assert f"noatime,nosuid,commit=17,{context},rw" in seen.read_text().splitlines()
    target = driver.publish(id_, readonly=True, flags=["noexec"])
    assert {"ro", "noatime", "nosuid", "noexec", "commit=17"} <= options_at(target)
    assert "hunter2" not in driver.log
    assert "container_file_t" not in driver.log


@pytest.mark.everywhere
@pytest.mark.skipif(UDEV, reason="it needs the bare profile")
def test_no_udev_and_stock_lvm_settings(rig):
    """LVM is left to its defaults, by which it waits for udev. A udev seems to run, and makes no link."""
    group = rig.group(10, 10)
    (rig.directory / "udev").mkdir()
    Path("/run/udev").symlink_to(rig.directory / "udev")
    (rig.directory / "udev/control").touch()
    (rig.directory / "lvm.conf").write_text(f'devices {{ global_filter=["r|{os.environ["LAB_DISK"]}|"] }}')
    try:
        environment = {"LVM_SYSTEM_DIR": str(rig.directory)}
        driver = rig.driver({"main": class_on(group, MIRROR)}, environment=environment)
        id_ = driver.create("v", EXTENT).volume_id
        assert not Path("/dev", group.name).exists()
        (driver.attach(id_) / "file").touch()
        driver.detach(id_)
        driver.delete(id_)
        driver.await_available(6 * EXTENT)
    finally:
        Path("/run/udev").unlink()


def test_paths_are_never_followed_or_emptied(rig):
    _, driver = rig.serve(10)
    id_, other = (driver.create(name, EXTENT).volume_id for name in "ab")
    precious = rig.directory / "precious"
    precious.mkdir()
    (precious / "file").write_text("keep")
    driver.stage(id_)
    driver.target(id_).symlink_to(precious)
    for call in (driver.publish, driver.unpublish):
        with refused(Code.INVALID_ARGUMENT, "symbolic link"):
            call(id_)
    driver.call("NodeUnpublishVolume", volume_id=id_, target_path=str(precious))

    # Another volume's mounts, and a tenant's file where a raw block volume would be staged.
    theirs = driver.attach(other)
    (theirs / "headroom-device").touch()
    driver.call("NodeUnpublishVolume", volume_id=id_, target_path=str(theirs))
    driver.call("NodeUnstageVolume", volume_id=id_, staging_target_path=str(driver.staging(other)))
    with refused(Code.ALREADY_EXISTS):
        driver.call(
            "NodeStageVolume", volume_id=id_, staging_target_path=str(theirs), volume_capability=capability()
        )
    assert len(rig.mounts()) == 3
    assert (theirs / "headroom-device").exists()
    assert (precious / "file").read_text() == "keep"


def test_links_above_a_path_are_the_hosts_own(rig):
    _, driver = rig.serve(10)
    id_ = driver.create("v", EXTENT).volume_id
    (rig.directory / "kubelet").symlink_to(driver.directory)
    driver.directory = rig.directory / "kubelet"
    for _ in range(2):
        driver.attach(id_)
    assert len(rig.mounts()) == 2
    driver.detach(id_)
    assert not rig.mounts()
