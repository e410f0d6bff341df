import os
from collections import Counter

import pytest

from tests.lab.rig import Rig

_counts = Counter()


def pytest_collection_modifyitems(items):
    shard, shards = map(int, os.environ.get("LAB_SHARD", "0/1").split("/"))
    # The soak is by far the longest test, and the first shard is the lightest without it.
    turns = (0 if item.name == "test_soak" else index % shards for index, item in enumerate(items))
    items[:] = [item for item, turn in zip(items, turns, strict=True) if turn == shard]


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
