"""A pytest plugin that decides which tests this process runs.

Shards take tests on demand: each goes through the whole list, and runs those that it is first to claim.
With HEADROOM_RESUME set, tests that pass are recorded on the host, and a later run leaves them out.
"""

import hashlib
import os
from pathlib import Path

import pytest

from tests.lab.setting import EXCHANGE, LVM, PROFILE, ROOT

_SOURCES = ("csi_driver", "csi_proto", "tests")
_WITHOUT_EFFECT = {"HEADROOM_RESUME", "HEADROOM_TURN", "HEADROOM_LAB_DISK_MIB"}


def state_of(root):
    """A digest of what a test's result depends on: the source, and the variables that shape the run."""
    variables = {key: value for key, value in os.environ.items() if key.startswith("HEADROOM_")}
    variables |= {"HEADROOM_LAB_PROFILE": PROFILE, "HEADROOM_LAB_LVM": LVM}
    shaping = sorted((key, value) for key, value in variables.items() if key not in _WITHOUT_EFFECT)
    return digest_of(root, _SOURCES, repr(shaping))


def digest_of(root, sources, salt=""):
    digest = hashlib.sha256(salt.encode())
    for source in sources:
        for directory, children, names in os.walk(root / source):
            children[:] = sorted(set(children) - {"__pycache__"})
            for file in (Path(directory, name) for name in sorted(names)):
                digest.update(bytes(file.relative_to(root)) + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _mark_of(nodeid):
    return hashlib.sha256(nodeid.encode()).hexdigest()[:32]


class Shard:
    def __init__(self, claims):
        self._claims = claims

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """The long tests go first, so that the shards end together."""
        items.sort(key=lambda item: not item.get_closest_marker("long"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed or session.config.option.collectonly:
            return None
        for item in session.items:
            if self._claim(item):
                # Which test comes next is not known, so no fixture is kept for it.
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            if session.shouldfail or session.shouldstop:
                raise session.Failed(session.shouldfail or session.shouldstop)
        return True

    def _claim(self, item):
        try:
            (self._claims / _mark_of(item.nodeid)).mkdir()
        except FileExistsError:
            return False
        return True


class Resumption:
    def __init__(self, records):
        records.mkdir(parents=True, exist_ok=True)
        self._records, self._earlier, self._not_passed = records, [], set()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        passed = {record.name for record in self._records.iterdir()}
        self._earlier = [item for item in items if _mark_of(item.nodeid) in passed]
        items[:] = [item for item in items if _mark_of(item.nodeid) not in passed]
        config.hook.pytest_deselected(items=self._earlier)

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            self._not_passed.add(report.nodeid)
        elif report.when == "teardown" and report.nodeid not in self._not_passed:
            (self._records / _mark_of(report.nodeid)).touch()

    def pytest_sessionfinish(self, session):
        if self._earlier and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter):
        if self._earlier:
            terminalreporter.write_line(
                f"{len(self._earlier)} passed in an earlier run. To run them again, remove {self._records}"
            )


def pytest_configure(config):
    if claims := os.environ.get("LAB_CLAIMS"):
        config.pluginmanager.register(Shard(Path(claims)))
    if os.environ.get("HEADROOM_RESUME"):
        config.pluginmanager.register(Resumption(EXCHANGE / "passed" / state_of(ROOT)))
