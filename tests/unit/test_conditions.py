"""What can be checked of conditions and redundancy without a kernel."""

import itertools

import pytest

from csi_driver.health.conditions import HEALTHY, Condition, combined
from csi_driver.host.targets import Raid
from csi_driver.lvm.redundancy import survives


@pytest.mark.parametrize(
    ("segment_type", "legs", "always", "never"),
    [
        ("linear", 1, 0, 1),
        ("striped", 3, 0, 1),
        ("raid0", 2, 0, 1),
        ("raid1", 3, 2, 3),
        ("raid5_ls", 3, 1, 2),
        ("raid6_zr", 5, 2, 3),
        ("raid10", 6, 1, 4),
    ],
)
def test_how_many_lost_legs_each_layout_survives(segment_type, legs, always, never):
    def verdicts(count):
        return {
            survives(segment_type, legs, set(lost)) for lost in itertools.combinations(range(legs), count)
        }

    assert (verdicts(always), verdicts(never)) == ({True}, {False})


def test_raid10_needs_one_leg_of_each_pair():
    assert survives("raid10", 4, {1, 2})
    assert not survives("raid10", 4, {2, 3})


@pytest.mark.parametrize(
    ("legs", "action", "dropped", "rebuilding"),
    [
        ("AA", "idle", set(), set()),
        ("aaa", "resync", set(), set()),
        ("Aa", "recover", set(), {1}),
        ("aA", "frozen", set(), {0}),
        ("Daa", "resync", {0}, set()),
        ("A-D", "idle", {1, 2}, set()),
    ],
)
def test_the_kernels_letters_for_legs(legs, action, dropped, rebuilding):
    array = Raid(legs, 50, action, 0)
    assert (array.dropped, array.rebuilding) == (dropped, rebuilding)


@pytest.mark.parametrize(
    ("legs", "percent", "action", "syncing"),
    [
        ("AA", 100, "idle", False),
        ("AA", 40, "check", False),
        ("AA", 0, "repair", True),
        ("aa", 9, "resync", True),
    ],
)
def test_a_sync_is_seen_whatever_the_kernel_calls_it(legs, percent, action, syncing):
    assert Raid(legs, percent, action, 0).syncing == syncing


def test_the_worst_trouble_comes_first_and_gives_the_advice():
    syncing, degraded = Condition("ok", "syncing"), Condition("warning", "degraded", "Replace it.")
    pool, filesystem = (
        Condition("error", "no space", "Extend it."),
        Condition("error", "read-only", "Restage."),
    )
    assert combined([]) == HEALTHY
    assert combined([syncing]) == syncing
    assert combined([syncing, degraded]) == degraded
    assert str(combined([degraded, pool, filesystem])) == "no space; read-only; degraded. Extend it."
