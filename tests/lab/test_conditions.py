"""Every call, the metric, `volumes` and `check` give the same condition, and its advice works."""

import re
import subprocess
import urllib.request

import pytest

from csi_proto import csi_pb2 as csi
from tests import manual
from tests.lab.commands import as_json
from tests.lab.disks import run
from tests.lab.driver import Code, refused
from tests.lab.mishaps import await_healthy, disks_of, ext4_error, has_data, with_data
from tests.lab.rig import class_on, device_of, lv_of, write
from tests.pools import EXTENT, LINEAR, MIRROR, striped

INTERFACE = (manual.ROOT / "docs/interface.md").read_text()


def driver_on(rig, group, layout, **settings):
    run("ip", "link", "set", "lo", "up")
    classes = {"main": class_on(group, layout, **settings)}
    return rig.driver(classes, options=["--metrics-address", "127.0.0.1:9808"])


def serve(rig, *extents, layout=LINEAR):
    group = rig.group(*extents)
    return group, driver_on(rig, group, layout)


def agreed(driver, id_, level, status=None):
    """The finding of `check`, once all others are seen to say the same. The volume must be staged."""
    findings = as_json(driver, "check", status=int(level == "error") if status is None else status)
    (finding,) = (each for each in findings if each["subject"] == f"volume {id_}")
    assert finding["level"] == level
    (listed,) = (each for each in driver.call("ListVolumes").entries if each.volume.volume_id == id_)
    for condition in (
        driver.condition(id_),
        driver.stats(id_).volume_condition,
        listed.status.volume_condition,
    ):
        assert (condition.abnormal, condition.message) == (True, "{message}. {advice}".format(**finding))
    (entry,) = (each for each in driver.call("ControllerListVolumeHealth").entries if each.volume_id == id_)
    for call in ("ControllerGetVolumeHealth", "NodeGetVolumeHealth"):
        assert driver.call(call, volume_id=id_).volume_health == entry
    worst = entry.health_statuses[0]
    assert worst.status == (csi.INACCESSIBLE if level == "error" else csi.DEGRADED)
    assert finding["advice"] in worst.message
    assert all(f"`{each.reason}`" in INTERFACE for each in entry.health_statuses)
    (row,) = (each for each in as_json(driver, "volumes") if each["id"] == id_)
    assert (row["abnormal"], row["health"]) == (True, finding["message"])
    with urllib.request.urlopen("http://127.0.0.1:9808/metrics") as reply:
        assert re.search(rf'headroom_volume_abnormal{{.*"{id_}".*}} 1', reply.read().decode())
    return finding


def follow(finding, **blanks):
    for command in re.findall("`(.*?)`", finding["advice"]):
        run("sh", "-c", re.sub("SIZE|OTHER", lambda word: blanks[word[0]], command))


@pytest.mark.everywhere
def test_errors_make_ext4_read_only(rig):
    group, driver = serve(rig, 8)
    id_ = with_data(driver, "v", 2 * EXTENT)
    driver.attach(id_, flags=["errors=remount-ro"])
    ext4_error(group, id_)
    assert agreed(driver, id_, "error")["message"] == "errors have made the filesystem read-only"
    with refused(Code.FAILED_PRECONDITION, "read-only"):
        driver.publish(id_, pod="second")
    driver.detach(id_)
    write(driver.stage(id_) / "later", b"writable again")
    assert driver.condition(id_).message == "healthy"


def test_ext4_goes_on_with_errors(rig):
    group, driver = serve(rig, 8)
    id_ = with_data(driver, "v", 2 * EXTENT)
    driver.stage(id_, flags=["errors=continue"])
    ext4_error(group, id_)
    assert agreed(driver, id_, "warning")["message"] == "the filesystem has recorded errors"


@pytest.mark.parametrize("kind", ["xfs", "btrfs"])
def test_a_filesystem_stops_when_its_disk_fails_for_a_moment(rig, kind):
    group, driver = serve(rig, 80)
    id_ = with_data(driver, "v", 1, kind=kind)
    target = driver.attach(id_, kind)
    target.chmod(0o700)
    group.disks[0].fail()
    assert subprocess.run(["sync", target], capture_output=True).returncode
    group.disks[0].recover()
    assert re.search("shut down|read-only", agreed(driver, id_, "error")["message"])
    with refused(Code.FAILED_PRECONDITION, "unstaged"):
        driver.publish(id_, kind, pod="second")
    driver.unpublish(id_)
    if kind == "xfs":  # A stage alone is enough once nothing else has it.
        driver.unstage(id_)
    assert has_data(driver, id_, kind)
    write(driver.publish(id_, kind) / "later", b"writable again")
    assert driver.condition(id_).message == "healthy"


@pytest.mark.everywhere
def test_both_legs_of_a_mirror_on_one_disk(rig):
    group, driver = serve(rig, 8, 8, layout=MIRROR)
    id_ = with_data(driver, "v", EXTENT)
    driver.stage(id_)
    (first,) = disks_of(group, lv_of(group, id_).partition("/")[2] + "_rimage_0")
    (second,) = set(group.disks) - {first}
    run("lvm", "pvmove", "-i0", "--alloc=anywhere", second.path, first.path)
    finding = agreed(driver, id_, "warning")
    assert finding["message"] == f"degraded: several of 2 legs are on one disk, {first.path}"
    follow(finding, OTHER=f"{second.path} -i0")
    await_healthy(driver, id_)
    group.check_legs_apart()


@pytest.mark.parametrize(
    ("layout", "legs", "survived", "fatal"),
    [(striped("raid5", 2), 3, [0], [1]), (striped("raid10", 2), 4, [0, 2], [1])],
    ids=["raid5", "raid10"],
)
def test_degraded_becomes_partial_with_one_leg_too_many(rig, layout, legs, survived, fatal):
    group, driver = serve(rig, *[6] * legs, layout=layout)
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    driver.stage(id_, "block")
    await_healthy(driver, id_)
    disks = [disks_of(group, f"{device_of(group, id_).name}_rimage_{leg}")[0] for leg in range(legs)]
    for failing, level, word in ((survived, "warning", "degraded"), (fatal, "error", "partial")):
        for leg in failing:
            disks[leg].fail()
        assert agreed(driver, id_, level, status=1)["message"].startswith(word)


def test_a_mirror_that_was_converted_to_one_leg(rig):
    group, driver = serve(rig, 8, 8, layout=MIRROR)
    id_ = driver.create("v", EXTENT, "block").volume_id
    driver.stage(id_, "block")
    await_healthy(driver, id_)
    run("lvm", "lvconvert", "--yes", "--mirrors=0", lv_of(group, id_))
    assert "converted to fewer legs" in agreed(driver, id_, "warning")["message"]


def test_a_mirror_that_is_behind_is_synced_after_a_boot_and_an_inactive_one_is_not_called_healthy(rig):
    group, driver = rig.serve(8, 8, layout=MIRROR)
    id_ = with_data(driver, "v", EXTENT)
    group.disks[0].fail()
    write(driver.stage(id_) / "later", b"on one leg")
    rig.reboot(driver, group.disks[0].recover)
    await_healthy(driver, id_)
    rig.reboot(driver)
    assert driver.condition(id_).message.startswith("inactive")
    driver.stage(id_)
    await_healthy(driver, id_)
