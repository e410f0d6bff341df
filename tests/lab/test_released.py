"""What the last released version makes of today's volumes. `make clients` unpacks its source."""

from csi_driver import VERSION
from tests.lab.driver import Code, refused
from tests.lab.rig import checksum, class_on, device_of
from tests.lab.setting import CACHE
from tests.lab.test_formats import restore_encrypted


def test_the_released_version_refuses_format_2(rig):
    group, used, blank = restore_encrypted()
    before = [checksum(device_of(group, each)) for each in (used, blank)]
    driver = rig.driver({"linear": class_on(group)}, start=False)
    driver.environment = {"PYTHONPATH": str(CACHE / "released-source")}
    driver.launch()
    assert driver.call("GetPluginInfo").vendor_version != VERSION
    for id_ in (used, blank):
        for call in (driver.stage, driver.delete):
            with refused(Code.FAILED_PRECONDITION, "format 2"):
                call(id_)
    assert [checksum(device_of(group, each)) for each in (used, blank)] == before
