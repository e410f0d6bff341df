"""Memory and GetCapacity with 1,000 active volumes, during and after a burst of calls. In the lab."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bench import calls, node
from tests.bench.active import make_group
from tests.bench.contenders import Headroom, TaggingShell
from tests.lab.rig import Rig
from tests.pools import EXTENT, LINEAR

VOLUMES = 1000


def main():
    node.use_shipped_settings()
    Path("/dev/shm").mkdir(exist_ok=True)  # For the poller's semaphores.
    with Rig() as rig, contextlib.ExitStack() as stack:
        group, other = (make_group(rig, LINEAR, name, VOLUMES + 100) for name in ("ours", "theirs"))
        ours = stack.enter_context(contextlib.closing(Headroom(group, most=VOLUMES + 90)))
        shell = stack.enter_context(contextlib.closing(TaggingShell(other, flags="-Zn -Wn")))
        ids = [ours.create(f"pvc-{number}") for number in range(VOLUMES - calls.CREATORS)]
        calls.capacity_under_load(ours, shell, each=4)
        # Activations take no lock, so each of these needs a shell while another runs.
        group.run("lvm", "vgchange", "--activate=n", group.name)

        def use(number):
            ours.create_mounted(f"mounted-{number}", EXTENT)
            ours.driver.attach(ids[number])

        with ThreadPoolExecutor(calls.CREATORS) as pool:
            list(pool.map(use, range(calls.CREATORS)))
        calls.footprint(ours.driver.pid)


if __name__ == "__main__":
    main()
