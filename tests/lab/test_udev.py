"""A host that runs udev: its nodes in /dev, and what it reads of tenants' data."""

import secrets
from pathlib import Path

import pytest
from click.testing import CliRunner

from csi_driver.cli.main import main
from csi_driver.host import udev
from tests.lab.commands import as_json
from tests.lab.disks import dmsetup, mapped_devices, run, settle
from tests.lab.rig import lv_of
from tests.lab.setting import UDEV
from tests.pools import EXTENT, MIRROR

pytestmark = pytest.mark.skipif(not UDEV, reason="this profile has no udev")

RULES = Path("/etc/udev/rules.d")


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
