"""A node's report says that it lists every volume only when it does. Claims are called lost by that."""

from csi_driver import config
from csi_driver.kubernetes import report
from csi_driver.kubernetes.reporter.contents import collect
from csi_driver.metadata import ids
from csi_driver.work.due import open_node
from tests.lab.commands import headroom
from tests.lab.rig import class_on
from tests.pools import EXTENT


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
