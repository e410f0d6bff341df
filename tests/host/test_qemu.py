from tests.lab.machine import Machine, Qemu


def test_the_demo_runs_under_qemu_too():
    with Machine(Qemu()) as machine:
        output = "\n".join(machine.run(["python", "-m", "tests.lab.demo"], seconds=900))
        assert machine.status == 0, output
    assert "the total stood still" in output
