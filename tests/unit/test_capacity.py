import random
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csi_driver.capacity.extents import Held, Run
from csi_driver.capacity.figures import SizeRange
from csi_driver.capacity.placement import best_fit
from csi_driver.capacity.sharing import partition
from csi_driver.capacity.thin import ThinPool, thin_figures
from csi_driver.errors import OutOfRange
from tests.pools import EXTENT, GIB, LINEAR, MIB, MIRROR, THICK_LAYOUTS, WORKED, striped
from tests.unit.model import Group, ledger_of, storage_class


@pytest.mark.parametrize(("layout", "disks", "slots", "most", "total"), WORKED)
def test_worked_pools(layout, disks, slots, most, total):
    ledger = ledger_of(storage_class(layout, maxVolumes=slots), disks)
    assert ledger.figures.total == ledger.figures.available == total * EXTENT
    held_back = ledger.layout.metadata_extents * (len(disks) - ledger.layout.legs) * ledger.layout.data_legs
    assert most - held_back <= total <= most


@settings(max_examples=400)
@given(
    st.sampled_from(THICK_LAYOUTS), st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(1, 5)
)
def test_total_is_the_best_of_all_sharings(layout, disks, slots):
    ledger = ledger_of(storage_class(layout, maxVolumes=slots), disks)
    legs, metadata = ledger.layout.legs, ledger.layout.metadata_extents
    best = 0
    for deal in product(range(legs), repeat=len(disks)):
        shares = [[size for size, to in zip(disks, deal, strict=True) if to == leg] for leg in range(legs)]
        if all(shares):
            best = max(best, min(sum(share) - metadata * (len(share) - 1 + slots) for share in shares))
    assert ledger.figures.total == best * ledger.step


def lightest(weights, bases, deal):
    loads = list(bases)
    for weight, bin_ in zip(weights, deal, strict=True):
        loads[bin_] += weight
    return min(loads)


@settings(max_examples=200)
@given(
    st.lists(st.integers(0, 5_000_000), max_size=8),
    st.lists(st.integers(0, 5_000_000), min_size=1, max_size=3),
)
def test_partition_is_exact_around_what_is_pinned(weights, bases):
    best = max(lightest(weights, bases, deal) for deal in product(range(len(bases)), repeat=len(weights)))
    assert lightest(weights, bases, partition(weights, bases)) == best


@pytest.mark.parametrize("legs", [2, 3, 4, 6])
def test_twelve_disks_never_exhaust_the_search(legs, monkeypatch):
    rng = random.Random(legs)
    pools = [[rng.randrange(100_000, 5_000_000) for _ in range(12)] for _ in range(20)]
    bounded = [partition(weights, [0] * legs) for weights in pools]
    monkeypatch.setattr("csi_driver.capacity.sharing.SEARCH_STEPS", 10**12)
    assert [partition(weights, [0] * legs) for weights in pools] == bounded


@pytest.mark.parametrize("legs", [2, 5, 10])
def test_a_hundred_disks_come_near_the_ideal_and_repeat(legs):
    rng = random.Random(legs)
    weights = [rng.randrange(100_000, 5_000_000) for _ in range(100)]
    deal = partition(weights, [0] * legs)
    assert deal == partition(weights, [0] * legs)
    assert lightest(weights, [0] * legs, deal) >= 0.999 * sum(weights) / legs


def test_adding_to_many_disks_never_lowers_the_total():
    rng = random.Random(1)
    group = Group([rng.randrange(50, 900) for _ in range(24)], {"a": storage_class(striped("raid6", 3))})
    for _ in range(6):
        before = group.figures("a").total
        group.add_disk(rng.randrange(1, 5))
        assert group.figures("a").total >= before


def test_the_leg_assignment_sticks_when_the_last_volume_goes():
    group = Group([10, 10], {"a": storage_class(MIRROR, maxVolumes=1)})
    group.create("a", EXTENT)
    group.add_disk(40)
    assert group.figures("a").total == 9 * EXTENT
    group.delete("a", 0)
    assert group.figures("a").total == 9 * EXTENT
    group.add_disk(1)
    assert group.figures("a").total == 18 * EXTENT


def put_by_hand(group, *disks, start):
    volume = Held(2 * EXTENT, tuple((Run(f"d{disk:03}", start, 3),) for disk in disks))
    group.take(volume.runs)
    group.volumes["a"].append(volume)


def test_a_lost_record_is_rebuilt_around_the_volumes():
    group = Group([20] * 4, {"a": storage_class(MIRROR, maxVolumes=4)})
    put_by_hand(group, 0, 1, start=0)
    put_by_hand(group, 2, 3, start=0)
    put_by_hand(group, 0, 2, start=3)
    assert group.figures("a").total == 35 * EXTENT


def test_extents_against_the_leg_assignment_count_as_foreign():
    group = Group([20] * 3, {"a": storage_class(MIRROR, maxVolumes=4)})
    put_by_hand(group, 0, 1, start=0)
    put_by_hand(group, 1, 2, start=3)
    put_by_hand(group, 0, 2, start=6)
    before = group.figures("a")
    assert before.available == before.total - 6 * EXTENT
    for index in range(3):
        group.grow("a", index, EXTENT)
        one, other = ({run.disk for run in leg} for leg in group.volumes["a"][index].legs)
        assert not one & other
    group.create("a", group.figures("a").available)
    assert group.figures("a").total == before.total


def test_a_temporary_snapshot_comes_from_spare_and_stranded_space_first():
    for disks, spare in (([20, 20], 2 * EXTENT), ([20, 24], 0)):
        group = Group(disks, {"a": storage_class(MIRROR, maxVolumes=2, spare=spare)})
        before = group.figures("a")
        assert group.lend("a", 4) == 4
        assert group.figures("a") == before


@pytest.mark.parametrize(
    ("ledger", "reason"),
    [
        (ledger_of(storage_class(striped("striped", 3)), [9, 9]), "needs 3 disks, and the group has 2"),
        (ledger_of(storage_class(MIRROR), [99, 99]), "metadata for maxVolumes takes 128"),
        (ledger_of(storage_class(MIRROR), [999, 999], extent_bytes=4096), "needs extents of at least"),
    ],
)
def test_a_zero_has_its_reason(ledger, reason):
    assert ledger.figures.total == ledger.figures.available == 0
    assert reason in ledger.figures.obstacle


def test_spare_comes_off_before_the_quota_caps():
    assert ledger_of(storage_class(LINEAR, spare="5Mi"), [10]).figures.total == 8 * EXTENT
    assert ledger_of(storage_class(LINEAR, spare="5Mi", quota="30Mi"), [10]).figures.total == 7 * EXTENT


def test_best_fit_takes_the_fewest_runs_and_disks():
    free = [Run("a", 0, 9), Run("b", 0, 4), Run("b", 6, 5), Run("b", 20, 3), Run("c", 0, 6)]
    assert best_fit(free, 6) == [Run("c", 0, 6)]
    assert best_fit(free, 11) == [Run("b", 6, 5), Run("b", 0, 4), Run("b", 20, 2)]
    assert {run.disk for run in best_fit(free, 15)} == {"b", "c"}


@pytest.mark.parametrize(
    ("sizes", "at_least", "granted"),
    [
        (SizeRange(), 1, GIB),
        (SizeRange(1_000_000_001), 1, 956 * MIB),
        (SizeRange(0, 10 * MIB), 1, 8 * MIB),
        (SizeRange(0, 9 * GIB), 1, GIB),
        (SizeRange(100 * MIB), 300 * MIB, 300 * MIB),
    ],
)
def test_granted_sizes(sizes, at_least, granted):
    assert sizes.grant(EXTENT, at_least) == granted


@pytest.mark.parametrize("sizes", [SizeRange(5 * MIB, 7 * MIB), SizeRange(0, 1)])
def test_a_range_without_a_valid_size(sizes):
    with pytest.raises(OutOfRange, match="steps of"):
        sizes.grant(EXTENT)


def thin(layout=None, wipe="zero", **pool):
    chosen = storage_class({"type": "thin", "pool": "p", **(layout or {})}, wipe=wipe)
    return thin_figures(chosen, chosen.layout, ThinPool(EXTENT, 100 * EXTENT, **pool))


@given(st.lists(st.integers(1, 200).map(lambda extents: extents * EXTENT), max_size=9), st.integers(10, 90))
def test_thin_ledger(granted, tenths):
    figures = thin({"overprovision": tenths / 10}, granted=tuple(granted))
    assert figures.total == 10 * tenths * EXTENT
    assert figures.available == max(0, figures.total - sum(granted))


def test_thin_neighbours_lower_available_and_foreign_volumes_the_total():
    figures = thin(neighbour_bytes=10 * EXTENT, foreign_bytes=20 * EXTENT)
    assert (figures.total, figures.available) == (80 * EXTENT, 70 * EXTENT)


@given(st.integers(0, 40), st.integers(0, 60), st.integers(0, 100))
def test_a_temporary_thin_snapshot_borrows_from_spare_first(spare, granted, borrowed):
    chosen = storage_class({"type": "thin", "pool": "p"}, spare=spare * EXTENT)
    pool = ThinPool(EXTENT, 100 * EXTENT, granted=(granted * EXTENT,), borrowed_bytes=borrowed * EXTENT)
    figures = thin_figures(chosen, chosen.layout, pool)
    assert figures.total == (100 - spare) * EXTENT
    assert figures.available == max(0, 100 - granted - max(spare, borrowed)) * EXTENT


@pytest.mark.parametrize("part", ["data", "metadata"])
def test_thin_thresholds_leave_the_total(part):
    figures = thin(**{f"{part}_percent": 90.5})
    assert (figures.total, figures.available) == (100 * EXTENT, 0)
    assert f"the {part} of" in figures.obstacle
    assert thin({"threshold": 95}, **{f"{part}_percent": 90.5}).available == 100 * EXTENT


def test_a_pool_that_does_not_zero_needs_wipe_none():
    assert thin(zeroes_new_blocks=False).available == 0
    assert thin(wipe="none", zeroes_new_blocks=False).available == 100 * EXTENT
