"""The code that writes tags, and that reads write none."""

import pytest

from csi_driver import config
from csi_driver.diagnostics.overview import figures_of
from csi_driver.engine.writer import Stale
from csi_driver.metadata.states import Event
from csi_driver.waiting import time_left
from csi_driver.work.due import open_node
from csi_driver.writer import LvmWriter
from tests.lab.rig import class_on
from tests.pools import EXTENT, THIN


def test_a_change_from_a_stale_read_is_refused(rig):
    _, driver = rig.serve(4)
    id_ = driver.create("v", EXTENT).volume_id
    driver.stop()
    node = open_node(config.load(driver.config), driver.node, serving=False)
    writer, stale = LvmWriter(node), node.lookup.find(id_)
    writer.update(stale, content="block")
    for change in (
        lambda: writer.update(stale, Event.DELETE),
        lambda: writer.update(stale, content="ext4"),
        lambda: writer.remove(stale),
    ):
        with pytest.raises(Stale):
            change()
    record = node.lookup.find(id_).record
    assert (record.state, record.content) == ("ready", "block")


def test_without_the_loop_a_read_of_the_figures_creates_no_pool(rig):
    group = rig.group(10)
    driver = rig.driver({"main": class_on(group, THIN | {"size": "8Mi"})}, start=False)
    node = open_node(config.load(driver.config), driver.node, serving=False)
    token = time_left.set(lambda: 0)
    try:
        assert figures_of(node, "main").total == 0
    finally:
        time_left.reset(token)
    assert not node.groups[group.name].cache.read().vg.volumes
    assert driver.start().figures() == (2 * EXTENT, 2 * EXTENT)
