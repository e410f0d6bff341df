"""What a node's report says of real volumes. Claims are placed, and called lost, by that."""

import time

import pytest

from csi_driver import config
from csi_driver.kubernetes import report
from csi_driver.kubernetes.reporter.contents import collect
from csi_driver.metadata import ids
from csi_driver.work.due import open_node
from tests.lab.commands import headroom
from tests.lab.driver import Code, refused
from tests.lab.rig import class_on
from tests.pools import EXTENT, LINEAR, THIN, layout_id


def test_a_report_is_complete_while_its_group_is_here_and_once_it_is_given_up(rig, monkeypatch):
    def reported():
        found = collect(open_node(config.load(driver.config), driver.node, serving=False), {})
        main = found.classes["main"]
        return main.complete, [each.lv_name for each in main.volumes], list(found.classless)

    group = rig.group(8)
    driver = rig.driver({"main": class_on(group), "former": class_on(group)})
    own, other = (ids.lv_name_of(driver.create(n, EXTENT, of=n).volume_id) for n in ("main", "former"))
    driver.restart({"main": class_on(group)})
    assert reported() == (True, [own], [other])
    with monkeypatch.context() as patch:
        patch.setattr(report, "MAX_LISTED", 1)
        assert reported() == (False, [own], [])

    rig.reboot(driver, group.disks[0].fail)
    assert reported() == (False, [], [])
    headroom(driver, "forget-group", group.name, "--apply")
    assert reported() == (True, [], [])


def reported_by(driver):
    return collect(open_node(config.load(driver.config), driver.node, serving=False), {}).classes


def test_a_long_report_lists_the_newest_volumes_of_any_class(rig, monkeypatch):
    group = rig.group(8)
    driver = rig.driver({"main": class_on(group), "other": class_on(group)})
    driver.create("old", EXTENT, of="main")
    # LVM keeps whole seconds.
    time.sleep(1.1)
    driver.create("new", EXTENT, of="other")
    monkeypatch.setattr(report, "MAX_LISTED", 1)
    assert [[each.name for each in found.volumes] for found in reported_by(driver).values()] == [[], ["new"]]


@pytest.mark.parametrize("layout", [LINEAR, THIN | {"size": "40Mi"}], ids=layout_id)
def test_a_clone_is_made_with_what_the_report_says_it_must_borrow_and_not_with_less(rig, layout):
    classes = {"main": class_on(rig.group(20), layout, wipe="none"), "other": class_on(rig.group(8))}
    driver = rig.driver(classes)
    source = driver.create("source", 2 * EXTENT, "block").volume_id
    found = reported_by(driver)
    loan = found["main"].loan_bytes(2 * EXTENT, found["other"])
    filler = driver.create("filler", found["main"].available - loan + EXTENT, "block").volume_id
    with refused(Code.RESOURCE_EXHAUSTED, "temporary snapshot"):
        driver.create("clone", 2 * EXTENT, "block", "other", source)
    driver.delete(filler)
    driver.create("filler", found["main"].available - loan, "block")
    assert driver.create("clone", 2 * EXTENT, "block", "other", source).capacity_bytes == 2 * EXTENT
