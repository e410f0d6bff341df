"""Run the suite for one class, and write a summary. What has passed for this source is not run again."""

import argparse
import re
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.cluster import guest
from tests.cluster.e2e import node, specs
from tests.cluster.e2e.specs import Result, Results
from tests.cluster.plane import NAMESPACE
from tests.lab.setting import CACHE, ROOT
from tests.lab.turns import digest_of

# A node starts no test after so long, and a fresh one goes on. That bounds its disk and what a cut loses.
PIECE_SECONDS = 1800
MAX_PIECES = 8
# Tests that cannot start on this node, by a part of their name.
NOT_RUN = {
    "any volume data source": "it needs the images hello-populator and volume-data-source-validator",
}
_SOURCES = ("csi_driver", "csi_proto", "charts", "tests/cluster/e2e")


def run_piece(results, class_name, names, jobs):
    """Returns the names that are left."""
    directory = results.directory / "node"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    with node.started(directory, class_name) as (plane, environment, is_alive):
        until = time.monotonic() + PIECE_SECONDS

        def run_one(name):
            if time.monotonic() > until or (result := results.run(name, environment, is_alive)) is None:
                return name
            if result.state != "skipped":
                print(f"{class_name}: {result.state} in {result.seconds:.0f} s: {name}", flush=True)
            if result.state == "failed" and (pod := guest.driver_pod(plane)):
                log = plane.kubectl("--namespace", NAMESPACE, "logs", "--all-containers", "--prefix", pod)
                results.file(name, "driver.log").write_text(log)
            return None

        alone = [name for name in names if specs.needs_the_node_alone(name)]
        with ThreadPoolExecutor(jobs) as pool:
            left = list(pool.map(run_one, [name for name in names if name not in alone]))
        left += map(run_one, alone)
        assert not plane.forbidden()
        if not is_alive():
            print(
                f"{class_name}: the lab's kernel died, and a fresh node goes on:\n{guest.last_words(plane)}"
            )
    return list(filter(None, left))


def summary(results, names):
    found = [results.get(name) for name in names]
    counts = Counter(each.state for each in found)
    lines = [", ".join(f"{counts[state]} {state}" for state in ("passed", "failed", "skipped", "not run"))]
    reasons = Counter((each.state, each.reason) for each in found if each.state in ("skipped", "not run"))
    lines += [f"{count:4} {state}: {reason}" for (state, reason), count in sorted(reasons.items())]
    for each in found:
        if each.state == "failed":
            lines += [f"FAILED {each.name}", f"    {each.reason}", f"    {results.file(each.name, 'log')}"]
    return "\n".join(lines), counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("class_name", choices=node.LAYOUTS)
    parser.add_argument("--focus", default="", help="only tests whose name matches this regular expression")
    parser.add_argument("--jobs", type=int, default=4, help="tests that run at once")
    arguments = parser.parse_args()

    results = Results(CACHE / "e2e" / digest_of(ROOT, _SOURCES) / arguments.class_name)
    names = [name for name in specs.names() if re.search(arguments.focus, name)]
    for name in names:
        if reason := next((reason for part, reason in NOT_RUN.items() if part in name), None):
            results.put(Result(name, "not run", reason))
    left = [name for name in names if (result := results.get(name)) is None or result.state == "failed"]
    for _ in range(MAX_PIECES):
        left = left and run_piece(results, arguments.class_name, left, arguments.jobs)
    assert not left, f"{len(left)} tests are left after {MAX_PIECES} nodes"
    text, counts = summary(results, names)
    (results.directory / "summary.txt").write_text(f"{text}\n")
    print(f"{arguments.class_name}: {text}\nThis is in {results.directory / 'summary.txt'}")
    return 1 if counts["failed"] or not counts["passed"] else 0


sys.exit(main())
