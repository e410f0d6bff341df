"""The host's /etc/lvm: its archive and backups, its devices file, and settings that hide a group."""

import contextlib
import re

import pytest

from tests.lab.commands import as_json
from tests.lab.disks import run
from tests.lab.rig import class_on
from tests.lab.test_host import settings_of
from tests.pools import EXTENT, MIRROR


@pytest.fixture
def etc(rig, monkeypatch):
    """A directory of settings on a small filesystem. LVM, the driver and `check` all use it."""
    directory = rig.directory / "etc"
    directory.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=1m", "etc", directory)
    settings_of(rig, "backup { backup=1 archive=1 }", directory)
    monkeypatch.setenv("LVM_SYSTEM_DIR", str(directory))
    return directory


def serve(rig, etc, group):
    return rig.driver({"main": class_on(group, MIRROR)}, environment={"LVM_SYSTEM_DIR": str(etc)})


def live_a_life(driver):
    total = driver.figures()[0]
    driver.delete(driver.create("v", EXTENT).volume_id)
    driver.await_available(total)
    assert total


def problems(driver, status=0):
    findings = (each for each in as_json(driver, "check", status=status) if each["level"] != "ok")
    return " ".join(f"{each['message']}. {each['advice']}" for each in findings)


def files_in(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_the_archive_does_not_grow_and_the_backup_is_current(rig, etc):
    group = rig.group(10, 10)
    group.add_foreign("theirs", 1)
    archive = files_in(etc / "archive")
    driver = serve(rig, etc, group)
    live_a_life(driver)
    backup = (etc / "backup" / group.name).read_text()
    assert f"seqno = {group.sequence()}\n" in backup
    assert files_in(etc / "archive") == archive != {}
    assert not problems(driver)


@pytest.mark.parametrize("trouble", ["read-only", "full"])
def test_a_directory_that_takes_no_backup(rig, etc, trouble):
    group = rig.group(10, 10)
    if trouble == "read-only":
        run("mount", "-o", "remount,ro", etc)
    else:
        with contextlib.suppress(OSError):
            (etc / "filler").write_bytes(bytes(1 << 20))
    driver = serve(rig, etc, group)
    live_a_life(driver)
    assert f"no current backup in {etc}/backup" in problems(driver)
    run("mount", "-o", "remount,rw,size=2m", etc)
    driver.create("w", EXTENT)
    assert not problems(driver)
    assert [path.name for path in (etc / "backup").iterdir()] == [group.name]


@pytest.mark.parametrize("used", [1, 0])
def test_the_devices_file_is_never_rewritten(rig, etc, used):
    """LVM corrects the names in one that it uses, and a newer LVM renames one that it does not."""
    group = rig.group(10, 10)
    settings_of(rig, "devices { use_devicesfile=1 }", etc)
    run("lvm", "vgimportdevices", group.name)
    file = etc / "devices/system.devices"
    file.write_text(re.sub(r"DEVNAME=\S+", "DEVNAME=/dev/old", file.read_text()) + "FROM_A_NEWER_LVM=1\n")
    settings_of(rig, f"devices {{ use_devicesfile={used} }}", etc)
    before = files_in(file.parent)
    driver = serve(rig, etc, group)
    live_a_life(driver)
    assert not problems(driver)
    assert files_in(file.parent) == before


@pytest.mark.everywhere
def test_check_names_what_hides_a_disk(rig, etc):
    group = rig.group(10, 10)
    disk, file = group.disks[1], etc / "devices/system.devices"
    driver = rig.driver({"main": class_on(group)}, start=False)
    settings_of(rig, f'devices {{ filter=["r|{disk.name}$|"] }}', etc)
    assert f"a filter in lvm.conf hides its disk {disk.path}" in problems(driver, 1)

    settings_of(rig, "devices { use_devicesfile=1 }", etc)
    run("lvm", "lvmdevices", "--adddev", group.disks[0].path)
    assert f"`lvmdevices --adddev {disk.path}`" in problems(driver, 1)
    run("lvm", "lvmdevices", "--adddev", disk.path)
    assert not problems(driver)

    file.write_text(re.sub(r"IDTYPE=\S+ IDNAME=\S+", "IDTYPE=new_kind IDNAME=id", file.read_text()))
    said = problems(driver, 1)
    assert f"lists its disk {disk.path} by an ID of type new_kind" in said
    assert "vgcreate" not in said
    for command in re.findall("`(lvmdevices --adddev.*?)`", said):
        run("lvm", *command.split(), "--yes")
    assert not problems(driver)

    file.unlink()
    disk.fail()
    assert "is missing" in problems(driver, 1)


@pytest.mark.parametrize("active", ["y", "n"])
def test_a_group_with_the_hosts_system_id(rig, etc, active):
    owner = 'global { system_id_source="lvmlocal" } local { system_id="host-1" }'
    settings_of(rig, owner, etc)
    group = rig.group(10, 10)
    run("lvm", "lvcreate", "-l1", "-Zn", f"-a{active}", group.name)
    # As in a pod, which has a name of its own.
    settings_of(rig, 'global { system_id_source="uname" }', etc)
    driver = serve(rig, etc, group)
    assert driver.figures()[1] == 0
    said = problems(driver, 1)
    assert "it has the system ID host-1" in said
    assert "/host/init" in said
    settings_of(rig, owner, etc)
    live_a_life(driver)
