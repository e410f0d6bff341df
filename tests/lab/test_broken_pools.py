"""Deleting from a thin pool that lacks a disk, or has failed."""

import grpc
import pytest

from tests.lab.commands import headroom
from tests.lab.disks import disk_of, lvs
from tests.lab.driver import eventually
from tests.lab.mishaps import await_healthy, disks_of, has_data, with_data
from tests.lab.rig import class_on, noise, write
from tests.lab.shims import Gate, shim
from tests.pools import EXTENT, MIB, MIRROR, THIN


def used_percent(group):
    """None while the pool does not run."""
    percent = lvs(f"{group.name}/pool", fields="data_percent")[0]["data_percent"]
    return float(percent) if percent else None


def pool_and_volumes(rig):
    """The pool lies on both disks. Also returns its figures from before the doomed volumes were made."""
    group = rig.group(16, 16)
    driver = rig.driver({"main": class_on(group, THIN, share="100%")})
    kept = with_data(driver, "kept", 2 * EXTENT)
    before = driver.figures(), used_percent(group)
    return group, driver, kept, [with_data(driver, name, 2 * EXTENT) for name in ("one", "two")], before


@pytest.mark.long
@pytest.mark.parametrize(("part", "reboots"), [("pool_tdata", False), ("pool_tmeta", True)])
def test_deleted_volumes_give_their_blocks_back_when_the_disk_returns(rig, part, reboots):
    group, driver, kept, doomed, before = pool_and_volumes(rig)
    disk = disks_of(group, part)[0]
    if reboots:
        rig.reboot(driver, disk.fail)
    else:
        disk.fail()
    for id_ in doomed:
        driver.delete(id_)
    assert set(driver.volumes()) == {kept}
    disk.recover()
    eventually(lambda: (driver.figures(), used_percent(group)) == before)
    assert has_data(driver, kept)


@pytest.mark.long
def test_deleted_volumes_give_their_blocks_back_when_a_failed_pool_runs_again(rig):
    group, driver, kept, doomed, before = pool_and_volumes(rig)
    raw = driver.create("raw", EXTENT, "block").volume_id
    device, disk = driver.stage(raw, "block") / "headroom-device", disks_of(group, "pool_tmeta")[0]
    disk.fail()
    with pytest.raises(OSError, match="Input/output error"):
        write(device, noise(MIB))
    driver.unstage(raw)
    driver.delete(raw)
    disk.recover()
    eventually(lambda: "taking the disk" in driver.log)
    for id_ in doomed:
        driver.delete(id_)
    rig.reboot(driver)
    eventually(lambda: (driver.figures(), used_percent(group)) == before)
    assert has_data(driver, kept)


@pytest.mark.long
def test_deleted_volumes_go_with_a_pool_that_is_given_up(rig):
    group, driver, kept, doomed, ((total, _), _) = pool_and_volumes(rig)
    disks_of(group, "pool_tmeta")[0].fail()
    for id_ in doomed:
        driver.delete(id_)
    headroom(driver, "replace", "missing", disk_of(16).path, "--lose", kept, "--apply")
    eventually(lambda: driver.figures() == (total, total))
    assert has_data(driver, with_data(driver, "new", 2 * EXTENT))


@pytest.mark.long
def test_a_copy_out_of_the_pool_does_not_hold_up_a_replacement(rig):
    group, other = rig.group(16, 16), rig.group(16)
    classes = {"main": class_on(group, THIN, share="100%"), "plain": class_on(other)}
    driver = rig.driver(classes, groups={other.name: {"backgroundRate": "1Mi"}})
    source = driver.create("source", 8 * EXTENT, "block").volume_id
    total, _ = driver.figures("main")
    write(driver.stage(source, "block") / "headroom-device", noise(8 * EXTENT))
    driver.unstage(source)
    with pytest.raises(grpc.RpcError):
        driver.create("clone", 8 * EXTENT, "block", of="plain", source=source, timeout=3)
    eventually(lambda: any(name.startswith("tmp_") for name in group.volumes()))
    rig.reboot(driver, disks_of(group, "pool_tmeta")[0].fail)
    headroom(driver, "replace", "missing", disk_of(16).path, "--lose", source, "--apply", "--no-wait")
    eventually(lambda: driver.figures("main") == (total, total))


@pytest.mark.long
def test_a_half_built_snapshot_does_not_hold_up_the_disk_s_return(rig):
    group, gate = rig.group(24, 24), Gate(rig)
    environment = shim(rig, lvm=f'case "$*" in lvchange*state=ready*snap*) {gate.script};; esac')
    classes = {"main": class_on(group, THIN, share="50%"), "safe": class_on(group, MIRROR)}
    driver = rig.driver(classes, environment=environment)
    kept = with_data(driver, "kept", 2 * EXTENT)
    mirror, doomed = (with_data(driver, name, EXTENT, of="safe") for name in ("mirror", "doomed"))
    disk = disks_of(group, "pool_tmeta")[0]
    gate.close()
    with pytest.raises(grpc.RpcError):
        driver.snapshot("s", kept, timeout=4)
    eventually(gate.reached)
    rig.reboot(driver, lambda: (gate.open(), disk.fail()))
    driver.stage(mirror)
    driver.delete(doomed)
    disk.recover()
    await_healthy(driver, mirror)
    assert has_data(driver, mirror)
    assert has_data(driver, kept)
