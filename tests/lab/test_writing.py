"""The code that writes tags, and that reads write none."""

import pytest

from csi_driver import config, writer
from csi_driver.diagnostics.figures import figures_of
from csi_driver.metadata.states import Event
from csi_driver.node.node import Node
from csi_driver.waiting import time_left
from tests.lab.rig import class_on
from tests.pools import EXTENT, THIN


def test_a_change_from_a_stale_read_is_refused(rig):
    group, driver = rig.serve(4)
    id_ = driver.create("v", EXTENT).volume_id
    driver.stop()
    node = Node(config.load(driver.config), driver.node, serving=False)
    served, stale = node.groups[group.name], node.lookup.find(id_)
    writer.update(served, stale, content="block")
    for change in (
        lambda: writer.update(served, stale, Event.DELETE),
        lambda: writer.update(served, stale, content="ext4"),
        lambda: writer.remove(served, stale),
    ):
        with pytest.raises(writer.Stale):
            change()
    record = node.lookup.find(id_).record
    assert (record.state, record.content) == ("ready", "block")


def test_without_the_loop_a_read_of_the_figures_creates_no_pool(rig):
    group = rig.group(10)
    driver = rig.driver({"main": class_on(group, THIN | {"size": "8Mi"})}, start=False)
    node = Node(config.load(driver.config), driver.node, serving=False)
    token = time_left.set(lambda: 0)
    try:
        assert figures_of(node, "main").total == 0
    finally:
        time_left.reset(token)
    assert not node.groups[group.name].cache.read().vg.volumes
    assert driver.start().figures() == (2 * EXTENT, 2 * EXTENT)
