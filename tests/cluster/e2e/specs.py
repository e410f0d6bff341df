"""Listing the suite's tests, running one of them, and keeping its result."""

import hashlib
import json
import re
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from tests.cluster.plane import eventually, run

# The suite runs xfs tests only for some names of the node's system.
_SUITE = (
    "storage-e2e",
    f"-storage.testdriver={Path(__file__).with_name('driver.yaml')}",
    *("-provider=skeleton", "-node-os-distro=custom", "-ginkgo.no-color"),
)
_PREFIX = "External Storage [Driver: lvm.headroom.csi] "


@dataclass(frozen=True)
class Result:
    name: str
    # passed, skipped or failed.
    state: str
    reason: str = ""
    seconds: float = 0


def needs_the_node_alone(name):
    return "[Serial]" in name or "[Disruptive]" in name


def names():
    with tempfile.NamedTemporaryFile() as report:
        run(*_SUITE, "-ginkgo.dry-run", "-ginkgo.skip=^$", f"-ginkgo.json-report={report.name}")
        return sorted({_name_of(each) for each in _tests_in(Path(report.name))})


def _tests_in(report):
    return [each for each in json.loads(report.read_text())[0]["SpecReports"] if each["LeafNodeType"] == "It"]


def _name_of(test):
    words = filter(None, [*test["ContainerHierarchyTexts"], test["LeafNodeText"]])
    return " ".join(words).removeprefix(_PREFIX)


class Results:
    """One class's results, each beside the suite's log of it."""

    def __init__(self, directory):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory

    def file(self, name, suffix):
        return self.directory / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.{suffix}"

    def get(self, name):
        file = self.file(name, "json")
        return Result(**json.loads(file.read_text())) if file.exists() else None

    def put(self, result):
        self.file(result.name, "json").write_text(json.dumps(asdict(result)))
        return result

    def run(self, name, environment, is_alive):
        """None if the node's kernel died meanwhile."""
        focus = re.sub(r"([^\w ])", r"\\\1", _PREFIX + name)
        with tempfile.NamedTemporaryFile() as report, self.file(name, "log").open("w") as log:
            options = ("-ginkgo.v", f"-ginkgo.focus={focus}$", "-ginkgo.skip=^$", "-ginkgo.timeout=30m")
            command = [*_SUITE, *options, f"-ginkgo.json-report={report.name}"]
            with subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
                eventually(lambda: process.poll() is not None or not is_alive(), 2 * 3600)
                if not is_alive():
                    process.kill()
                    return None
            # Upstream gives a few tests the same name. They run together, and the worst result counts.
            tests = [each for each in _tests_in(Path(report.name)) if _name_of(each) == name]
        worst = min(tests, key=lambda each: ("skipped", "passed").count(each["State"]))
        state = worst["State"] if worst["State"] in ("passed", "skipped") else "failed"
        reason = worst.get("Failure", {}).get("Message", "")
        return self.put(Result(name, state, reason, sum(each["RunTime"] for each in tests) / 1e9))
