"""What the reconciler plans for thin pools in shares, on a group in memory that does as it is told."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csi_driver.capacity.extents import Run, merged, per_disk, without
from csi_driver.capacity.pool_plan import chunk_bytes_for
from csi_driver.classes import shares
from csi_driver.classes.capacity import capacity_of
from csi_driver.classes.thin import own_pools, pool_sites
from csi_driver.classes.thin.pool_sites import PoolChange
from csi_driver.classes.thin.pool_steps import BuildPool
from csi_driver.lvm.model import Part
from csi_driver.metadata import group_tags, volume_tags
from csi_driver.node.inventory import Inventory
from csi_driver.node.timetable import MAX_PAUSE_SECONDS, Attempt, Timetable
from csi_driver.volumes.wipe.unwiped import ReserveUnwiped
from csi_driver.work import plan
from tests.pools import EXTENT, GIB, LINEAR, MIRROR, THICK_LAYOUTS, THIN, striped
from tests.unit.groups import inventory_of, logical_volume, ours, record
from tests.unit.model import storage_class


def thin(share, backing=LINEAR, pool="pool"):
    return storage_class(THIN | {"pool": pool, "backing": backing}, share=f"{share}%")


class Group:
    def __init__(self, sizes, **classes):
        self.classes, self.lvs, self.tags = classes, {}, set()
        self.disks, self.free, self.spare = [], (), ()
        for size in sizes:
            self.add_disk(size)

    def add_disk(self, size):
        self.disks.append(f"d{len(self.disks)}")
        self.free += (Run(self.disks[-1], 0, size),)

    @property
    def inventory(self):
        vg = inventory_of(self.lvs.values(), self.disks, self.free, self.tags).vg
        return Inventory(replace(vg, spare=self.spare))

    def figures(self, name):
        return capacity_of(self.inventory, self.classes, name).figures

    def extents(self, name):
        figures = self.figures(name)
        return figures.total // EXTENT, figures.available // EXTENT

    def changes(self):
        return [
            each
            for each in plan.changes(self.inventory, self.classes, set(), {})
            if each.attempt(self.inventory)
        ]

    def take(self, *legs):
        runs = [run for leg in legs for run in leg]
        assert not without(runs, self.free)
        assert per_disk(without(self.free, runs)) + per_disk(runs) == per_disk(self.free)
        self.free = without(self.free, runs)
        return legs

    def set_pool(self, name, data, metadata, size_bytes, **fields):
        runs = tuple(run for part in (data, metadata) for leg in part.legs for run in leg)
        fields = {"chunk_bytes": 64 << 10, "data_percent": 0, "metadata_percent": 0} | fields
        fields |= {"segment_type": "thin-pool", "hidden_parts": (data, metadata), "inner_runs": runs}
        self.lvs[name] = logical_volume(name, size_bytes=size_bytes, **fields)
        for part in (data, metadata):
            disks = [disk for leg in part.legs for disk in {run.disk for run in leg}]
            assert len(disks) == len(set(disks))

    def add_foreign_pool(self, name="theirs"):
        run = self.free[0]
        legs = self.take(*((Run(run.disk, run.start + n, 1),) for n in range(3)))
        parts = (Part(f"{name}_{end}", "linear", legs[n : n + 1]) for n, end in enumerate(("tdata", "tmeta")))
        self.set_pool(name, *parts, EXTENT)
        self.spare += legs[2]

    def steps(self, to_spread=frozenset()):
        """Do all that is due. It yields after each commit that LVM would make."""
        for _ in range(3 * len(self.classes)):
            if due := pool_sites.due(self.inventory, self.classes, to_spread):
                work = due[0]
                self.tags -= group_tags.sharing_tags(work.class_name, self.tags)
                self.tags.add(group_tags.sharing_tag(work.class_name, work.site.sharing))
                yield from self._make(work) if work.change is PoolChange.MAKE else self._grow(work)
        assert not self.changes()

    def settle(self):
        return len(list(self.steps()))

    def _make(self, work):
        tags = frozenset({volume_tags.pool_tag(work.pool)})
        new = work.site.new_pool(not self.spare and not own_pools.unfinished_spares(self.inventory.vg))
        self.tags |= {group_tags.spare_tag(run, work.pool) for run in new.spare}
        parts = []
        for name, end, (layout, placement) in (
            (own_pools.metadata_name(work.pool), "tmeta", new.metadata),
            (work.pool, "tdata", new.data),
        ):
            assert all(
                m[0].disk == d[0].disk for m, d in zip(placement.metadata, placement.data, strict=True) if m
            )
            parts.insert(0, Part(f"{work.pool}_{end}", layout.kind, self.take(*placement.legs)))
            self.lvs[name] = logical_volume(name, tags, legs=placement.legs, segment_type=layout.kind)
            yield
        if new.spare:
            self.lvs["lvol0"] = logical_volume("lvol0", legs=self.take(new.spare))
            yield
            self.spare = self.lvs.pop("lvol0").legs[0]
        del self.lvs[own_pools.metadata_name(work.pool)]
        size = per_disk(new.data.placement.data[0]).total() * work.site.step
        self.set_pool(work.pool, *parts, size, tags=tags, chunk_bytes=new.chunk_bytes)
        yield

    def _grow(self, work):
        of_metadata = work.change is PoolChange.GROW_METADATA
        _, placement = work.site.grow_metadata(work.filling) if of_metadata else work.site.grow_data()
        for step in placement.steps():
            lv = self.lvs[work.pool]
            parts = list(lv.parts)
            legs = zip(parts[of_metadata].legs, self.take(*((run,) for run in step)), strict=True)
            parts[of_metadata] = replace(parts[of_metadata], legs=tuple(old + new for old, new in legs))
            size = lv.size_bytes + step[0].length * work.site.step * (not of_metadata)
            self.set_pool(work.pool, *parts, size, tags=lv.tags, chunk_bytes=lv.chunk_bytes)
            yield

    def fill_metadata(self, pool="pool"):
        self.lvs[pool] = replace(self.lvs[pool], metadata_percent=70)

    def metadata_extents(self, pool="pool"):
        return own_pools.built(self.inventory.vg, self.lvs[pool]).metadata.size_bytes // EXTENT


layouts = st.sampled_from(THICK_LAYOUTS)
disk_sizes = st.integers(3, 120) | st.integers(20_000, 900_000)


@settings(max_examples=60)
@given(
    st.lists(disk_sizes, min_size=1, max_size=7),
    st.tuples(layouts, layouts, layouts),
    st.tuples(st.integers(1, 30), st.integers(1, 25)),
    st.booleans(),
    st.lists(st.integers(1, 8) | st.lists(disk_sizes, min_size=1, max_size=3), max_size=3),
)
def test_pools_stay_in_their_shares_and_move_no_neighbour(sizes, kinds, percents, foreign, events):
    """An event raises a share by so many percent, or adds such disks."""
    thick = storage_class(kinds[2], share="15%", maxVolumes=2)
    group = Group(sizes, b=thin(percents[0], kinds[0]), a=thin(percents[1], kinds[1], "other"), thick=thick)
    group.classes["rest"] = storage_class(LINEAR)
    if foreign:
        group.add_foreign_pool()
    share = percents[0]

    def settle(*unmoved):
        before = [group.figures(name) for name in unmoved]
        for _ in group.steps():
            inventory = group.inventory
            assert [capacity_of(inventory, group.classes, name).figures for name in unmoved] == before
            for name, runs in own_pools.runs_held(inventory.vg, group.classes).items():
                assert per_disk(runs) <= shares.budget_of(inventory, group.classes, name).extents

    for event in (0, *events):
        totals = [group.figures(name).total for name in "ab"]
        if isinstance(event, int):
            share += event
            group.classes["b"] = thin(share, kinds[0])
        for size in event if isinstance(event, list) else ():
            group.add_disk(size)
        settle("thick", "rest")
        for name, total in zip("ab", totals, strict=True):
            assert group.figures(name).available == group.figures(name).total >= total
        if "pool" in group.lvs:
            group.fill_metadata()
            first = group.metadata_extents()
            settle("thick", "rest", "a", "b")
            assert event or group.metadata_extents() == 2 * first
    # The pools that wait beside new disks come to have what the figures have promised.
    promised = [group.figures(name) for name in group.classes]
    list(group.steps(to_spread=frozenset("ab")))
    assert [group.figures(name) for name in group.classes] == promised
    assert not any(pool_sites.unbuilt_bytes(group.inventory, group.classes, name) for name in "ab")


@pytest.mark.parametrize(
    ("sizes", "backing", "share", "total", "copies"),
    [
        ([100], LINEAR, 50, 46, 1),
        ([90, 45], LINEAR, 50, 63, 1),
        ([100, 100], MIRROR, 50, 45, 2),
        ([100, 200], MIRROR, 50, 46, 2),
        ([100, 100], striped("striped", 2), 50, 96, 1),
        ([100] * 3, striped("raid5", 2), 50, 92, 2),
        ([100] * 4, striped("raid10", 2), 50, 92, 3),
        ([100] * 5, striped("raid6", 3), 50, 138, 3),
        ([256_000] * 2, MIRROR, 50, 127_248, 2),
    ],
)
def test_worked_examples(sizes, backing, share, total, copies):
    group = Group(sizes, main=thin(share, backing))
    group.settle()
    assert group.extents("main") == (total, total)
    assert len(group.lvs["pool"].parts[1].legs) == copies


@pytest.mark.parametrize(("gib", "kib"), [(1, 64), (1024, 64), (1025, 128), (10_240, 1024), (102_400, 8192)])
def test_chunks_suit_the_size(gib, kib):
    assert chunk_bytes_for(gib * GIB) == kib << 10


def test_the_metadata_stops_at_the_room_that_is_kept_for_it():
    group = Group([256_000], main=thin(50))
    group.settle()
    figures, sizes = group.figures("main"), []
    for _ in range(4):
        sizes.append(group.metadata_extents())
        group.fill_metadata()
        group.settle()
    assert (sizes, group.figures("main")) == ([125, 250, 500, 500], figures)


def test_a_lowered_share_gives_nothing_until_it_holds_the_pool_again():
    group = Group([100], main=thin(50), rest=storage_class(LINEAR))
    group.settle()
    group.classes["main"] = thin(25)
    assert (group.settle(), group.extents("main"), group.extents("rest")) == (0, (46, 0), (75, 52))
    group.add_disk(40)
    assert (group.settle(), group.extents("main")) == (0, (46, 0))
    group.add_disk(60)
    assert (group.settle(), group.extents("main")) == (0, (46, 46))


@pytest.mark.parametrize(("backing", "total"), [(LINEAR, 96), (MIRROR, 1)])
def test_another_s_pool_counts_against_a_share_and_grows_only_as_its_backing(backing, total):
    group = Group([100, 100], main=thin(50, backing), rest=storage_class(LINEAR))
    group.add_foreign_pool("pool")
    group.settle()
    assert (group.extents("main"), group.extents("rest")) == ((total, total), (100, 100))


@pytest.mark.parametrize("part", [0, 1], ids=["data", "metadata"])
def test_a_pool_that_has_lost_a_leg_keeps_the_room_for_it(part):
    group = Group([100, 100], main=thin(50, MIRROR))
    group.settle()
    lv = group.lvs["pool"]
    parts = list(lv.parts)
    (raid_metadata, *kept), lost = parts[part].legs
    parts[part] = replace(parts[part], segment_type="linear", legs=(tuple(kept),))
    group.set_pool("pool", *parts, lv.size_bytes, tags=lv.tags)
    group.free = merged([*group.free, raid_metadata, *lost])
    group.classes["main"] = thin(60, MIRROR)
    assert (group.settle(), group.extents("main")) == (0, (45, 45))


@pytest.mark.parametrize("commits", [1, 2, 3])
def test_a_half_built_pool_is_removed_and_built_again(commits):
    group = Group([100, 100], main=thin(50, MIRROR), rest=storage_class(LINEAR))
    steps = group.steps()
    for _ in range(commits):
        next(steps)
    for change in group.changes():
        group.free = merged([*group.free, *group.lvs.pop(change.part.name).runs])
    assert set(group.lvs) == ({"lvol0"} if commits == 3 else set())
    group.settle()
    assert (group.extents("main"), group.extents("rest")) == ((45, 45), (100, 100))


def test_only_a_loose_part_is_ever_removed():
    tag, legs = frozenset({volume_tags.pool_tag("pool")}), ((Run("d0", 200, 1),),)
    for lvs in (
        [logical_volume("pool", legs=legs)],
        [logical_volume("pool_newmeta", legs=legs)],
        [logical_volume("pool", tag, segment_type="thin-pool", data_percent=0)],
        [
            logical_volume("pool", tag, segment_type="thin-pool", data_percent=0),
            logical_volume("pool_newmeta", tag, legs=legs),
        ],
        [logical_volume("pool", tag, segment_type="thin", pool="other")],
        [logical_volume("pool", tag, legs=legs), logical_volume("snapshot", legs=legs, origin="pool")],
        [logical_volume("pool", legs=legs), logical_volume("pool_meta0", tag, legs=legs)],
        [ours(record("vol", 0), legs=legs)],
    ):
        group = Group([100], main=thin(50))
        group.lvs = {lv.name: lv for lv in lvs}
        assert not group.changes(), lvs


def test_no_pool_is_built_on_unwiped_extents_or_while_a_disk_is_missing():
    classes, free = {"main": thin(50)}, [Run("a", 0, 50), Run("b", 0, 50)]

    def due(*tags, **trouble):
        return list(plan.changes(inventory_of([], "ab", free, tags, **trouble), classes, set(), {}))

    assert [(type(each), each.work.class_name) for each in due()] == [(BuildPool, "main")]
    assert [type(each) for each in due(group_tags.unwiped_tag(Run("a", 0, 2), "old"))] == [ReserveUnwiped]
    assert due(missing="b") == due(writable=False) == []


@pytest.mark.parametrize(
    ("sizes", "backing", "words"), [([8], LINEAR, "holds 0 bytes of data"), ([99], MIRROR, "needs 2 disks")]
)
def test_a_share_that_holds_no_pool_says_why(sizes, backing, words):
    group = Group(sizes, main=thin(50, backing))
    assert not group.changes()
    assert words in group.figures("main").obstacle


def test_failures_are_put_off_for_longer_until_their_basis_changes():
    timetable, attempt = Timetable(lambda: None), Attempt("grow", 1)
    pauses = [timetable.note_failure(attempt) for _ in range(12)]
    assert (pauses[:4], pauses[-1]) == ([0, 2, 4, 8], MAX_PAUSE_SECONDS)
    assert not timetable.may_try(attempt)
    assert timetable.may_try(Attempt("grow", 2))
