from tests.lab.machine import Machine, Qemu

# Debian 12's kernel cannot freeze a filesystem twice, where the lab's usual one can.
FROZEN = "tests/lab/test_damaged_filesystems.py::test_a_snapshot_of_a_frozen_filesystem"


def test_the_demo_and_frozen_filesystems_under_qemu_too():
    tests = f"pytest -q --tb=short -p no:cacheprovider {FROZEN}"
    script = f"export HEADROOM_LAB_KERNEL=qemu; python -m tests.lab.demo && {tests}"
    with Machine(Qemu()) as machine:
        output = "\n".join(machine.run(["sh", "-c", script], seconds=2400))
        assert machine.status == 0, output
    assert "the total stood still" in output
    assert "degraded: 1 of 2 legs" in output
    assert "No write was lost" in output
    assert "2 passed" in output
