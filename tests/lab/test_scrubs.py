"""`headroom scrub`, `scrubEvery` and `backgroundRate`."""

import re

import pytest

from tests.lab.commands import as_json, headroom
from tests.lab.disks import lvs, run
from tests.lab.driver import eventually
from tests.lab.mishaps import await_healthy, raid_legs, with_secret
from tests.lab.rig import class_on, lv_of, noise, write
from tests.lab.upkeep import RAID_LAYOUTS, Busy, await_no_order, group_tags
from tests.pools import EXTENT, MIB, MIRROR


def damage(group, part):
    """Change a sector in the middle of the last extent of its second leg, behind the kernel's back."""
    (row,) = lvs("--all", f"{group.name}/{part}_rimage_1", fields="seg_pe_ranges")
    path, last = re.fullmatch(r"(.*):\d+-(\d+)", row["seg_pe_ranges"]).groups()
    write(path, b"rot!" * 128, MIB + int(last) * EXTENT + EXTENT // 2)


def scrubbed(group, id_):
    return re.search(r"headroom.scrubbed=(\d+):(\d+)", lvs(lv_of(group, id_), fields="lv_tags")[0]["lv_tags"])


def rates(group):
    rows = lvs(
        group.name, "--select=segtype=~^raid", fields="lv_name,raid_max_recovery_rate,raid_sync_action"
    )
    return {
        row["lv_name"]: (row["raid_sync_action"], int(row["raid_max_recovery_rate"] or 0)) for row in rows
    }


@pytest.mark.long
@pytest.mark.parametrize(("layout", "legs"), RAID_LAYOUTS.values(), ids=RAID_LAYOUTS)
def test_a_scrub_finds_legs_that_differ_on_every_layout(rig, layout, legs):
    group, driver = rig.serve(*[8] * legs, layout=layout)
    sound, rotten = (with_secret(driver, name, EXTENT) for name in "ab")
    damage(group, rotten.partition(".")[0])
    results = as_json(driver, "scrub", status=1)
    assert {each["volume"]: each["state"] for each in results} == {sound: "equal", rotten: "differ"}

    # The result outlasts the kernel's own count.
    rig.reboot(driver)
    assert not driver.condition(sound).abnormal
    assert "a scrub found that its legs differ" in driver.condition(rotten).message
    sequence = group.sequence()
    assert "cannot know which is right" in headroom(driver, "scrub", rotten, "--repair").stdout
    assert group.sequence() == sequence
    driver.stop()
    assert "its legs are equal" in headroom(driver, "scrub", rotten, "--repair", "--apply").stdout
    assert driver.start().condition(rotten).message == "healthy"


@pytest.mark.long
def test_a_thin_volume_is_scrubbed_with_its_pool_and_a_degraded_one_is_not(rig):
    node = Busy(rig)
    damage(node.group, "pool_tdata")
    assert [each["volume"] for each in as_json(node.driver, "scrub", node.thin, status=1)] == ["pool"]
    assert "its legs differ" in node.driver.condition(node.thin).message
    assert "is no volume" in headroom(node.driver, "scrub", "a typo", status=1).output
    node.disk.fail()
    assert {each["state"] for each in as_json(node.driver, "scrub", status=1)} == {"unchecked"}


@pytest.mark.long
def test_a_scrub_that_is_cut_off_starts_again(rig):
    group, driver = rig.serve(8, 8, layout=MIRROR)
    id_ = with_secret(driver, "v", EXTENT)
    damage(group, id_.partition(".")[0])
    driver.groups = {group.name: {"scrubEvery": "1s", "backgroundRate": "1Mi"}}
    driver.restart({"main": class_on(group, MIRROR)})
    eventually(lambda: [action for action, _ in rates(group).values()] == ["check"])
    assert not scrubbed(group, id_)
    rig.reboot(driver)
    eventually(lambda: [action for action, _ in rates(group).values()] == ["check"])
    # Nothing in LVM's metadata shows this.
    run("lvm", "lvchange", "--refresh", lv_of(group, id_))
    eventually(lambda: [action for action, _ in rates(group).values()] == ["check"])
    assert not scrubbed(group, id_)
    assert int(eventually(lambda: scrubbed(group, id_))[2]) > 0


@pytest.mark.long
def test_syncs_take_turns_within_the_rate_and_go_free_without_it(rig):
    group = rig.group(40, 40, noisy=True)
    classes = {"main": class_on(group, MIRROR)}
    driver = rig.driver(classes, groups={group.name: {"backgroundRate": "1Mi"}})
    ids = [driver.create(name, 10 * EXTENT).volume_id for name in "abc"]

    def granted():
        syncing = [rate for action, rate in rates(group).values() if action != "idle"]
        assert all(syncing)
        assert sum(syncing) <= 1024
        return sorted(syncing)

    eventually(lambda: granted() == [1, 1, 960])
    # A wipe gets half.
    driver.delete(ids.pop())
    eventually(lambda: granted() == [1, 1, 480])

    driver.groups = None
    driver.restart(classes)
    await_healthy(driver, *ids)
    eventually(lambda: "headroom.paced" not in group_tags(group))
    assert [rate for _, rate in rates(group).values()] == [0] * len(rates(group))


@pytest.mark.long
def test_a_scrub_reaches_the_end_of_a_mirror_that_grew_while_a_leg_caught_up(rig):
    group, driver = rig.serve(8, 8, layout=MIRROR)
    id_, disk = driver.create("v", 2 * EXTENT, "block").volume_id, group.disks[0]
    await_healthy(driver, id_)
    device = driver.stage(id_, "block") / "headroom-device"
    run("lvm", "lvchange", "--minrecoveryrate=1m", "--maxrecoveryrate=1m", lv_of(group, id_))
    disk.fail()
    write(device, noise(2 * EXTENT))
    disk.recover()
    eventually(lambda: set(raid_legs().values()) & {"aA", "Aa"})
    driver.expand(id_, 3 * EXTENT)
    await_healthy(driver, id_)
    await_no_order(group)
    damage(group, id_.partition(".")[0])
    assert [each["state"] for each in as_json(driver, "scrub", status=1)] == ["differ"]
