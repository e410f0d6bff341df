"""The kept view of a group says what a new report would, and the shell keeps nobody out."""

import os
import random
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from csi_driver.host import mapper
from csi_driver.lvm.cache import view
from csi_driver.lvm.cache.view import View
from csi_driver.lvm.changes import commands, syncs
from csi_driver.lvm.report import read_group
from tests.lab.disks import dmsetup, run, settle
from tests.lab.driver import eventually
from tests.lab.mishaps import no_disk_taken_back
from tests.lab.rig import class_on, device_of, noise, write
from tests.lab.shims import shim
from tests.lab.test_host import settings_of
from tests.pools import EXTENT, MIRROR, THIN


def on_disk(vg):
    """Without what only the kernel knows, and the order of a volume's hidden extents."""

    def plain(lv):
        unknown = {"active": None, "sync_percent": None, "health": "", "inner_runs": set(lv.inner_runs)}
        return replace(lv, **unknown, data_percent=lv.data_percent if lv.is_thin_pool else None)

    return replace(vg, volumes={name: plain(lv) for name, lv in vg.volumes.items()})


@pytest.fixture
def reports(monkeypatch):
    # LVM makes this when it first needs it, and a change to its directory calls for a new report.
    Path("/etc/lvm/archive").mkdir(exist_ok=True)
    asked = []
    monkeypatch.setattr(view, "read_group", lambda *given: asked.append(given) or read_group(*given))
    return asked


@pytest.mark.everywhere
def test_the_view_equals_a_report_after_each_change(rig, reports):
    # So small a metadata area that its text soon wraps around.
    group = rig.group(30, 30, 30, options=["--metadatasize=32k", "--dataalignment=4k"])
    view, dice, names = View(group.name), random.Random(1), []
    view.read()
    for number in range(30):
        lv = f"{group.name}/{dice.choice(names)}" if names else None
        match dice.choice(["create"] * (len(names) < 6) + ["extend", "tag", "rename", "remove"] * bool(lv)):
            case "create":
                names.append(f"lv-{number}")
                group.add_foreign(names[-1], 2, f"--stripes={dice.randint(1, 2)}", "--addtag=a=b#c")
            case "extend":
                run("lvm", "lvextend", "-l+2", lv)
            case "tag":
                run("lvm", "lvchange", f"--addtag=t{number}", "--deltag=a=b#c", lv)
            case "rename":
                names[names.index(lv.partition("/")[2])] = f"new-{number}"
                run("lvm", "lvrename", lv, f"new-{number}")
            case "remove":
                names.remove(lv.partition("/")[2])
                run("lvm", "lvremove", "--yes", lv)
        assert on_disk(view.read()) == on_disk(read_group(group.name))
    assert len(reports) == 1
    for change in (
        ["lvcreate", "-y", "-an", "-Zn", "-l1", "-n", "plain", group.name],
        ["vgchange", "--addtag=tag", group.name],
        ["pvchange", "-xn", group.disks[0].path],
        ["lvcreate", "-y", "-an", "-Zn", "-l1", "-m1", "-n", "mirror", group.name],
        ["lvchange", "--addtag=tag", f"{group.name}/mirror"],
        ["lvchange", "--permission=r", f"{group.name}/plain"],
        ["lvremove", "--yes", f"{group.name}/mirror"],
    ):
        run("lvm", *change)
        assert on_disk(view.read()) == on_disk(read_group(group.name))


@pytest.mark.everywhere
def test_raid_and_thin_volumes_come_and_go_without_a_report(rig, reports):
    group = rig.group(*[20] * 5)
    name, view = group.name, View(group.name)
    run("lvm", "lvcreate", "--type=thin-pool", "-l4", "-n", "pool", name)
    run("lvm", "lvcreate", "-V4m", "--thinpool=pool", "-n", "first", name)
    view.read()

    def check(*changes):
        for change in changes:
            run("lvm", *change.split(), "--yes")
            assert on_disk(view.read()) == on_disk(read_group(name)), change

    check(
        f"lvcreate -an -Zn -l1 -m1 --addtag=a --minrecoveryrate=4k --maxrecoveryrate=1m -n mirror {name}",
        f"lvcreate -an -Zn -l2 --type=raid5 -i2 -n five {name}",
        f"lvcreate -an -Zn -l3 --type=raid6 -i3 -n six {name}",
        f"lvcreate -an -Zn -l2 --type=raid10 -i2 -n ten {name}",
        f"lvcreate -Zn -l1 -m1 --nosync -n unsynced {name}",
        f"lvchange --addtag=b {name}/mirror",
        f"lvremove {name}/five {name}/six",
        f"lvcreate -V8m --thinpool=pool --addtag=a -n thin {name}",
        f"lvcreate --snapshot -n copy {name}/thin",
        f"lvextend -L12m {name}/copy",
        f"lvremove {name}/thin",
        f"lvrename {name}/ten renamed",
    )
    syncs.unmark(view.read(), "unsynced")
    assert on_disk(view.read()) == on_disk(read_group(name))
    assert not view.read().volumes["unsynced"].skips_sync
    assert len(reports) == 1
    check(
        f"lvextend -l+1 {name}/mirror",
        f"lvchange --maxrecoveryrate=2m {name}/mirror",
        f"lvchange --zero=n {name}/pool",
        f"lvextend -l+1 {name}/pool",
        f"lvremove {name}/mirror",
    )


def test_asking_runs_no_program_and_still_sees_every_change(rig):
    group, pooled, seen = rig.group(10, 10), rig.group(12), rig.directory / "seen"
    classes = {"main": class_on(group), "thin": class_on(pooled, THIN | {"size": "16Mi", "threshold": 50})}
    # LVM would make it at the administrator's first change, and a new name there is read as new settings.
    Path("/etc/lvm/archive").mkdir(exist_ok=True)
    driver = rig.driver(classes, environment=shim(rig, lvm=f'echo "$1" >>{seen}'))
    device = device_of(pooled, driver.create("v", 3 * EXTENT, "block", of="thin").volume_id)
    assert (driver.figures(), driver.figures("thin")[1]) == ((20 * EXTENT, 20 * EXTENT), EXTENT)
    seen.write_text("")
    group.add_foreign("theirs", 3)
    assert driver.figures() == (17 * EXTENT, 17 * EXTENT)
    write(device, noise(3 * EXTENT))
    assert driver.figures("thin")[1] == 0
    assert not seen.read_text()

    disk = group.add_disk(5)
    assert driver.figures() == (22 * EXTENT, 22 * EXTENT)
    # The shell that was there has never seen the new disk.
    driver.create("w", 21 * EXTENT)
    disk.fail()
    assert driver.figures()[1] == 0
    disk.recover()
    assert driver.figures() == (22 * EXTENT, EXTENT)


def test_a_mirror_s_stats_and_health_run_no_program_and_show_a_dropped_leg(rig):
    group, seen = rig.group(8, 8), rig.directory / "seen"
    note = f'echo "$1" >>{seen}'
    driver = rig.driver({"main": class_on(group, MIRROR)}, environment=shim(rig, lvm=note, dmsetup=note))
    id_ = driver.create("v", EXTENT).volume_id
    root = driver.stage(id_)
    eventually(lambda: driver.stats(id_).volume_condition.message == "healthy")
    # The driver reads no disk meanwhile, so only the kernel knows of the failure.
    held = no_disk_taken_back()
    os.kill(driver.pid, signal.SIGSTOP)
    group.disks[1].fail()
    write(root / "file", b"on one leg")
    group.disks[1].recover()
    seen.write_text("")
    os.kill(driver.pid, signal.SIGCONT)
    assert "dropped out" in driver.stats(id_).volume_condition.message
    for method in ("NodeGetVolumeHealth", "ControllerGetVolumeHealth"):
        assert driver.call(method, volume_id=id_).volume_health.health_statuses
    assert not seen.read_text()
    held.close()


@pytest.mark.everywhere
@pytest.mark.parametrize("times_before", [0, 1])
def test_a_shell_sees_a_volume_that_another_process_has_activated(rig, times_before):
    group = rig.group(10)
    run("lvm", "lvcreate", "--name=aaa", "--extents=1", "--zero=n", group.name)
    run("lvm", "lvcreate", "--name=zzz", "--extents=1", "--activate=n", "--zero=n", group.name)
    lv = read_group(group.name).volumes["zzz"]
    for _ in range(times_before):
        run("lvm", "lvchange", "--activate=y", lv.full_name)
        commands.retag(lv, set(), {"early"})
        run("lvm", "lvchange", "--activate=n", lv.full_name)
    commands.retag(lv, set(), {"late"})
    run("lvm", "lvchange", "--activate=y", lv.full_name)
    commands.remove(lv)
    assert mapper.by_name(lv.device_name) is None


def test_an_idle_shell_holds_no_lock_and_no_disk(rig):
    group, driver = rig.serve(10, 10, wipe="none")
    driver.delete(driver.create("v", EXTENT).volume_id)
    impatient = ["--config", "global{wait_for_locks=0}"]
    run("lvm", "vgreduce", *impatient, group.name, group.disks[1].path)
    run("lvm", "pvremove", *impatient, group.disks[1].path)
    settle()
    dmsetup("remove", group.disks[1].name)
    assert driver.create("w", 10 * EXTENT).capacity_bytes == 10 * EXTENT


@pytest.mark.everywhere
def test_the_hosts_devices_file_applies_at_once(rig):
    group = rig.group(10, 10)
    environment = settings_of(rig, "devices { use_devicesfile=1 }")
    prefix = ["env", *(f"{key}={value}" for key, value in environment.items()), "lvm"]
    (rig.directory / "devices").mkdir()
    run(*prefix, "vgimportdevices", group.name)
    driver = rig.driver({"main": class_on(group)}, environment=environment)
    driver.create("v", EXTENT)
    run(*prefix, "lvmdevices", "--yes", "--deldev", group.disks[1].path)
    assert driver.figures() == (20 * EXTENT, 0)
    run(*prefix, "lvmdevices", "--yes", "--adddev", group.disks[1].path)
    assert driver.create("w", 19 * EXTENT).capacity_bytes == 19 * EXTENT
