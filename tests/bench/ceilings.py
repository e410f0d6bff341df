"""How closely each ceiling on I/O is met, and what a held volume costs its neighbour. In the lab."""

import json
import statistics
import subprocess

from tests.bench import node
from tests.lab import cgroups
from tests.lab.disks import run
from tests.lab.rig import Rig
from tests.pools import EXTENT, MIB, MIRROR

SIZE, SECONDS, ROUNDS = 64 * MIB, 5, 7
# The ceiling, and the job that presses against it.
CEILINGS = {
    "readIOPS": (200, "randread", "4k"),
    "writeIOPS": (100, "randwrite", "4k"),
    "readBPS": (8 * MIB, "read", "128k"),
    "writeBPS": (4 * MIB, "write", "128k"),
}


def fio(pod, device, pattern, size, seconds):
    job = ("--name=job", f"--rw={pattern}", f"--bs={size}", "--ioengine=libaio", "--iodepth=4", "--direct=1")
    time = ("--time_based", f"--runtime={seconds}")
    return (
        *cgroups.inside(pod),
        "fio",
        "--output-format=json",
        "--thread",
        *job,
        *time,
        f"--filename={device}",
    )


def rate(output, name):
    (job,) = json.loads(output)["jobs"]
    return sum(job[way]["iops" if name.endswith("IOPS") else "bw_bytes"] for way in ("read", "write"))


def measure(encrypted):
    parameters = {name: str(ceiling) for name, (ceiling, _, _) in CEILINGS.items()}
    with (
        Rig() as rig,
        cgroups.made("kubepods") as pods,
        cgroups.made("a", pods) as one,
        cgroups.made("b", pods) as other,
    ):
        _, driver = rig.serve(*[4 * SIZE // EXTENT] * 2, layout=MIRROR, encrypted=encrypted)
        held, noisy, neighbour = (
            driver.attach(driver.create(name, SIZE, "block", parameters=given).volume_id, "block")
            for name, given in (("held", parameters), ("noisy", {}), ("neighbour", {}))
        )
        print("encrypted" if encrypted else "plain")
        for name, (ceiling, *job) in CEILINGS.items():
            print(
                f"  {name:10} {rate(run(*fio(one, held, *job, SECONDS)), name) / ceiling:.1%} of its ceiling"
            )

        def beside(device):
            with subprocess.Popen(
                fio(one, device, "write", "128k", 3) if device else ["true"], stdout=subprocess.DEVNULL
            ):
                return rate(run(*fio(other, neighbour, "randwrite", "4k", 2)), "IOPS")

        rounds = [[beside(each) for each in (None, held, noisy)] for _ in range(ROUNDS)]
        calm, loud = (statistics.median(each[n] / each[0] for each in rounds) for n in (1, 2))
        print(
            f"  a neighbour keeps {calm:.0%} beside a writer that is held, and {loud:.0%} beside a free one"
        )


def main():
    node.use_shipped_settings()
    for encrypted in (False, True):
        measure(encrypted)


if __name__ == "__main__":
    main()
