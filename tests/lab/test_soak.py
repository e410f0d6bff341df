"""Many clients, mixed calls and kills. 2,800 calls with HEADROOM_THOROUGH, else 200."""

import itertools
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import grpc
import pytest

from tests.lab.disks import mapped_devices
from tests.lab.driver import Code, eventually
from tests.lab.rig import class_on, noise, write
from tests.pools import EXTENT, LINEAR, MIRROR, THIN

CLIENTS = 16
# The call at which each phase ends. The heap of a new process grows for about 1,200 calls.
KILLING, WARMING, CALLS = (800, 2000, 2800) if os.environ.get("HEADROOM_THOROUGH") else (80, 120, 200)
# On a busy host, a snapshot can wait minutes behind the other clients of its volume group.
RETRIED = (Code.UNAVAILABLE, Code.ABORTED, Code.CANCELLED, Code.DEADLINE_EXCEEDED)


class Client:
    """Takes one volume after another through a random life, and retries as an orchestrator does."""

    def __init__(self, driver, number, done):
        self.driver, self.number, self.done = driver, number, done
        self.random = random.Random(number)
        self._steps = self._lives()
        # By ID: the class and the size.
        self.holds = {}

    def run_until(self, count):
        while len(self.done) < count:
            self.done.append(next(self._steps))

    def _call(self, method, *arguments, **options):
        deadline = time.monotonic() + 900
        while True:
            try:
                return getattr(self.driver, method)(*arguments, **options)
            except grpc.RpcError as error:
                if error.code() not in RETRIED or time.monotonic() > deadline:
                    raise
                time.sleep(1)

    def _lives(self):
        for life in itertools.count():
            name, of = f"{self.number}-{life}", self.random.choice(["mirror", "linear", "thin"])
            volume = self._call("create", name, self.random.randint(1, 2) * EXTENT, of=of)
            id_, data = volume.volume_id, noise(50_000, name)
            self.holds[id_] = (of, volume.capacity_bytes)
            yield "create"
            write(self._call("stage", id_) / "file", data)
            yield "stage"
            assert (self._call("publish", id_) / "file").read_bytes() == data
            yield "publish"
            extras = [self.random.choice(["expand", "snapshot", "clone"]), "stats", "capacity", "volumes"]
            for extra in self.random.sample(extras + extras[1:], 5):
                yield from self._extra(extra, f"{name} {len(self.done)}", id_, data)
            for method in ("unpublish", "unstage"):
                self._call(method, id_)
                yield method
            yield self._delete(id_)

    def _extra(self, what, name, id_, data):
        of, size = self.holds[id_]
        if what == "expand":
            self.holds[id_] = (of, self._call("expand", id_, size + EXTENT))
        elif what == "snapshot":
            copy = self._call("snapshot", name, id_, wait=False).snapshot_id
            self.holds[copy] = (of, size)
            yield what
            what = self._delete(copy)
        elif what == "clone":
            copy = self._call("create", name, 0, of=of, source=id_, timeout=600).volume_id
            self.holds[copy] = (of, size)
            yield what
            assert (self._call("stage", copy) / "file").read_bytes() == data
            yield "stage"
            self._call("unstage", copy)
            yield "unstage"
            what = self._delete(copy)
        else:
            self._call(what, *[id_] * (what == "stats"))
        yield what

    def _delete(self, id_):
        self._call("delete", id_)
        del self.holds[id_]
        return "delete"


def footprint(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    resident_kib, threads = (int(re.search(rf"{key}:\s*(\d+)", status)[1]) for key in ("VmRSS", "Threads"))
    return {
        "resident KiB": resident_kib,
        "threads": threads,
        "descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
    }


@pytest.mark.long
def test_soak(rig, record_count):
    groups = {"mirror": rig.group(150, 110, 90, 130), "linear": rig.group(70, 90), "thin": rig.group(70)}
    layouts = {"mirror": MIRROR, "linear": LINEAR, "thin": THIN | {"size": "256Mi", "overprovision": 4}}
    driver = rig.driver({name: class_on(groups[name], layouts[name], maxVolumes=64) for name in groups})
    totals = {name: driver.figures(name)[0] for name in groups}
    done = []
    clients = [Client(driver, number, done) for number in range(CLIENTS)]

    def phase(until, kills):
        pace, killed = random.Random(until), 0
        with ThreadPoolExecutor(CLIENTS) as pool:
            runs = [pool.submit(client.run_until, until) for client in clients]
            next_kill = len(done) + pace.randint(20, 60)
            while wait(runs, 1).not_done:
                if kills and len(done) >= next_kill:
                    driver.restart()
                    killed, next_kill = killed + 1, len(done) + pace.randint(20, 60)
            for each in runs:
                each.result()
        holds = {id_: held for client in clients for id_, held in client.holds.items()}
        eventually(
            lambda: sum(len(group.volumes() - {"pool"}) for group in groups.values()) == len(holds), 600
        )
        assert {*driver.volumes(), *driver.snapshots()} == set(holds)
        for name, total in totals.items():
            granted = sum(size for of, size in holds.values() if of == name)
            assert driver.figures(name) == (total, total - granted)
            groups[name].check_legs_apart()
        assert not any("tmp_" in name for name in mapped_devices())
        print(f"the ledger is exact after {len(done)} calls")
        return killed

    record_count("soak, kills", phase(KILLING, kills=True))
    # The rest is served by one process, so that a leak can show.
    phase(WARMING, kills=False)
    warm = footprint(driver.pid)
    phase(CALLS, kills=False)
    last = footprint(driver.pid)
    record_count("soak, calls", len(done))
    # The heap grows in steps of some MiB, whenever more garbage than before awaits a collection.
    memory = warm["resident KiB"] // 5
    for key, slack in (("resident KiB", memory), ("threads", 6), ("descriptors", 6)):
        record_count(f"soak, {key} when warm", warm[key])
        record_count(f"soak, {key} at the end", last[key])
        assert last[key] <= warm[key] + slack
