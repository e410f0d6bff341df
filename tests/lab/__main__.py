"""python -m tests.lab [--shards N] COMMAND...: run a command inside the lab, and exit with its status."""

import argparse
import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.lab.machine import Machine


def run(machine, command, prefix, seconds):
    for line in machine.run(command, seconds):
        print(prefix + line, flush=True)
    if machine.status is None:
        print(f"{prefix}the lab's kernel stopped, or ran out of time, before the command ended", flush=True)
    return 1 if machine.status is None else machine.status


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lab")
    parser.add_argument("--shards", type=int, default=1, help="split a pytest command over so many kernels")
    parser.add_argument("--timeout", type=int, default=4 * 3600, metavar="SECONDS")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # The machines are closed first, which ends the threads that read from them.
    with ThreadPoolExecutor(options.shards) as pool, contextlib.ExitStack() as machines:
        runs = []
        for shard in range(options.shards):
            command, prefix = options.command, ""
            if options.shards > 1:
                command, prefix = ["env", f"LAB_SHARD={shard}/{options.shards}", *command], f"[{shard}] "
            runs.append(pool.submit(run, machines.enter_context(Machine()), command, prefix, options.timeout))
        return max(each.result() for each in runs)


sys.exit(main())
