"""The parameters `mkfsOptions` and `rootMode`."""

import stat

import pytest

from tests.lab.disks import run
from tests.lab.driver import Code, refused
from tests.lab.rig import class_on, device_of, lv_of
from tests.lab.shims import shim
from tests.pools import EXTENT, MIB


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("kind", "options", "command", "shown"),
    [
        (
            "ext4",
            "-N 50000 -T news -E stride=16 -L 'my $HOME'",
            ("dumpe2fs", "-h"),
            ("my $HOME", "RAID stride"),
        ),
        ("xfs", "-isize=1024 -m reflink=0 -i exchange=0", ("xfs_info",), ("isize=1024", "reflink=0")),
        ("btrfs", "--label=-x -n 32k", ("btrfs", "inspect-internal", "dump-super"), ("\t-x", "32768")),
    ],
    ids=["ext4", "xfs", "btrfs"],
)
def test_they_reach_mkfs_and_the_root(rig, kind, options, command, shown):
    group, driver = rig.serve(80)
    parameters = {"mkfsOptions": options, "rootMode": "2770"}
    id_ = driver.create("v", 300 * MIB, kind, parameters=parameters).volume_id
    root = driver.stage(id_, kind)
    assert mode_of(root) == 0o2770
    root.chmod(0o700)
    driver.unstage(id_)
    said = run(*command, device_of(group, id_))
    assert all(each in said for each in shown), said
    assert mode_of(driver.stage(id_, kind)) == 0o700


def test_the_mode_is_set_even_if_the_first_stage_was_cut_off(rig):
    group, once = rig.group(4), rig.directory / "once"
    environment = shim(rig, mount=f"[ -e {once} ] || {{ : >{once}; exit 1; }}")
    driver = rig.driver({"main": class_on(group)}, environment=environment)
    id_ = driver.create("v", EXTENT, parameters={"rootMode": "777"}).volume_id
    with refused(Code.INTERNAL):
        driver.stage(id_)
    assert mode_of(rig.reboot(driver).stage(id_)) == 0o777


def test_bad_ones_are_refused_before_anything_is_made(rig):
    group, driver = rig.serve(80)
    for kind, name, value, words in (
        ("ext4", "mkfsOptions", "-d /etc", "not recognized"),
        ("ext4", "mkfsOptions", "-O bogus", "mkfs.ext4 refuses"),
        ("ext4", "mkfsOptions", "-i size=512", "not allowed for ext4"),
        ("xfs", "mkfsOptions", "-i size=7", "too small"),
        ("btrfs", "mkfsOptions", "-n 3k", "mkfs.btrfs refuses"),
        ("block", "mkfsOptions", "/dev/sda", "belongs to no flag"),
        ("ext4", "rootMode", "rwx", "octal"),
        ("ext4", "rootMode", "", "octal"),
    ):
        with refused(Code.INVALID_ARGUMENT, words):
            driver.create("v", 300 * MIB, kind, parameters={name: value})
    assert not group.volumes()


def test_those_in_the_tags_are_checked_again(rig):
    group, driver = rig.serve(4)
    id_ = driver.create("v", EXTENT).volume_id
    run("lvm", "lvchange", "--addtag=headroom.mkfs=-d#20/etc", lv_of(group, id_))
    with refused(Code.INVALID_ARGUMENT, "mkfsOptions"):
        driver.stage(id_)
