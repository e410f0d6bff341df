"""A host as Debian ships it: systemd, LVM with no filter, its own dmeventd, and mdadm's rules.

A real reboot is in tests/cluster/test_whole_node.py. Here `boot` stands for one.
"""

import subprocess
from pathlib import Path

import pytest

from csi_driver.host import udev
from tests.lab import shutdown
from tests.lab.commands import as_json
from tests.lab.disks import dmsetup, lvs, mapped_devices, run, settle
from tests.lab.driver import capability, eventually
from tests.lab.rig import class_on, node_of, write
from tests.lab.scsi import ScsiDisk
from tests.lab.setting import PROFILE
from tests.pools import EXTENT, MIB, MIRROR, THIN

pytestmark = pytest.mark.skipif(PROFILE != "systemd", reason="it needs the systemd profile")

# As where /etc is read-only.
RULES = Path("/run/udev/rules.d")
DEVICES = "plugins/kubernetes.io/csi/volumeDevices"
NESTED = {"array": {"md", "in_array-theirs"}, "group": {"in_volume-theirs"}}


def remove_rule():
    (RULES / udev.RULE_NAME).unlink(missing_ok=True)
    run("udevadm", "control", "--reload")


def install_rule():
    RULES.mkdir(exist_ok=True)
    (RULES / udev.RULE_NAME).write_bytes(udev.rule())
    run("udevadm", "control", "--reload")
    udev.install_rule(RULES)


@pytest.fixture(autouse=True)
def host(rig):
    install_rule()
    yield
    print(run("journalctl", "--lines=60"))
    take_apart()
    shutdown.detach_loops()
    run("systemctl", "reset-failed")


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nested")
    run("tests/lab/nested.sh", directory)
    return {name: (directory / name).read_bytes() for name in NESTED}


@pytest.fixture
def scsi_group(rig):
    group = rig.group(create=False)
    group.disks = [ScsiDisk(20 * EXTENT + MIB) for _ in range(2)]
    run("lvm", "vgcreate", group.name, *(disk.path for disk in group.disks))
    yield group
    rig.power_off()
    for disk in group.disks:
        disk.destroy()


def await_the_host():
    """Until udev, and the units that it has started, have done all that they will."""
    for _ in range(2):
        settle()
        eventually(
            lambda: not run("systemctl", "list-units", "--legend=no", "--state=running", "lvm-activate-*")
        )


def assembled():
    await_the_host()
    arrays = {"md" for each in Path("/sys/block").glob("md*/slaves/*")}
    return arrays | {name for name in mapped_devices() if name.startswith("in_")}


def take_apart():
    for name in assembled() - {"md"}:
        dmsetup("remove", "--retry", name)
    run("mdadm", "--stop", "--scan")


def boot(rig, group):
    """No driver, mount, active volume or rule is left, and udev learns of the disks anew."""
    shutdown.detach_loops()
    rig.power_off()
    remove_rule()
    run("udevadm", "trigger", "--action=add", *(disk.path for disk in group.disks))
    await_the_host()


def lock_as_the_kubelet(rig, device, volume=None):
    """It holds each raw volume open with a loop device."""
    node = rig.directory / DEVICES / (volume or device.name) / "dev/pod"
    node.parent.mkdir(parents=True)
    node.touch()
    run("mount", "--bind", device, node)
    return run("losetup", "--find", "--show", node).strip()


def size_of(device):
    return int(run("blockdev", "--getsize64", device))


def udev_level(driver):
    (row,) = (each for each in as_json(driver, "check") if each["subject"] == "udev")
    return row["level"]


def test_the_host_is_as_it_is_shipped_and_assembles_what_is_its_own(rig, nested):
    assert Path("/proc/1/comm").read_text() == "systemd\n"
    assert not [line for line in run("lvmconfig", "--typeconfig=diff").splitlines() if "=" in line]
    group = rig.group(4)
    run("lvm", "lvcreate", "--yes", "--extents=1", "--name=own", group.name)
    write(f"/dev/{group.name}/own", nested["array"])
    take_apart()
    boot(rig, group)
    assert assembled() == NESTED["array"]
    take_apart()
    install_rule()
    write(rig.directory / "file", nested["group"])
    run("losetup", "--find", rig.directory / "file")
    assert assembled() == NESTED["group"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"layout": THIN | {"size": "24Mi"}}, {"layout": MIRROR, "encrypted": True}],
    ids=["linear", "thin", "encrypted mirror"],
)
def test_a_tenant_s_array_and_group_are_never_assembled(rig, nested, settings):
    group, driver = rig.serve(16, 16, **settings)
    ids = {name: driver.create(name, EXTENT, "block").volume_id for name in nested}
    for name, id_ in ids.items():
        write(driver.attach(id_, "block"), nested[name])
        lock_as_the_kubelet(rig, driver.target(id_))
    driver.snapshot("s", ids["array"])
    run("udevadm", "trigger", "--action=add", "--subsystem-match=block")
    assert not assembled()
    assert udev_level(driver) == "ok"

    boot(rig, group)
    assert not assembled()
    assert not list(filter(udev.OUR_DEVICE.fullmatch, mapped_devices()))
    install_rule()
    driver.start()
    for name, id_ in ids.items():
        assert driver.attach(id_, "block").read_bytes() == nested[name]
    assert not assembled()


def test_nor_are_they_in_a_volume_that_an_earlier_version_made(rig, nested):
    group, driver = rig.serve(4)
    id_ = driver.create("v", EXTENT, "block").volume_id
    write(driver.attach(id_, "block"), nested["array"])
    driver.stop()
    run("lvm", "lvchange", "--setautoactivation=y", group.name)
    driver.start()
    eventually(lambda: lvs(group.name, fields="lv_autoactivation") == [{"lv_autoactivation": ""}])
    boot(rig, group)
    assert not assembled()


def test_a_rule_that_comes_late_reaches_the_kubelet_s_loop_devices(rig):
    _, driver = rig.serve(4)
    device = driver.attach(driver.create("v", EXTENT, "block").volume_id, "block")
    run("mkfs.ext4", "-q", "-L", "tenant", device)
    remove_rule()
    lock_as_the_kubelet(rig, device)
    settle()
    assert Path("/dev/disk/by-label/tenant").exists()
    assert udev_level(driver) == "warning"
    install_rule()
    assert udev_level(driver) == "ok"
    assert not Path("/dev/disk/by-label/tenant").exists()


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
def test_the_host_s_lvm_finds_nothing_through_the_kubelet_s_loop_device(rig, nested, encrypted):
    group, driver = rig.serve(8, encrypted=encrypted)
    others = rig.directory / "another driver's"
    write(others, bytes(MIB))
    others_loop = lock_as_the_kubelet(rig, others)
    id_ = driver.create("v", EXTENT, "block").volume_id
    write(driver.attach(id_, "block"), nested["group"])
    target = rig.directory / DEVICES / "publish/v/pod"
    paths = {"staging_target_path": str(driver.staging(id_)), "target_path": str(target)}
    driver.call("NodePublishVolume", volume_id=id_, volume_capability=capability("block"), **paths)
    loop = lock_as_the_kubelet(rig, target, "v")
    eventually(lambda: size_of(loop) == 0)
    assert target.read_bytes() == nested["group"]
    run("lvm", "vgchange", "--activate=y")
    assert run("lvm", "vgs", "--noheadings", "--options=vg_name").split() == [group.name]
    assert not assembled()
    assert size_of(others_loop) == MIB
    run("losetup", "--detach", loop)
    eventually(lambda: not Path("/sys/block", Path(loop).name, "loop").exists())


def test_a_loop_device_from_before_the_driver_s_start_is_emptied_too(rig):
    _, driver = rig.serve(4)
    device = driver.attach(driver.create("v", EXTENT, "block").volume_id, "block")
    driver.stop()
    loop = lock_as_the_kubelet(rig, device)
    assert size_of(loop) == EXTENT
    driver.start()
    eventually(lambda: size_of(loop) == 0)


def test_the_host_s_lvm_does_not_wait_for_a_suspended_encrypted_volume(rig):
    group, driver = rig.serve(8, encrypted=True)
    id_ = driver.create("v", EXTENT).volume_id
    driver.stage(id_)
    driver.stop()
    dmsetup("suspend", node_of(group, id_).name)
    Path("/run/lvm/hints").unlink(missing_ok=True)
    with subprocess.Popen(["vgs", group.name]) as listing:
        try:
            eventually(lambda: listing.poll() is not None, 30)
        finally:
            dmsetup("resume", node_of(group, id_).name)
    assert listing.returncode == 0


@pytest.mark.parametrize(
    "layout", [MIRROR, THIN | {"backing": MIRROR, "size": "24Mi"}], ids=["raid1", "pool"]
)
def test_a_scsi_disk_is_pulled_and_returns_under_another_name(rig, scsi_group, layout):
    driver = rig.driver({"main": class_on(scsi_group, layout)})
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    tenant = rig.tenant(driver.attach(id_, "block"), MIB)
    for disk in scsi_group.disks:
        eventually(lambda: driver.condition(id_).message == "healthy")
        name = Path(disk.path).resolve()
        disk.pull()
        eventually(lambda: driver.condition(id_).abnormal)
        tenant.check()
        disk.plug()
        assert Path(disk.path).resolve() != name
    eventually(lambda: driver.condition(id_).message == "healthy")
    tenant.check()
    assert "has failed" in run("journalctl", "--unit=dm-event.service")
    assert not run("systemctl", "--failed", "--legend=no")
