"""The parameters `mkfsOptions` and `rootMode`."""

import stat
from pathlib import Path

import pytest

from tests.lab.contents import read
from tests.lab.disks import run
from tests.lab.driver import Code, refused
from tests.lab.rig import class_on, device_of, lv_of, noise, write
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
        ("xfs", "-f -isize=1024 -m reflink=0 -i exchange=0", ("xfs_info",), ("isize=1024", "reflink=0")),
        ("btrfs", "-f --label=-x -n 32k", ("btrfs", "inspect-internal", "dump-super"), ("\t-x", "32768")),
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
        ("ext4", "mkfsOptions", "-O extent,SPARSE_SUPER2", "sparse_super2 cannot grow"),
        ("xfs", "mkfsOptions", "-i size=7", "too small"),
        ("xfs", "mkfsOptions", "-z", "xfs takes -b -d"),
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


def made_by_an_earlier_release(group, driver, options):
    id_ = driver.create(options, 4 * EXTENT).volume_id
    run("lvm", "lvchange", f"--addtag=headroom.mkfs={options}", lv_of(group, id_))
    return id_


def test_an_ext4_that_cannot_grow_takes_no_space_and_still_mounts(rig):
    group, driver = rig.serve(12)
    id_ = made_by_an_earlier_release(group, driver, "-Osparse_super2")
    data = write(driver.stage(id_) / "file", noise(MIB))
    with refused(Code.FAILED_PRECONDITION, "sparse_super2"):
        driver.expand(id_, 8 * EXTENT)
    assert driver.figures() == (12 * EXTENT, 8 * EXTENT)
    driver.unstage(id_)
    run("lvm", "lvextend", "-l+2", lv_of(group, id_))
    assert read(driver.stage(id_) / "file") == data
    assert "does not fill it" in driver.log


def test_a_feature_that_the_kernel_lacks_is_named(rig):
    if Path("/sys/fs/ext4/features/casefold").exists():
        pytest.skip("this kernel has casefold")
    group, driver = rig.serve(12)
    id_ = made_by_an_earlier_release(group, driver, "-Ocasefold")
    with refused(Code.FAILED_PRECONDITION, "-Ocasefold", "never been mounted") as caught:
        driver.stage(id_)
    assert "e2fsck" not in caught.value.details()
    for options in ("-O casefold", "-E encoding=utf8"):
        with refused(Code.INVALID_ARGUMENT, "casefold"):
            driver.create("v", EXTENT, parameters={"mkfsOptions": options})


def test_an_xfs_is_the_same_on_a_node_with_many_processors(rig):
    """The shim gives mkfs the count that it would find there, wherever it is left to look."""
    script = "; ".join(
        f'case "$*" in "" | *"{flag} concurrency="* | *"{flag} {sized}="*) ;; '
        f'*) set -- {flag} concurrency=64 "$@" ;; esac'
        for flag, sized in (("-l", "size"), ("-d", "agcount"))
    )
    driver = rig.driver({"main": class_on(rig.group(520))}, environment=shim(rig, **{"mkfs.xfs": script}))
    for options, log_bytes, groups in (("", 64 * MIB, 4), ("-l size=80m -d agcount=2", 80 * MIB, 2)):
        id_ = driver.create(f"v{options}", 1024 * MIB, "xfs", parameters={"mkfsOptions": options}).volume_id
        said = run("xfs_info", driver.stage(id_, "xfs"))
        assert f"blocks={log_bytes // 4096}, version=2" in said
        assert f"agcount={groups}," in said
