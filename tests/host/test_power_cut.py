"""The whole guest is killed at work, and booted again on the same disks."""

import os
import random
import threading

from tests.lab.machine import Machine

CUTS = 20 if os.environ.get("HEADROOM_THOROUGH") else 3


def test_nothing_acknowledged_is_lost(tmp_path):
    journal, pace = tmp_path / "journal", random.Random(0)
    journal.touch()
    with Machine() as machine:
        for boot in range(CUTS + 1):
            command = ["python", "-m", "tests.lab.power_cut", str(journal), str(boot)]
            output, promises = [], []
            for line in machine.run(command + ["last"] * (boot == CUTS), seconds=900):
                output.append(line)
                if line.startswith("{") and line.endswith("}"):
                    promises.append(line)
                elif line == "checked" and boot < CUTS:
                    threading.Timer(pace.uniform(10, 25), machine.cut_power).start()
            assert "checked" in output, "\n".join(output)
            assert machine.status == (0 if boot == CUTS else None), "\n".join(output)
            with journal.open("a") as file:
                file.writelines(f"{line}\n" for line in promises)
    text = journal.read_text()
    counts = {what: text.count(f'"{what}"') for what in ("created", "wrote", "snapshot taken", "deleting")}
    print(f"{CUTS} power cuts, with these acknowledged: {counts}")
    assert all(counts.values())
