"""A host that runs udev: its nodes in /dev, and what it reads of tenants' data."""

import os
import secrets
import shutil
import stat
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from csi_driver.cli.main import main
from csi_driver.host import mapper, udev
from csi_driver.lvm.runner import lvm
from tests.lab.commands import as_json
from tests.lab.disks import Disk, dmsetup, mapped_devices, run, settle
from tests.lab.rig import checksum, class_on, device_of, lv_of, node_of, noise, write
from tests.lab.setting import UDEV
from tests.pools import EXTENT, MIB, MIRROR, THIN

pytestmark = pytest.mark.skipif(not UDEV, reason="this profile has no udev")

RULES = Path("/etc/udev/rules.d")


def foreign_nodes():
    """What is in /dev/mapper, and is not udev's link to the device of that name."""
    settle()
    nodes = (node for node in Path("/dev/mapper").iterdir() if node.name != "control")
    return [node for node in nodes if not node.is_symlink() or mapper.by_path(node).name != node.name]


def properties(name):
    settle()
    lines = run("udevadm", "info", "--query=property", f"/dev/mapper/{name}").splitlines()
    return dict(line.split("=", 1) for line in lines)


@pytest.fixture
def without_the_rule():
    (RULES / udev.RULE_NAME).unlink()
    run("udevadm", "control", "--reload")
    run("udevadm", "trigger", "--settle", "/sys/class/misc/device-mapper")
    yield
    (RULES / udev.RULE_NAME).write_bytes(udev.rule())
    run("udevadm", "control", "--reload")
    run("udevadm", "trigger", "--settle", "/sys/class/misc/device-mapper")


def test_no_node_goes_stale(rig):
    group, driver = rig.serve(10, wipe="none")
    first = driver.create("first", EXTENT, "block").volume_id
    write(driver.attach(first, "block"), noise(EXTENT))
    contents = checksum(driver.target(first))
    driver.detach(first)
    run("lvm", "lvchange", "-an", lv_of(group, first))
    second = driver.create("second", EXTENT, "block").volume_id
    run("lvm", "lvchange", "-ay", lv_of(group, first))
    assert not foreign_nodes()
    assert checksum(node_of(group, first)) == checksum(f"/dev/{lv_of(group, first)}") == contents
    driver.stage(first, "block")
    assert driver.expand(first, 2 * EXTENT) == 2 * EXTENT
    driver.delete(second)
    driver.await_available(8 * EXTENT)
    assert not foreign_nodes()
    assert os.listdir(f"/dev/{group.name}") == [first.partition(".")[0]]  # noqa: PTH208


@pytest.mark.everywhere
def test_nothing_waits_for_udev(rig):
    """A pod cannot hear its answer. These are the commands for which LVM needs a node of its own."""
    group = rig.group(20, 20)
    classes = {"mirror": class_on(group, MIRROR), "thin": class_on(rig.group(9), THIN | {"size": "20Mi"})}
    driver = rig.driver(classes, start=False)
    run("udevadm", "control", "--stop-exec-queue")
    try:
        driver.start()
        for name in classes:
            id_ = driver.create(name, EXTENT, of=name).volume_id
            write(driver.attach(id_) / "file", b"data")
            clone = driver.create(f"clone of {name}", 0, of=name, source=id_).volume_id
            assert (driver.attach(clone) / "file").read_bytes() == b"data"
            assert driver.expand(id_, 2 * EXTENT) == 2 * EXTENT
        raw = driver.create("raw", EXTENT, "block").volume_id
        driver.stage(raw, "block")
        driver.publish(raw, "block", readonly=True)
    finally:
        run("udevadm", "control", "--start-exec-queue")
    assert not foreign_nodes()


def test_a_link_that_udev_has_lost_is_not_needed_and_can_be_made_again(rig):
    group = rig.group(6, 6)
    driver = rig.driver({"mirror": class_on(group, MIRROR)})
    id_ = driver.create("v", EXTENT, "block").volume_id
    shutil.rmtree(device_of(group, id_).parent)
    data = write(driver.attach(id_, "block"), noise(EXTENT))
    assert not Path("/dev", group.name).exists()
    assert device_of(group, id_).read_bytes() == node_of(group, id_).read_bytes() == data


def test_nodes_that_an_earlier_version_made(rig):
    group, driver = rig.serve(10, wipe="none")
    ids = [driver.create(name, EXTENT).volume_id for name in ("kept", "deleted", "inactive")]
    driver.stop()
    run("lvm", "vgchange", "-an", group.name)
    run("lvm", "vgchange", "-ay", group.name, env=os.environ | {"DM_DISABLE_UDEV": "1"})
    kept, deleted, inactive = ids
    run("lvm", "lvchange", "-an", lv_of(group, inactive))
    theirs = Path("/dev/mapper/theirs")
    os.mknod(theirs, stat.S_IFBLK, node_of(group, deleted).stat().st_rdev)
    driver.start().delete(deleted)
    driver.await_available(8 * EXTENT)
    theirs.unlink()
    assert foreign_nodes() == [node_of(group, kept)]
    assert [link.name for link in Path("/dev", group.name).iterdir()] == [kept.partition(".")[0]]


def test_lvm_still_knows_its_disks_names_and_holders(rig):
    group, driver = rig.serve(2)
    driver.create("v", EXTENT)
    assert as_json(driver, "volumes")[0]["disks"][0]["path"] == group.disks[0].path
    twin = Disk(group.disks[0].size_bytes)
    with Path(group.disks[0].path).open("rb") as disk:
        write(twin.path, disk.read(MIB))
    log = rig.directory / "lvm.log"
    lvm((), "pvs", overrides=f'log{{file="{log}" level=4}}')
    assert f"prefers device {group.disks[0].path} because device is used by LV" in log.read_text()


@pytest.mark.everywhere
def test_the_host_does_not_read_tenants_data(rig, without_the_rule):
    def level():
        return [each["level"] for each in as_json(driver, "check") if each["subject"] == "udev"]

    def labelled(label):
        id_ = driver.create(label, EXTENT, "block").volume_id
        run("mkfs.ext4", "-q", "-L", label, driver.attach(id_, "block"))
        driver.publish(id_, "block", pod="reader", readonly=True)
        run("udevadm", "trigger", "--settle", "--sysname-match=dm-*")
        return id_

    def labels():
        settle()
        return {link.name for link in Path("/dev/disk/by-label").glob("*")}

    group, driver = rig.serve(20, 20, layout=MIRROR)
    assert level() == ["warning"]
    labelled("early")
    assert (labels(), level()) == ({"early"}, ["warning"])

    assert CliRunner().invoke(main, ["udev-rule", "--install", str(RULES)]).exit_code == 0
    assert CliRunner().invoke(main, ["udev-rule"]).stdout == (RULES / udev.RULE_NAME).read_text()
    assert (labels(), level()) == (set(), ["ok"])
    late = labelled("late")
    assert (labels(), level()) == (set(), ["ok"])
    run("lvm", "lvchange", "--refresh", lv_of(group, late))
    ours = mapped_devices() - {disk.name for disk in group.disks}
    assert len(ours) == 12
    for name in ours:
        said = properties(name)
        # Every rule that assembles or activates something needs the first, and is stopped by the second.
        assert ("ID_FS_TYPE" in said, said["DM_UDEV_DISABLE_OTHER_RULES_FLAG"]) == (False, "1"), name
        assert not Path(f"/run/udev/watch/b{said['MAJOR']}:{said['MINOR']}").is_symlink()


def test_the_rule_is_installed_where_sys_is_read_only(rig):
    script = f"mount -o remount,bind,ro /sys; headroom udev-rule --install {rig.directory} 2>&1"
    assert "/sys is read-only" in run("unshare", "--mount", "sh", "-ec", script)
    assert (rig.directory / udev.RULE_NAME).read_bytes() == udev.rule()


def test_a_record_that_udev_is_about_to_renew_is_no_warning(rig):
    group, driver = rig.serve(4)
    id_ = driver.create("v", EXTENT).volume_id
    driver.stage(id_)
    number = node_of(group, id_).stat().st_rdev
    device = f"{os.major(number)}:{os.minor(number)}"
    settle()
    record = Path(f"/run/udev/data/b{device}")
    record.write_text(record.read_text().replace("E:HEADROOM_RULE=1\n", ""))
    assert udev.devices_without_rule()
    run("udevadm", "control", "--stop-exec-queue")
    threading.Timer(2, run, ["udevadm", "control", "--start-exec-queue"]).start()
    Path(f"/sys/dev/block/{device}/uevent").write_text("change")
    run("udevadm", "control", "--ping")
    assert not udev.devices_without_rule()


def test_the_rule_and_the_driver_agree_on_what_is_ours(rig):
    digits = secrets.token_hex(12)
    ours = [f"a--b-vol_{digits}", f"a---snap_{digits}", f"a-tmp_{digits}-cow", f"a-vol_{digits}_rimage_1"]
    theirs = [
        f"a-my--vol_{digits}",
        f"a--vol_{digits}-root",
        f"a-vol_{digits}_old",
        f"a-vol_{digits}--real",
        f"a-vol_{digits[:-1]}z",
        "a-vol_1",
    ]
    for name in ours + theirs:
        dmsetup("create", name, "--uuid", f"LVM-{name}", "--table", "0 8 error")
    marked = [name for name in ours + theirs if "HEADROOM_RULE" in properties(name)]
    assert marked == list(filter(udev.OUR_DEVICE.fullmatch, ours + theirs)) == ours
