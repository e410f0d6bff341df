import contextlib
from collections import Counter

import pytest

from tests.lab.rig import Rig

_counts = Counter()


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig
        for driver in rig.drivers:
            print(driver.log[-4000:])
            assert "Traceback" not in driver.log


@pytest.fixture
def record_count():
    """Add to a figure that is printed after the run."""
    return lambda what, count: _counts.update({what: count})


def pytest_terminal_summary(terminalreporter):
    for what, count in _counts.items():
        terminalreporter.write_line(f"{what}: {count}")


@pytest.fixture
def undo(rig):
    with contextlib.ExitStack() as stack:
        yield stack
