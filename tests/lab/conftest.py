import os

import pytest

from tests.lab.rig import Rig


def pytest_collection_modifyitems(items):
    shard, shards = map(int, os.environ.get("LAB_SHARD", "0/1").split("/"))
    items[:] = items[shard::shards]


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig
        for driver in rig.drivers:
            print(driver.log[-8000:])
            assert "Traceback" not in driver.log
