"""Groups that are not ours, and have our name: a tenant's inside its volume, and another node's."""

import os
import re
import shutil
import struct
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from csi_driver.lvm import hidden
from tests.lab.commands import as_json
from tests.lab.disks import LAB_DISK, disk_of, dmsetup, run, settle
from tests.lab.driver import Code, _zygote, refused
from tests.lab.mishaps import has_data, with_data
from tests.lab.rig import RECORDS, checksum, class_on, noise, write
from tests.lab.test_lvm_files import problems
from tests.pools import EXTENT, MIB

NOT_THE_LAB_DISK = f'"r|^{LAB_DISK}$|"'
HOSTS = {
    "no filter": f"global_filter=[{NOT_THE_LAB_DISK}]",
    "two filters that accept": (
        f'global_filter=[{NOT_THE_LAB_DISK}, "a|/disk[0-9]|"] filter=["r|^/dev/sr0$|", "a|.*|"] scan_lvs=1'
    ),
    "a devices file": f"global_filter=[{NOT_THE_LAB_DISK}] use_devicesfile=1",
}


@pytest.fixture
def undo(rig):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def host(rig, monkeypatch):
    """Gives the host these `devices` settings, in place of the lab's filter against loop devices."""

    def configure(devices):
        (rig.directory / "lvmlocal.conf").write_text(f"devices {{ {devices} }}")
        return {"LVM_SYSTEM_DIR": str(rig.directory)}

    shutil.copy("/etc/lvm/lvm.conf", rig.directory)
    _zygote()  # Later tests' drivers must not inherit the variable.
    monkeypatch.setenv("LVM_SYSTEM_DIR", str(rig.directory))
    return configure


def loop_on(undo, path, *options):
    loop = run("losetup", "--find", "--show", *options, path).strip()
    undo.callback(run, "losetup", "--detach", loop)
    return loop


def make_elsewhere(name, path):
    """As a machine does that sees no other disk."""
    with tempfile.TemporaryDirectory() as its_dev:
        alone = (f"--devices={path}", "--config", f'devices{{dir="{its_dev}"}}')
        run("lvm", "vgcreate", "--autobackup=n", *alone, name, path)


def seen_by_the_driver():
    return {Path(each.path).stat().st_rdev for each in hidden.accepted()}


@pytest.mark.everywhere
def test_nothing_that_a_tenant_writes_reaches_the_driver_s_lvm(rig, host, undo):
    environment = host(HOSTS["no filter"])
    group = rig.group(80)
    driver = rig.driver({"main": class_on(group, maxVolumes=9, wipe="none")}, environment=environment)
    named, copied, parted = (
        driver.attach(driver.create(name, 2 * EXTENT, "block").volume_id, "block") for name in "abc"
    )
    kinds = {"ext4": 3 * EXTENT, "btrfs": 1}
    files = [driver.stage(driver.create(k, size, k).volume_id, k) / "f" for k, size in kinds.items()]
    kubelet_s = loop_on(undo, named)
    make_elsewhere(group.name, kubelet_s)
    namesake = Path(kubelet_s).read_bytes()[:MIB]
    with Path(group.disks[0].path).open("rb") as disk:
        write(copied, disk.read(MIB))
    # A table of one partition, from the second MiB to the end.
    write(parted, struct.pack("<4xB3xII48xH", 0x8E, MIB // 512, (2 * EXTENT - MIB) // 512, 0xAA55), 446)
    write(parted, namesake, MIB)
    for file in files:
        write(file, namesake.ljust(6 * MIB, b"\0"))
    theirs = [kubelet_s, loop_on(undo, copied), loop_on(undo, parted, "--partscan") + "p1"]
    theirs += [loop_on(undo, file) for file in files]
    dmsetup("create", "stacked", "--table", f"0 {2 * EXTENT // 512} linear {kubelet_s} 0")
    undo.callback(dmsetup, "remove", "--retry", "stacked")
    settle()
    theirs += ["/dev/mapper/stacked", named, copied, parted]
    before = [checksum(path) for path in theirs]

    for number, devices in enumerate(HOSTS.values()):
        host(devices)
        if "use_devicesfile" in devices:
            (rig.directory / "devices").mkdir(exist_ok=True)
            entries = (f"IDTYPE=devname IDNAME={p} DEVNAME={p} PVID=.\n" for p in (kubelet_s, theirs[1]))
            (rig.directory / "devices/system.devices").write_text("VERSION=1.1.1\n")
            run("lvm", "lvmdevices", "--adddev", group.disks[0].path)
            with (rig.directory / "devices/system.devices").open("a") as file:
                file.writelines(entries)
        assert seen_by_the_driver().isdisjoint(Path(path).stat().st_rdev for path in theirs), devices
        id_ = driver.create(f"v{number}", EXTENT, "block").volume_id
        assert Path(target := driver.attach(id_, "block")).exists()
        assert write(target, noise(MIB)) == target.read_bytes()[:MIB]
    assert len(driver.restart().volumes()) == 8
    assert [checksum(path) for path in theirs] == before


def test_an_administrator_s_loop_devices_are_disks(rig, host, undo):
    environment = host(HOSTS["no filter"])
    files = [rig.directory / name for name in ("one", "two")]
    for file in files:
        file.touch()
        os.truncate(file, 2 * EXTENT + MIB)
    group = rig.group(create=False)
    run("lvm", "vgcreate", group.name, loop_on(undo, files[0]))
    driver = rig.driver({"main": class_on(group, wipe="none")}, environment=environment)
    driver.create("v", EXTENT)
    run("lvm", "vgextend", group.name, loop_on(undo, files[1]))
    id_ = driver.create("w", 3 * EXTENT, "block").volume_id
    write(driver.attach(id_, "block"), noise(3 * EXTENT))
    assert noise(3 * EXTENT)[-MIB:] in files[0].read_bytes() + files[1].read_bytes()


@pytest.mark.everywhere
def test_another_node_s_group_of_the_same_name(rig):
    theirs, other = rig.serve(4, 4)
    stranger = with_data(other, "theirs", EXTENT)
    other.stop()
    record = RECORDS / f"{theirs.name}.json"

    def move_on():
        for disk in theirs.disks:
            disk.fail()
        record.unlink(missing_ok=True)
        run("lvm", "vgcreate", theirs.name, resident.path)

    resident, driver = disk_of(8), rig.driver({"main": class_on(theirs)}, start=False)
    rig.reboot(driver, move_on)
    ids = [with_data(driver, "first", EXTENT)]
    for disk in theirs.disks:
        disk.replug()
    before = [checksum(disk.path) for disk in theirs.disks]

    ids.append(with_data(driver, "second", EXTENT))
    driver.restart()
    assert has_data(driver, ids[0])
    rig.reboot(driver)
    assert all(has_data(driver, id_) for id_ in ids)
    assert set(driver.volumes()) == set(ids)
    assert driver.figures() == (8 * EXTENT, 6 * EXTENT)
    assert "ignores another group of this name" in problems(driver)
    assert [each["path"] for each in as_json(driver, "disks")["disks"]] == [resident.path]

    # Alone, it does not take the place of ours.
    rig.reboot(driver, resident.fail)
    with refused(Code.FAILED_PRECONDITION, "the one that this node served"):
        driver.stage(stranger)
    resident.recover()
    assert has_data(driver, ids[0])

    rig.reboot(driver, record.unlink)
    with refused(Code.FAILED_PRECONDITION, "several volume groups are named", resident.path) as caught:
        driver.stage(ids[0])
    assert [checksum(disk.path) for disk in theirs.disks] == before
    uuid = re.search(r"(\S+) on \S+, /dev", caught.value.details())[1]
    run("lvm", "vgrename", uuid, "renamed")
    assert has_data(driver, ids[0])


def test_a_namesake_s_disk_can_be_given_to_our_group(rig):
    group, driver = rig.serve(4)
    disk = disk_of(4)
    make_elsewhere(group.name, disk.path)
    driver.create("v", EXTENT)
    run("wipefs", "--all", disk.path)
    run("lvm", "vgextend", group.name, disk.path)
    assert driver.figures() == (8 * EXTENT, 7 * EXTENT)
