"""A pytest plugin. With HEADROOM_SAMPLE set, the tests that repeat one check on many layouts run on a few."""

import os
from collections import defaultdict

import pytest

# Which of its cases each runs. They start at different places, so that together they meet every layout.
CASES = {
    "test_a_bad_day": slice(2, None),
    "test_a_redundant_volume_mounts_degraded_and_is_repaired": slice(0, None, 2),
    "test_a_snapshot_outlives_its_source_on_every_layout": slice(0, None, 4),
    "test_a_snapshot_under_continuous_writes": slice(0, None, 2),
    "test_an_adopted_volume_is_read_grown_and_given_back": slice(1, None, 2),
    "test_every_layout_grows_over_all_its_disks": slice(2, None, 3),
    "test_laws": slice(1, None, 5),
    "test_the_next_owner_reads_none_of_the_old_bytes": slice(1, None, 3),
    "test_the_promise_holds_on_shredded_disks": slice(0, None, 3),
    "test_the_retry_ends_as_if_nothing_had_happened": slice(1, None, 2),
    "test_worked_pools_are_built_in_full": slice(1, None, 3),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not os.environ.get("HEADROOM_SAMPLE"):
        return
    cases = defaultdict(list)
    for item in items:
        cases[item.originalname].append(item)
    chosen = {item for name, each in cases.items() for item in each[CASES.get(name, slice(None))]}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
