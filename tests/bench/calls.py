"""Controller calls beside the peers', interleaved, on loop devices and without device-mapper. Needs root."""

import argparse
import contextlib
import itertools
import multiprocessing
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bench import chart
from tests.bench.contenders import Headroom, Lvmd, MetalStack, Shell, TaggingShell
from tests.bench.loops import loop_group

OURS = "Headroom"
SHIPPED = ("TopoLVM lvmd", "metal-stack's commands")
TUNED = tuple(f"{name}, use_aio=0" for name in SHIPPED)
# The class of each, and whether its LVM has asynchronous I/O on, as LVM ships.
CONTENDERS = {
    OURS: (Headroom, True),
    "warm shell, with Headroom's tags": (TaggingShell, False),
    "warm shell, no tags": (Shell, False),
    SHIPPED[0]: (Lvmd, True),
    SHIPPED[1]: (MetalStack, True),
    TUNED[0]: (Lvmd, False),
    TUNED[1]: (MetalStack, False),
}
CALLS = ("create", "delete", "capacity")
CREATORS = 16
IDLE_SECONDS = 60
_names = (f"pvc-{number:032x}" for number in itertools.count())


def timed(samples, work, *arguments):
    started = time.perf_counter()
    result = work(*arguments)
    samples.append((time.perf_counter() - started) * 1000)
    return result


def p99(samples):
    return sorted(samples)[-(-len(samples) * 99 // 100) - 1]


def fill(group, contender, count):
    """The peers' volumes come from a shell, which is quicker. They lack only the peers' tags."""
    maker = contender if isinstance(contender, Headroom | Shell) else Shell(group)
    for _ in range(count):
        maker.create(next(_names), *["--autobackup=n"] * isinstance(maker, Shell))
    if maker is not contender:
        maker.close()
    # LVM reads its whole archive at each change, and would keep these for a month.
    for file in group.home.glob("archive/*"):
        file.unlink()


def race(contenders, rounds):
    samples, dice = defaultdict(list), random.Random(0)
    for _ in range(rounds):
        for name, contender in dice.sample(list(contenders.items()), len(contenders)):
            made = timed(samples[name, "create"], contender.create, next(_names))
            timed(samples[name, "delete"], contender.delete, made)
            contender.capacity()
            timed(samples[name, "capacity"], contender.capacity)
    return samples


def print_race(volumes, samples):
    print(f"\n{volumes} volumes: median / p99 in ms (median as a multiple of Headroom's)")
    print(f"{'':34}" + "".join(f"{call:>30}" for call in CALLS))
    for name in CONTENDERS:
        cells = []
        for call in CALLS:
            median, ours = (statistics.median(samples[each, call]) for each in (name, OURS))
            cells.append(f"{median:.1f} / {p99(samples[name, call]):.1f} ({median / ours:.2f})")
        print(f"{name:34}" + "".join(f"{cell:>30}" for cell in cells), flush=True)


def poll(endpoint, stop, results):
    """In a process of its own, so that it does not wait for the creating clients' interpreter."""
    import grpc

    from csi_proto import csi_pb2, csi_pb2_grpc

    channel = grpc.insecure_channel(endpoint)
    ask, probe = csi_pb2_grpc.ControllerStub(channel).GetCapacity, csi_pb2_grpc.IdentityStub(channel).Probe
    ask(csi_pb2.GetCapacityRequest())
    for event in stop:
        samples, empty = [], []
        results.put(None)
        while not event.wait(0.005):
            timed(samples, ask, csi_pb2.GetCapacityRequest())
            time.sleep(0.005)
            timed(empty, probe, csi_pb2.ProbeRequest())
        results.put((samples, empty))


def capacity_alone(ours):
    asked, empty = [], []
    for _ in range(3000):
        timed(asked, ours.capacity)
        timed(empty, ours.empty)
    asked, empty = map(statistics.median, (asked, empty))
    print(f"GetCapacity {asked:.3f} ms, an empty call {empty:.3f} ms: {asked / empty:.2f} times as long")


def polled_during(ours, work):
    """GetCapacity's idle median. Then, during the work, its samples and those of an empty call."""
    processes = multiprocessing.get_context("spawn")
    stop, results = (processes.Event(), processes.Event()), processes.Queue()
    poller = processes.Process(target=poll, args=(ours.driver.endpoint, stop, results))
    poller.start()
    results.get()
    time.sleep(5)
    stop[0].set()
    idle, _ = statistics.median(results.get()[0]), results.get()
    work()
    stop[1].set()
    busy, empty = results.get()
    poller.join()
    return idle, busy, empty


def capacity_under_load(ours, shell, each=10):
    """`shell` is a bare one on another group. The driver is idle beside it, so the rest is the machine's."""
    made = []

    def create():
        with ThreadPoolExecutor(CREATORS) as pool:
            made.extend(pool.map(ours.create, list(itertools.islice(_names, each * CREATORS))))

    def bare():
        for name in itertools.islice(_names, each * CREATORS // 2):
            shell.delete(shell.create(name))

    for what, work in ((f"{CREATORS} clients create", create), ("a bare shell creates", bare)):
        idle, busy, empty = polled_during(ours, work)
        print(
            f"GetCapacity every 10 ms: idle median {idle:.2f} ms; while {what}, median "
            f"{statistics.median(busy):.2f} and p99 {p99(busy):.2f} ms: {p99(busy) / idle:.1f} times "
            f"the first. An empty call's p99 is then {p99(empty) / idle:.1f} times",
            flush=True,
        )
        while made:
            ours.delete(made.pop())


def family_of(pid):
    children = subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True, text=True).stdout
    return [pid, *children.split()]


def footprint(pid):
    statuses = (Path(f"/proc/{each}/status").read_text() for each in family_of(pid))
    own, *shells = (int(re.search(r"VmRSS:\s*(\d+)", each)[1]) / 1024 for each in statuses)
    print(f"resident: {own + sum(shells):.0f} MiB, of which {sum(shells):.0f} in {len(shells)} shells")


def idle_cost(pid):
    def cpu_seconds():
        tasks = (task for each in family_of(pid) for task in Path(f"/proc/{each}/task").iterdir())
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    print(f"idle: {(cpu_seconds() - before) / IDLE_SECONDS:.3%} of one processor")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--volumes", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--chart", type=Path, default=Path("docs/benchmarks.svg"))
    options = parser.parse_args()
    medians = {}
    with tempfile.TemporaryDirectory(prefix="headroom-bench-") as home, contextlib.ExitStack() as stack:
        groups, contenders = {}, {}
        for number, (name, (kind, aio)) in enumerate(CONTENDERS.items()):
            groups[name] = stack.enter_context(loop_group(Path(home, f"g{number}"), aio))
            contenders[name] = stack.enter_context(contextlib.closing(kind(groups[name])))
        for before, volumes in itertools.pairwise([0, *sorted(options.volumes)]):
            for name, contender in contenders.items():
                fill(groups[name], contender, volumes - before)
            samples = race(contenders, options.rounds)
            print_race(volumes, samples)
            medians |= {(volumes, *key): statistics.median(each) for key, each in samples.items()}
        print(f"\nHeadroom alone, at {volumes} volumes")
        capacity_alone(contenders[OURS])
        capacity_under_load(contenders[OURS], contenders["warm shell, with Headroom's tags"])
        footprint(contenders[OURS].driver.pid)
        idle_cost(contenders[OURS].driver.pid)
    options.chart.write_text(chart.draw(medians, (OURS, *SHIPPED), CALLS))


if __name__ == "__main__":
    main()
