"""What is stuck holds up nothing else."""

from concurrent.futures import ThreadPoolExecutor

from csi_driver.node.locks import MAX_WAITERS
from csi_driver.rpc.calls import MAX_CALLS
from csi_proto import csi_pb2 as csi
from tests.lab.disks import lvs, run
from tests.lab.driver import Code, capability, eventually, refused
from tests.lab.rig import class_on, device_of, lv_of, write
from tests.lab.shims import Gate, shim
from tests.pools import EXTENT

IMPATIENT = ["--command-timeout", "15"]


def whole_life(driver, of=None):
    id_ = driver.create("meanwhile", EXTENT, of=of).volume_id
    (driver.attach(id_) / "file").touch()
    driver.detach(id_)
    driver.delete(id_)


def test_a_stuck_mkfs(rig):
    gate = Gate(rig)
    environment = shim(rig, **{"mkfs.btrfs": gate.script})
    driver = rig.driver({"main": class_on(rig.group(70))}, environment=environment, options=IMPATIENT)
    id_ = driver.create("v", 1, "btrfs").volume_id
    gate.close()
    with ThreadPoolExecutor() as pool:
        staged = pool.submit(driver.stage, id_, "btrfs")
        eventually(gate.reached)
        with refused(Code.ABORTED, "another call"):
            driver.delete(id_)
        assert driver.call("Probe").ready.value
        whole_life(driver)
        with refused(Code.UNAVAILABLE, "mkfs.btrfs did not end within 15 s"):
            staged.result()
    gate.open()
    (driver.stage(id_, "btrfs") / "file").touch()


def test_a_hung_disk(rig):
    stuck, healthy = rig.group(10), rig.group(10)
    driver = rig.driver({"healthy": class_on(healthy), "stuck": class_on(stuck)}, options=IMPATIENT)
    id_ = driver.create("v", EXTENT, of="stuck").volume_id
    stuck.disks[0].hang()
    try:
        with ThreadPoolExecutor() as pool:
            staged = pool.submit(driver.stage, id_)
            assert driver.call("Probe").ready.value
            whole_life(driver, of="healthy")
            driver.await_available(10 * EXTENT, of="healthy")
            with refused(Code.UNAVAILABLE, "lvm"):
                staged.result()
        assert driver.figures("stuck") == (10 * EXTENT, 0)
        whole_life(driver, of="healthy")
    finally:
        stuck.disks[0].recover()
    driver.await_available(9 * EXTENT, of="stuck")
    driver.stage(id_)


def test_the_queue_for_a_group_is_bounded(rig):
    stuck, healthy, gate = rig.group(10), rig.group(10), Gate(rig)
    environment = shim(rig, lvm=f'case "$*" in lvcreate*{stuck.name}*) {gate.script} ;; esac')
    driver = rig.driver({"stuck": class_on(stuck), "healthy": class_on(healthy)}, environment=environment)
    gate.close()

    def start(index):
        request = csi.CreateVolumeRequest(name=f"v{index}", volume_capabilities=[capability()])
        request.capacity_range.required_bytes = 1
        return driver.methods["CreateVolume"].future(request, timeout=300)

    first = start("first")
    eventually(gate.reached)
    calls = [start(index) for index in range(MAX_CALLS + 60)]
    eventually(lambda: sum(not call.done() for call in calls) == MAX_WAITERS)
    assert {call.code() for call in calls if call.done()} <= {Code.ABORTED, Code.UNAVAILABLE}
    assert driver.call("Probe").ready.value
    whole_life(driver, of="healthy")

    # Calls whose callers have gone do not run later.
    for call in calls:
        call.cancel()
    eventually(lambda: driver.log.count("is busy with other calls") == MAX_WAITERS)
    gate.open()
    assert set(driver.volumes()) <= {first.result().volume.volume_id}


def test_a_volume_that_a_killed_lvm_left_suspended(rig):
    group, driver = rig.serve(10)
    id_ = driver.create("v", EXTENT).volume_id
    target = driver.attach(id_)
    driver.stop()
    run("dmsetup", "suspend", device_of(group, id_))
    driver.start()
    eventually(lambda: not lvs(lv_of(group, id_), fields="lv_suspended")[0]["lv_suspended"])
    write(target / "file", b"goes on")
