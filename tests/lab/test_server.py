"""The `headroom serve` process itself."""

import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.lab.driver import eventually
from tests.lab.rig import class_on
from tests.lab.shims import Gate, shim
from tests.pools import EXTENT


def refusal(driver):
    done = subprocess.run(["headroom", *driver.arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    return done.stderr


def test_sigterm_lets_running_calls_finish(rig):
    group, gate = rig.group(10), Gate(rig)
    group.disks[0].use_first_extent()
    driver = rig.driver({"main": class_on(group)}, start=False, environment=shim(rig, wipefs=gate.script))
    process = driver.launch()
    gate.close()
    with ThreadPoolExecutor() as pool:
        created = pool.submit(driver.create, "v", EXTENT)
        eventually(gate.reached)
        process.send_signal(signal.SIGTERM)
        eventually(lambda: "stopping on SIGTERM" in driver.log)
        gate.open()
        assert created.result().capacity_bytes == EXTENT
    assert process.wait(60) == 0
    assert not driver.socket.exists()
    assert re.search(r"CreateVolume name='v': OK in \d+\.\d+ s: vol_", driver.log)


def test_a_stale_socket_is_replaced_and_a_live_one_is_not(rig):
    _, driver = rig.serve(10)
    assert "another process is listening" in refusal(driver)
    driver.stop()
    assert driver.socket.is_socket()
    assert driver.start().call("Probe").ready.value


def test_a_second_driver_on_the_same_group_is_refused(rig):
    group, driver = rig.serve(10)
    second = rig.driver({"main": class_on(group)}, start=False)
    assert f"another Headroom process serves volume group {group.name}" in refusal(second)
    driver.stop()
    assert second.start().figures() == (10 * EXTENT, 10 * EXTENT)


def test_a_bad_configuration_changes_nothing(rig):
    group = rig.group(10, 10)
    sequence = group.sequence()
    good = class_on(group, {"type": "thin", "pool": "pool", "size": "8Mi"})
    driver = rig.driver({"good": good, "bad": class_on(group, maxVolume=3)}, start=False)
    assert f"{driver.config}: classes.bad: unknown key: 'maxVolume'; the nearest is 'maxVolumes'" in refusal(
        driver
    )
    assert group.sequence() == sequence
