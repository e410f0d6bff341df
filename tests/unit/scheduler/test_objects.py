"""Reading quantities, and objects that cannot be read."""

import logging
from fractions import Fraction
from math import ceil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from csi_driver.kubernetes.ledger import cached, watches
from csi_driver.kubernetes.ledger.objects import Pod
from csi_driver.kubernetes.ledger.quantities import MAX_BYTES, bytes_of
from tests import api_objects as api
from tests import quantities
from tests.pools import GIB
from tests.unit.scheduler.cluster import one_node

FEEDS = {feed.kind: feed for feed in watches.feeds("headroom")}


@given(quantities.PARTS)
def test_a_quantity_is_rounded_up_to_a_byte(parts):
    number, suffix = parts
    exact = Fraction(number) * Fraction(quantities.SUFFIXES.get(suffix) or f"1{suffix}")
    assert bytes_of(number + suffix) == min(ceil(exact), MAX_BYTES)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1E", 10**18),
        ("1E9", 10**9),
        ("1e2000000000", MAX_BYTES),
        ("1e-2000000000", 1),
        ("1e4294967299", 1000),
        pytest.param("9" * 10**6, MAX_BYTES, id="long"),
    ],
)
def test_extreme_quantities(text, size):
    assert bytes_of(text) == size


def places_in(value):
    for key in list(value if isinstance(value, dict) else range(len(value))):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@given(st.data())
def test_a_damaged_object_affects_only_the_pods_that_use_it(data):
    kind, item = data.draw(
        st.sampled_from(
            [
                (cached.Claim, api.claim("odd", GIB, node="b", dataSource={"kind": "X", "name": "x"})),
                (cached.Volume, api.volume("odd", GIB, "b")),
                (cached.Snapshot, api.snapshot_content("odd", "odd", "b", GIB)),
                (cached.StorageClass, api.storage_class("odd", hints="near=x")),
                (cached.Lease, api.lease("b", main=api.class_report(GIB))),
            ]
        )
    )
    name = item["metadata"].get("namespace", ""), item["metadata"]["name"]
    parent, key = data.draw(
        st.sampled_from(
            [each for each in places_in(item) if each[1] not in ("metadata", "name", "namespace")]
        )
    )
    if data.draw(st.booleans()) and isinstance(parent[key], str):
        parent[key] = data.draw(st.text(min_size=2))
    else:
        del parent[key]
    cluster = one_node()
    cluster.extender.update(kind, {name: FEEDS[kind].read(item)})
    assert cluster.refusals(GIB) == {}


def test_an_unreadable_claim_is_logged_counted_and_named_to_its_pod(caplog):
    cluster, key = one_node(), ("default", "odd")
    with caplog.at_level(logging.WARNING):
        cluster.extender.update(cached.Claim, {key: FEEDS[cached.Claim].read(api.claim("odd", "1Zi"))})
    assert "cannot read default/odd" in caplog.text
    assert cluster.extender.unreadable()["PersistentVolumeClaims"] == 1
    assert cluster.extender.filter(Pod("pod", (key,)), ["a"]) == {
        "a": "Headroom cannot read claim odd: ValueError: '1Zi' is not a quantity"
    }
    assert cluster.refusals(GIB) == {}
    cluster.put(api.claim("odd", "1Mi"))
    assert not any(cluster.extender.unreadable().values())
