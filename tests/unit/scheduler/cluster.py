"""An extender that is given objects as the API gives them."""

from datetime import UTC, datetime, timedelta

from csi_driver.kubernetes.extender.extender import Extender
from csi_driver.kubernetes.extender.scores import Strategy
from csi_driver.kubernetes.ledger import cached, objects
from csi_driver.kubernetes.ledger.objects import Pod
from tests import api_objects as api
from tests.api_objects import class_report, lease
from tests.pools import GIB

LONG_AGO = datetime.now(UTC) - timedelta(hours=1)


def fact_of(item):
    spec = item.get("spec", {})
    if "volumeSnapshotRef" in spec:
        return cached.Snapshot, objects.key_of(item), objects.snapshot(item)
    if "source" in spec:
        return cached.SnapshotName, objects.key_of(item), objects.snapshot_name(item)
    for sign, kind, read in (
        ("csi", cached.Volume, objects.volume),
        ("resources", cached.Claim, objects.claim),
        ("renewTime", cached.Lease, objects.lease),
    ):
        if sign in spec:
            return kind, objects.key_of(item), read(item)
    return cached.StorageClass, objects.key_of(item), objects.storage_class(item)


class Cluster:
    def __init__(self, *items, strategy=Strategy.SPREAD):
        self.extender = Extender(strategy)
        for kind in cached.KINDS:
            self.extender.update(kind, {}, whole=True)
        self.put(api.storage_class("headroom"), *items)

    def put(self, *items):
        for kind, key, fact in map(fact_of, items):
            self.extender.update(kind, {key: fact})

    def remove(self, item):
        kind, key, _ = fact_of(item)
        self.extender.update(kind, {key: None})

    def submit(self, name, *sizes, **settings):
        self.put(*(api.claim(f"{name}{n}", size, **settings) for n, size in enumerate(sizes)))
        return Pod(name, tuple(("default", f"{name}{n}") for n in range(len(sizes))))

    def refusals(self, *sizes, nodes=("a",), **settings):
        return self.extender.filter(self.submit("probe", *sizes, **settings), list(nodes))

    def free(self, node="a"):
        return self.extender.ledger.nodes[node].accounts["main"].free_bytes


def one_node(*items, **settings):
    return Cluster(lease("a", main=class_report(GIB, **settings)), *items)
