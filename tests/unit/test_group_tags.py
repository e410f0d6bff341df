"""A group's tags as one value."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from csi_driver.capacity import Run
from csi_driver.capacity.sharing import Sharing
from csi_driver.metadata import Action, group_tags
from csi_driver.metadata.orders import Former, Order

EMPTY = group_tags.parse(frozenset())
disks = st.sampled_from(["aaaa-1", "bbbb-2", "cccc-3"])
names = st.sampled_from(["main", "pool0_tdata", "a.b-c"])
paths = st.sampled_from(["/dev/sdb", "/dev/disk/by-path/pci-0000:00:1f.2 é"])
by_run = st.dictionaries(st.builds(Run, disks, st.integers(0, 9), st.integers(1, 9)), names, max_size=3)
orders = st.builds(
    Order,
    disk=disks,
    action=st.sampled_from(Action),
    onto=st.just("") | disks,
    path=paths,
    lose=st.frozensets(disks),
    move=st.frozensets(disks),
    disk_tags=st.frozensets(names),
)
formers = st.builds(
    Former, disks, st.integers(1, 1 << 31), st.just(Action.DRAIN), st.booleans(), disks, paths
)
sharings = st.builds(Sharing, st.just((frozenset({"aaaa-1"}), frozenset({"bbbb-2"}))), st.sampled_from("01"))
changes = st.fixed_dictionaries(
    {},
    optional={
        "sharing": st.dictionaries(names, sharings),
        "spare": by_run,
        "unwiped": by_run,
        "reuse": by_run,
        "paced": st.booleans(),
        "orders": st.lists(orders, max_size=2).map(lambda found: {each.disk: each for each in found}),
        "former": st.lists(formers, max_size=2).map(lambda found: {each.disk: each for each in found}),
        "rebuilding": st.frozensets(names),
        "halted": st.frozensets(names),
        "stuck": st.sampled_from(["", "cannot move vol_1: it gave errors (100%)"]),
    },
)
UNKNOWN = frozenset({"backup", "headroom.later=1", "headroom.later:aaaa-1=2", "headroom.sharing=9:main:x:y"})


@given(changes, changes)
def test_what_is_stored_is_read_back_and_unknown_tags_stay(first, second):
    tags = group_tags.parse(UNKNOWN)
    for each in (first, second):
        wanted = replace(tags, **each)
        tags = group_tags.parse(wanted.to_store())
        assert replace(tags, stored=wanted.stored) == wanted
        assert tags.stored >= UNKNOWN
        assert tags.to_store() == tags.stored


def test_a_damaged_leg_assignment_counts_as_none_and_is_replaced_whole():
    tags = group_tags.parse(frozenset({"headroom.sharing=1:main:x:a/b", "headroom.sharing=1:main:y:b/a"}))
    assert tags.sharing == {}
    sharing = Sharing((frozenset("a"), frozenset("b")), "z")
    assert replace(tags, sharing={"main": sharing}).to_store() == {"headroom.sharing=1:main:z:a/b"}


def test_extents_that_are_listed_again_keep_their_class():
    tags = EMPTY.with_unwiped([Run("a", 2, 2)], "main").with_unwiped([Run("a", 0, 6)])
    assert tags.unwiped == {Run("a", 0, 2): "-", Run("a", 2, 2): "main", Run("a", 4, 2): "-"}


def test_only_the_last_order_takes_the_shared_tags_along():
    tags = EMPTY.with_orders(Order("a", Action.DRAIN), Order("b", Action.FORGET))
    tags = replace(tags, rebuilding=frozenset({"vol"}))
    assert tags.with_order_ended("a").rebuilding == {"vol"}
    assert tags.with_order_ended("a").with_order_ended("b").to_store() == frozenset()
