"""What Prometheus and a claim's owner learn of failed disks, repairs and scrubs."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from csi_driver import config
from csi_driver.kubernetes.reporter import claim_events
from csi_driver.work.due import open_node
from tests.lab.commands import headroom
from tests.lab.disks import disk_of, run
from tests.lab.driver import eventually
from tests.lab.rig import class_on, device_of, noise, write
from tests.pools import EXTENT, LINEAR, MIRROR, THIN

ADDRESS = "127.0.0.1:9808"


def serve(rig, classes, groups=None):
    run("ip", "link", "set", "lo", "up")
    return rig.driver(classes, options=["--metrics-address", ADDRESS], groups=groups)


def scrape():
    """A function that gives the one sample with this name and these labels, or None."""
    with urllib.request.urlopen(f"http://{ADDRESS}/metrics") as reply:
        samples = [
            s for family in text_string_to_metric_families(reply.read().decode()) for s in family.samples
        ]

    def value(name, **labels):
        found = [
            s.value for s in samples if s.name == f"headroom_{name}" and labels.items() <= s.labels.items()
        ]
        assert len(found) <= 1
        return found[0] if found else None

    return value


def scrape_when(name, **labels):
    """The first scrape in which this is above zero."""
    return eventually(lambda: (value := scrape())(name, **labels) and value)


def reasons(driver, id_):
    """Of the events that hold for the volume now."""
    (group,) = open_node(config.load(driver.config), driver.node, serving=False).groups.values()
    return [each.reason for each in claim_events.of_group(group, group.cache.require())[id_]]


def in_sync(driver, name, size, of=None):
    id_ = driver.create(name, size, "block", of=of).volume_id
    eventually(lambda: driver.condition(id_).message == "healthy")
    return id_


def test_a_failed_disk_and_its_replacement(rig):
    group, new = rig.group(12, 12), disk_of(12)
    driver = serve(rig, {"main": class_on(group, MIRROR)})
    id_ = in_sync(driver, "v", 4 * EXTENT)
    quiet = {"group_disks": 2} | dict.fromkeys(
        ("group_missing_disks", "volume_lost_legs", "disk_work_stuck", "disk_work_remaining_bytes"), 0
    )
    value = scrape()
    assert {name: value(name) for name in quiet} == quiet
    assert reasons(driver, id_) == []

    group.disks[0].fail()
    value = scrape()
    assert (value("group_disks"), value("group_missing_disks", volume_group=group.name)) == (2, 1)
    assert (value("volume_lost_legs", volume=id_), value("disk_work", action="replace")) == (1, 0)
    assert reasons(driver, id_) == ["LegLost"]

    driver.groups = {group.name: {"backgroundRate": "1Mi"}}
    driver.restart({"main": class_on(group, MIRROR)})
    headroom(driver, "replace", "missing", new.path, "--apply", "--no-wait")
    eventually(lambda: "Rebuilding" in reasons(driver, id_))
    value = scrape()
    assert (value("disk_work", action="replace"), value("disk_work", action="drain")) == (1, 0)
    assert (value("volume_lost_legs"), value("disk_work_stuck")) == (1, 0)
    assert 0 < value("disk_work_remaining_bytes") <= 5 * EXTENT
    eventually(lambda: scrape()("disk_work_remaining_bytes") < 4 * EXTENT)

    driver.groups = None
    driver.restart({"main": class_on(group, MIRROR)})
    eventually(lambda: scrape()("disk_work", action="replace") == 0)
    value = scrape()
    assert {name: value(name) for name in quiet} == quiet
    assert reasons(driver, id_) == []


def test_work_that_waits_for_an_operator_is_stuck(rig):
    group, new = rig.group(8, 2), disk_of(8)
    driver = serve(rig, {"main": class_on(group, LINEAR)})
    id_ = in_sync(driver, "v", 4 * EXTENT)
    group.disks[0].fail()
    headroom(driver, "replace", "missing", new.path, "--apply", status=1)
    value = scrape()
    assert (value("disk_work", action="replace"), value("disk_work_stuck")) == (1, 1)
    assert value("volume_lost_legs") is None
    assert reasons(driver, id_) == ["DataUnavailable"]
    headroom(driver, "replace", "missing", new.path, "--apply", "--lose", id_)
    value = scrape()
    assert (value("disk_work", action="replace"), value("disk_work_stuck")) == (0, 0)


def test_a_drain_shows_progress_within_one_volume(rig):
    group = rig.group(8)
    driver = serve(rig, {"main": class_on(group, LINEAR)}, {group.name: {"backgroundRate": "3Mi"}})
    id_ = in_sync(driver, "v", 4 * EXTENT)
    group.add_disk(8)
    headroom(driver, "drain", group.disks[0].path, "--apply", "--no-wait")
    assert reasons(driver, id_) == ["Moving"]
    remaining = set()

    def has_ended():
        value = scrape()
        remaining.add(value("disk_work_remaining_bytes"))
        assert reasons(driver, id_) in (["Moving"], [])
        return not value("disk_work", action="drain")

    eventually(has_ended)
    # It is moved, and then its old extents are wiped. The move of a large one must not look stalled.
    assert any(4 * EXTENT < each < 8 * EXTENT for each in remaining), remaining


def test_a_group_whose_disks_are_all_away(rig):
    group, elsewhere = rig.blank_group(8, 8), rig.group(8, create=False)
    driver = serve(rig, {"main": class_on(group), "other": class_on(elsewhere)}, group.listed)
    assert scrape_when("group_disks")("group_missing_disks") == 0
    for disk in group.disks:
        disk.fail()
    assert scrape()("group_missing_disks", volume_group=group.name) == 2
    driver.restart()
    assert scrape()("group_missing_disks", volume_group=group.name) == 2
    assert scrape()("group_missing_disks", volume_group=elsewhere.name) is None


def test_a_scrub_of_a_mirror_and_of_a_thin_pool(rig):
    group = rig.group(24, 24)
    classes = {
        "main": class_on(group, MIRROR),
        "thin": class_on(group, THIN | {"size": "8Mi", "backing": MIRROR}),
    }
    driver = serve(rig, classes)
    id_, thin = in_sync(driver, "v", 2 * EXTENT), in_sync(driver, "t", EXTENT, of="thin")
    value = scrape()
    assert [value("volume_scrub_end_time_seconds", volume=each) for each in (id_, thin)] == [0, 0]
    assert value("volume_scrub_progress_ratio") is None
    write(device_of(group, id_), noise(4096))
    leg = f"/dev/mapper/{group.name.replace('-', '--')}-{id_.partition('.')[0]}_rimage_1"
    write(leg, noise(4096, seed=1))

    driver.groups = {group.name: {"backgroundRate": "2Mi"}}
    driver.restart(classes)
    headroom(driver, "scrub", id_, "--no-wait")
    assert scrape_when("volume_scrub_progress_ratio", volume=id_)("volume_scrub_progress_ratio") <= 1
    value = scrape_when("volume_scrub_end_time_seconds", volume=id_)
    assert value("volume_scrub_mismatches", volume=id_) > 0
    assert value("volume_scrub_end_time_seconds", volume=thin) == 0
    assert (reasons(driver, id_), reasons(driver, thin)) == (["LegsDiffer"], [])

    driver.groups = None
    driver.restart(classes)
    headroom(driver, "scrub", thin)
    headroom(driver, "scrub", id_, "--repair", "--apply")
    value = scrape()
    assert value("volume_scrub_end_time_seconds", volume=thin) > 0
    assert [value("volume_scrub_mismatches", volume=each) for each in (id_, thin)] == [0, 0]
    assert reasons(driver, id_) == []
