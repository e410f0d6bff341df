"""Filesystems with errors, with misleading bytes, frozen, or on the wrong kind of disk."""

import os
import re
import subprocess

import pytest

from tests.lab.disks import lvs, run
from tests.lab.driver import Code, refused
from tests.lab.mishaps import ext4_error, has_data, with_data
from tests.lab.rig import checksum, class_on, device_of, fs_bytes, lv_of, noise, write
from tests.lab.shims import shim
from tests.pools import EXTENT, GIB, LINEAR, MIB, MIRROR, THIN, layout_id

KINDS = ["ext4", "xfs", "btrfs"]


@pytest.mark.everywhere
def test_ext4_with_errors_is_repaired_and_then_grows(rig):
    group, slow = rig.group(10), rig.directory / "slow"
    environment = shim(rig, e2fsck=f"[ ! -e {slow} ] || sleep 9")
    driver = rig.driver({"main": class_on(group)}, environment=environment, options=["--command-timeout=8"])
    id_ = with_data(driver, "v", 2 * EXTENT)
    driver.stage(id_, flags=["errors=continue"])
    ext4_error(group, id_)
    with refused(Code.FAILED_PRECONDITION, "cannot grow", "recorded errors"):
        driver.expand(id_, 6 * EXTENT)
    driver.unstage(id_)
    slow.touch()
    assert has_data(driver, id_)
    assert fs_bytes(driver.staging(id_)) > 4 * EXTENT
    assert driver.condition(id_).message == "healthy"


@pytest.mark.parametrize("kind", KINDS)
def test_damage_that_needs_a_person(rig, kind):
    group, driver = rig.serve(80, wipe="none")
    id_ = with_data(driver, "v", 2 * EXTENT, kind=kind)
    device = device_of(group, id_)
    if kind == "ext4":
        run("debugfs", "-w", "-f", "-", device, input="clri <2>\nssv state 2\n")
    elif kind == "xfs":
        run("xfs_db", "-x", "-c", "sb 0", "-c", "addr rootino", "-c", "write -d core.magic 0", device)
    else:
        write(device, bytes(8), 0x10050)
    with refused(Code.FAILED_PRECONDITION) as caught:
        driver.stage(id_, kind)
    command = re.search("`(.*)`", caught.value.details())[1]
    assert command.endswith(f" {device}")
    if kind != "btrfs":  # `btrfs check` only reports.
        subprocess.run([*command.split(), *["-y"] * (kind == "ext4")], capture_output=True)
        assert noise(MIB) in [
            file.read_bytes() for file in driver.stage(id_, kind).rglob("*") if file.is_file()
        ]


def test_bytes_that_look_like_a_second_signature(rig):
    group, driver = rig.serve(10)
    id_ = with_data(driver, "v", 4 * EXTENT)
    device = device_of(group, id_)
    other = rig.directory / "other"
    run("truncate", "-s", "120M", other)
    run("mkfs.btrfs", "-q", other)
    with other.open("rb") as file:
        file.seek(64 << 10)
        # Into blocks that ext4 keeps for later growth, and does not read when it mounts.
        write(device, file.read(4096), 64 << 10)
    assert {"ext4", "btrfs"} <= set(run("wipefs", "--no-act", device).split())
    assert subprocess.run(["blkid", "--probe", device], capture_output=True).returncode
    assert has_data(driver, id_)


@pytest.mark.parametrize("kind", KINDS)
def test_tags_from_the_moment_of_formatting_come_back(rig, kind):
    group, backup = rig.group(80), rig.directory / "backup"
    script = f'case "$*" in */dev/*) vgcfgbackup -f {backup} {group.name} >/dev/null ;; esac'
    driver = rig.driver(
        {"main": class_on(group, wipe="none")}, environment=shim(rig, **{f"mkfs.{kind}": script})
    )
    id_ = with_data(driver, "v", 2 * EXTENT, kind=kind)
    rig.reboot(driver, lambda: run("lvm", "vgcfgrestore", "--yes", "-f", backup, group.name))
    assert "content=formatting" in lvs(lv_of(group, id_), fields="lv_tags")[0]["lv_tags"]
    if kind == "xfs":
        with refused(Code.FAILED_PRECONDITION, "will not be formatted", "holds xfs"):
            driver.stage(id_, "ext4")
    assert has_data(driver, id_, kind)


def test_an_xfs_that_mkfs_did_not_finish_is_made_again(rig):
    group, once = rig.group(80), rig.directory / "once"
    unfinish = 'for last; do :; done; "$REAL" "$@"; xfs_db -x -c "sb 0" -c "write inprogress 1" $last; exit 1'
    script = f'case "$*" in */dev/*) mkdir {once} && {{ {unfinish}; }} ;; esac'
    driver = rig.driver({"main": class_on(group, wipe="none")}, environment=shim(rig, **{"mkfs.xfs": script}))
    id_ = driver.create("v", 1, "xfs").volume_id
    with refused(Code.INTERNAL, "mkfs.xfs"):
        driver.stage(id_, "xfs")
    assert not list(driver.stage(id_, "xfs").iterdir())


@pytest.mark.everywhere
@pytest.mark.parametrize("layout", [MIRROR, THIN | {"size": "40Mi"}], ids=layout_id)
def test_a_snapshot_of_a_frozen_filesystem(rig, layout):
    _, driver = rig.serve(16, 16, layout=layout)
    id_ = with_data(driver, "v", 2 * EXTENT)
    path = driver.stage(id_)
    run("fsfreeze", "--freeze", path)
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if layout is MIRROR or kernel >= (6, 8):
        driver.snapshot("s", id_)
    else:
        with refused(Code.FAILED_PRECONDITION, "is frozen"):
            driver.snapshot("s", id_)
    # This fails for a filesystem that is not frozen.
    run("fsfreeze", "--unfreeze", path)
    snapshot = driver.snapshot("s", id_).snapshot_id
    write(path / "later", b"goes on")
    assert has_data(driver, driver.create("restored", 0, source=snapshot).volume_id)


@pytest.mark.parametrize(("kind", "size"), [("ext4", 8 * MIB), ("xfs", 300 * MIB)])
def test_a_clone_onto_larger_sectors_that_would_not_mount(rig, kind, size):
    small, large = rig.group(80), rig.group(80, sector_bytes=4096)
    driver = rig.driver({"small": class_on(small, wipe="none"), "large": class_on(large, LINEAR)})
    id_ = with_data(driver, "v", size, kind=kind)
    before = checksum(device_of(small, id_), MIB)
    with refused(Code.INVALID_ARGUMENT, "would not mount", "sectors of 4096"):
        driver.create("clone", 0, kind, of="large", source=id_)
    assert not large.volumes()
    assert checksum(device_of(small, id_), MIB) == before


def test_larger_sectors_that_suit_the_filesystem_and_growth_onto_ones_that_do_not(rig):
    small, large = rig.group(18), rig.group(16, sector_bytes=4096)
    driver = rig.driver({"small": class_on(small, wipe="none"), "large": class_on(large, wipe="none")})
    id_ = with_data(driver, "v", GIB // 16)
    assert has_data(driver, driver.create("clone", 0, of="large", source=id_).volume_id)

    tiny = with_data(driver, "tiny", 2 * EXTENT)
    spare = rig.group(4, create=False, sector_bytes=4096).disks[0]
    run("lvm", "vgextend", "--config", "devices{allow_mixed_block_sizes=1}", small.name, spare.path)
    driver.stage(tiny)
    with refused(Code.OUT_OF_RANGE, "would no longer mount"):
        driver.expand(tiny, 4 * EXTENT)
