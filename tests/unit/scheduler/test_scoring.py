"""How the nodes that pass are ranked."""

import pytest

from csi_driver.kubernetes.extender.scores import Strategy
from tests import api_objects as api
from tests.api_objects import class_report, lease
from tests.pools import GIB, MIB
from tests.unit.scheduler.cluster import Cluster


def three_nodes(strategy, *items):
    used = {"a": 400 * MIB, "b": 404 * MIB, "c": 0}
    leases = (lease(n, location=f"{n}.dc1", main=class_report(GIB, {n: size})) for n, size in used.items())
    return Cluster(*leases, *items, strategy=strategy)


def ranking(cluster, name="pod", size="300Mi", **settings):
    pod = cluster.submit(name, size, **settings)
    assert cluster.extender.filter(pod, list("abc")) == {}
    scores = cluster.extender.prioritize(pod, list("abc"))
    assert sorted(scores.values())[-2] < max(scores.values()) == 10
    return "".join(sorted(scores, key=scores.get, reverse=True))


def test_pack_prefers_the_fullest_and_spread_the_emptiest():
    assert ranking(three_nodes(Strategy.PACK)) == "bac"
    assert ranking(three_nodes(Strategy.SPREAD))[0] == "c"


def test_a_burst_is_spread_before_any_choice_shows():
    cluster = Cluster(*(lease(node, main=class_report(GIB)) for node in "abc"))
    assert {ranking(cluster, name)[0] for name in "xyz"} == set("abc")


@pytest.mark.parametrize("hints", ["location=b.dc1", "near=@db", f"near={api.lv_name_of('b')}.b"])
def test_a_wish_outweighs_the_strategy(hints):
    cluster = three_nodes(Strategy.SPREAD, api.storage_class("wish", hints=hints))
    cluster.put(api.storage_class("db", hints="group=db"), api.claim("member", 1, "db", node="b"))
    assert ranking(cluster, storage_class="wish")[0] == "b"
