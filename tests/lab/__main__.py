"""python -m tests.lab [--shards N] COMMAND...: run a command inside the lab, and exit with its status."""

import argparse
import contextlib
import re
import signal
import sys
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from tests.lab.machine import Machine
from tests.lab.setting import EXCHANGE
from tests.pools import MIB

# Where pytest names a test that failed, and says why.
_TROUBLE = re.compile(r"E  |(FAILED|ERROR) |\S+\.py:\d+: \w*(Error|Exception|Failed)$")
MAX_REPEATED = 12


def say(line):
    """In one write, so that the shards' lines do not mix."""
    print(line + "\n", end="", flush=True)


def run(machine, command, prefix, seconds):
    """Returns its status, and the lines that tell what went wrong."""
    troubles, last = [], deque(maxlen=MAX_REPEATED)
    for line in machine.run(command, seconds):
        say(prefix + line)
        last.append(prefix + line)
        if _TROUBLE.match(line):
            troubles.append(prefix + line)
    if machine.status is None:
        last.append(f"{prefix}the lab's kernel stopped, or ran out of time, before the command ended")
        say(last[-1])
        troubles += last
    if "pytest" in command:
        say(f"{prefix}the lab's disk took at most {machine.disk.peak_bytes // MIB} MiB")
    return 1 if machine.status is None else machine.status, troubles[-MAX_REPEATED:] or last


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
    with ThreadPoolExecutor(options.shards) as pool, contextlib.ExitStack() as stack:
        machines = [stack.enter_context(Machine()) for _ in range(options.shards)]
        command, prefixes = options.command, [""]
        if options.shards > 1:
            claims = stack.enter_context(tempfile.TemporaryDirectory(prefix="claims-", dir=EXCHANGE))
            command = ["env", f"LAB_CLAIMS={claims}", *command]
            prefixes = [f"[{shard}] " for shard in range(options.shards)]
        runs = [
            pool.submit(run, machine, command, prefix, options.timeout)
            for machine, prefix in zip(machines, prefixes, strict=True)
        ]
        results = [each.result() for each in runs]
    # The end of a log may be all that is kept, and another shard's summary can fill that.
    for status, troubles in results:
        if status and options.shards > 1:
            say("\n".join(troubles))
    return max(status for status, _ in results)


sys.exit(main())
