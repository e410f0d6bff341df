"""Groups whose disks are gone: `forget-group`, and `ephemeral`."""

import contextlib
import json
import uuid
from pathlib import Path

import pytest

from csi_driver.lvm import roll_call
from tests.lab.commands import as_json, headroom
from tests.lab.contents import read
from tests.lab.disks import mapped_devices, run
from tests.lab.driver import Code, eventually, refused
from tests.lab.fleet import CLAIM, rename
from tests.lab.mishaps import SECRET, has_data, secrets_in_a_new_volume, with_data, with_secret
from tests.lab.rig import SECRETS, checksum, class_on, noise, write
from tests.lab.shims import shim
from tests.lab.test_blank_disks import Intake
from tests.lab.test_host import settings_of
from tests.lab.test_lvm_files import problems
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN

LATER = noise(MIB // 4, 7)


@pytest.fixture(autouse=True)
def no_wait(monkeypatch):
    monkeypatch.setattr(roll_call, "WAIT_SECONDS", 0.1)


@pytest.fixture
def boot(rig, undo):
    """A function that gives the kernel another ID, as a real boot does."""
    file, kernel_s = rig.directory / "boot_id", "/proc/sys/kernel/random/boot_id"
    file.write_text(Path(kernel_s).read_text())
    run("mount", "--bind", file, kernel_s)
    undo.callback(run, "umount", kernel_s)
    return lambda: file.write_text(f"{uuid.uuid4()}\n")


def take_out(*disks):
    """No pattern matches them, and nothing can read them."""
    for disk in disks:
        disk.fail()
        rename(disk, f"away_{disk.name}")


def put_back(*disks):
    for disk in disks:
        disk.recover()
        rename(disk, disk.name.removeprefix("away_"))


def ephemeral(rig, *extents, layout=LINEAR, environment=None, **settings):
    group = rig.blank_group(*extents)
    listed = {group.name: {"disks": [group.pattern], "ephemeral": True}}
    classes = {"main": class_on(group, layout, maxVolumes=2, **settings)}
    return group, rig.driver(classes, groups=listed, environment=environment)


@pytest.mark.parametrize("is_listed", [pytest.param(True, marks=pytest.mark.everywhere), False])
def test_a_group_that_is_gone_is_given_up_by_one_command(rig, is_listed):
    group = rig.blank_group(6) if is_listed else rig.group(6)
    classes = {"main": class_on(group, encrypted=True)}
    driver = rig.driver(classes, groups=group.listed if is_listed else None)
    driver.secrets, (disk,) = SECRETS, group.disks
    id_ = driver.create("v", EXTENT, parameters=CLAIM).volume_id
    write(driver.stage(id_) / "file", noise(MIB))
    assert "shop/orders" in headroom(driver, "disks").stdout

    def forget(*options, status=0):
        return headroom(driver, "forget-group", group.name, *options, status=status).output

    assert f"its disk {disk.path} is here" in forget("--apply", status=1)
    assert "no class has the group" in headroom(driver, "forget-group", "other", status=1).output
    disk.fail()
    assert [each["state"] for each in as_json(driver, "disks")["disks"]] == ["missing"] * is_listed
    assert f"headroom forget-group {group.name}" in problems(driver, 1)
    assert "Stop the pods" in forget("--apply", status=1)
    driver.unstage(id_)
    (lost,) = json.loads(forget("--json"))["lost"]
    assert lost["claim"] == ("orders" if Path("/etc/lvm/backup", group.name).exists() else None)
    assert id_.startswith(lost["id"])
    with refused(Code.UNAVAILABLE, "the device is gone"):
        driver.delete(id_)

    forget("--apply")
    assert "nothing to do" in forget("--apply")
    assert not [name for name in mapped_devices() if "vol_" in name]
    for _ in range(2):
        with refused(Code.NOT_FOUND):
            driver.stage(id_)
        driver.delete(id_)
        driver.restart()

    # If the disk does return, only an import brings its volumes back.
    disk.recover()
    with refused(Code.FAILED_PRECONDITION, "was given up"):
        driver.stage(id_)
    headroom(driver, "import", disk.path, "--apply")
    assert has_data(driver, id_)


def test_an_ephemeral_group_is_made_anew_only_after_a_boot_that_left_nothing(rig, boot):
    group = rig.blank_group(6, 6)
    listed = {group.name: {"disks": [group.pattern], "ephemeral": True}}
    driver = rig.driver({"main": class_on(group, MIRROR, maxVolumes=2)}, groups=listed)
    id_, figures = with_data(driver, "v", EXTENT), driver.figures()
    assert has_data(rig.reboot(driver, boot), id_)
    rig.power_off()
    contents = [Path(disk.path).read_bytes() for disk in group.disks]

    def blank(*disks):
        for disk in disks:
            run("blkdiscard", "--force", "--zeroout", disk.path)

    def obstacle():
        plan = Intake(driver).plan()
        assert not plan.due
        return plan.obstacle.message

    blank(*group.disks)
    assert "it was here before" in obstacle()
    boot()
    write(group.disks[0].path, contents[0])
    assert "a replacement must stay blank" in obstacle()
    write(group.disks[0].path, bytes(MIB))
    assert "may hold a part of it" in obstacle()
    group.disks[0].fail()
    assert "cannot be read, and may hold it" in obstacle()
    group.disks[0].recover()
    blank(group.disks[0])

    assert driver.start().figures() == (figures[0], figures[0])
    with refused(Code.NOT_FOUND):
        driver.stage(id_)
    with refused(Code.NOT_FOUND):
        driver.create("clone", EXTENT, source=id_)
    driver.delete(id_)
    assert has_data(driver, again := with_data(driver, "v", EXTENT))
    assert again != id_


def test_a_disk_that_came_too_late_for_its_ephemeral_group_can_be_imported(rig, boot):
    group, driver = ephemeral(rig, 4)
    id_, (late,) = with_data(driver, "v", EXTENT), group.disks
    rig.reboot(driver, lambda: (boot(), take_out(late), group.plug(4))).figures()
    assert "gave up" in driver.log
    put_back(late)
    headroom(driver, "import", late.path, "--apply")
    assert has_data(driver, id_)


@pytest.mark.parametrize(
    "how", ["filter", "devices file", "system ID", "damaged", "damaged filter", "renamed"]
)
def test_a_group_whose_disk_is_here_is_not_given_up(rig, boot, monkeypatch, how):
    monkeypatch.setenv("LVM_SYSTEM_DIR", str(rig.directory))
    group, driver = ephemeral(rig, 4, environment=settings_of(rig, ""))
    with_data(driver, "v", EXTENT)
    rig.power_off()
    boot()
    (old,), new = tuple(group.disks), group.plug(4)
    if "damaged" in how:  # The header of the metadata area. The label stays.
        write(old.path, bytes(512), 4096)
    if "filter" in how:
        settings_of(rig, f'devices {{ filter=["r|{old.name}$|"] }}')
    if how == "devices file":
        (rig.directory / "devices").mkdir()
        (rig.directory / "devices/system.devices").write_text("VERSION=1.1.1\n")
        settings_of(rig, "devices { use_devicesfile=1 }")
    if how == "system ID":
        run("lvm", "vgchange", "--yes", "--systemid=another", group.name)
    if how == "renamed":
        run("lvm", "vgrename", group.name, "aside")
    before = checksum(old.path), checksum(new.path)
    refusal = headroom(driver, "forget-group", group.name, "--apply", status=1).output
    assert ("system ID" if how == "system ID" else "is here") in refusal
    driver.start().figures()
    assert (checksum(old.path), checksum(new.path)) == before


@pytest.mark.parametrize("layout", [MIRROR, THIN], ids=["mirror", "thin"])
def test_a_group_that_is_made_anew_shows_no_old_bytes(rig, boot, layout):
    group, driver = ephemeral(rig, 10, 10, layout=layout, share="100%")
    with_secret(driver, "v", driver.figures()[1] // 2)
    rig.power_off()
    boot()
    for disk in group.disks:
        for at in (0, disk.size_bytes - 4 * MIB):
            write(disk.path, bytes(4 * MIB), at)
    assert any(disk.holds(SECRET) for disk in group.disks)
    assert not secrets_in_a_new_volume(driver.start())


@pytest.mark.parametrize("command", ["pvcreate", "vgcreate"])
def test_the_old_disk_returns_after_a_crash_in_making_the_group_anew(rig, boot, command):
    group, driver = ephemeral(rig, 4)
    id_, (old,) = with_data(driver, "v", EXTENT), group.disks
    rig.power_off()
    boot()
    take_out(old)
    group.plug(4)
    driver.stop()
    driver.environment = shim(
        rig, lvm=f'case "$*" in "{command} "*) $REAL "$@"; kill -KILL $PPID; exit;; esac'
    )
    with contextlib.suppress(AssertionError):  # It may die before it listens.
        driver.start()
    eventually(lambda: not driver.running)
    driver.environment = {}
    rig.reboot(driver, lambda: (boot(), put_back(old))).figures()
    headroom(driver, "import", old.path, "--apply")
    assert has_data(driver, id_)
    new = with_data(driver, "w", EXTENT)
    rig.reboot(driver, boot)
    assert has_data(driver, id_)
    assert has_data(driver, new)


def test_a_forgotten_mirror_returns_with_a_stale_leg(rig):
    group = rig.blank_group(6, 6)
    driver = rig.driver({"main": class_on(group, MIRROR)}, groups=group.listed)
    id_, (stale, fresh) = with_data(driver, "v", EXTENT), group.disks
    path = driver.stage(id_)
    stale.fail()
    write(path / "later", LATER)
    driver.unstage(id_)
    take_out(stale, fresh)
    headroom(driver, "forget-group", group.name, "--apply")
    for _ in range(2):
        group.plug(6)
    eventually(lambda: driver.figures()[1])
    new = with_data(driver, "w", EXTENT)
    rig.reboot(driver, lambda: put_back(stale, fresh))
    assert has_data(driver, new)
    headroom(driver, "import", stale.path, fresh.path, "--apply")
    assert read(driver.stage(id_) / "later") == LATER
    eventually(lambda: driver.condition(id_).message == "healthy")
    assert read(rig.reboot(driver, fresh.fail).stage(id_) / "later") == LATER
