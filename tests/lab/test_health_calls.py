"""CSI 1.14's health calls. test_conditions.py shows that they agree with the volume condition."""

from csi_proto import csi_pb2 as csi
from tests.lab.driver import Code, refused
from tests.lab.rig import class_on
from tests.pools import EXTENT, MIRROR


def storage(driver):
    return [(each.status, each.reason) for each in driver.call("NodeGetStorageHealth").backend_health]


def test_they_are_advertised_only_on_request(rig):
    def capabilities():
        calls = ("ControllerGetCapabilities", "NodeGetCapabilities")
        return [str(each.rpc) for call in calls for each in driver.call(call).capabilities]

    _, driver = rig.serve(4)
    plain = capabilities()
    assert "HEALTH" not in str(plain)
    driver.options.append("--advertise-health")
    driver.restart()
    assert len(capabilities()) == len(plain) + 4 == len(plain) + str(capabilities()).count("HEALTH")


def test_from_healthy_through_one_lost_disk_to_a_lost_group(rig):
    group, elsewhere = rig.group(10, 10), rig.group(4, create=False)
    driver = rig.driver({"main": class_on(group, MIRROR), "other": class_on(elsewhere)})
    ids = sorted(driver.create(name, EXTENT, "block").volume_id for name in "ab")
    assert not driver.call("NodeGetVolumeHealth", volume_id=ids[0]).volume_health.health_statuses
    assert not driver.call("ControllerListVolumeHealth").entries
    assert storage(driver) == []
    with refused(Code.NOT_FOUND):
        driver.call("ControllerGetVolumeHealth", volume_id="nothing")
    with refused(Code.INVALID_ARGUMENT):
        driver.call("NodeGetVolumeHealth")

    group.disks[0].fail()
    assert storage(driver) == [(csi.STORAGE_DEGRADED, "DiskMissing")]
    first = driver.call("ControllerListVolumeHealth", max_entries=1)
    second = driver.call("ControllerListVolumeHealth", starting_token=first.next_token)
    assert [each.volume_id for each in (*first.entries, *second.entries)] == ids

    group.disks[1].fail()
    assert storage(driver) == [(csi.STORAGE_UNREACHABLE, "GroupUnreachable")]
    (status,) = driver.call("NodeGetVolumeHealth", volume_id=ids[0]).volume_health.health_statuses
    assert (status.status, status.reason) == (csi.INACCESSIBLE, "GroupUnreachable")
    assert len(driver.call("ControllerListVolumeHealth").entries) == 2
