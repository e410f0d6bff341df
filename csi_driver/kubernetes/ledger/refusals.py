"""Which nodes cannot take a pod's claims, and why."""

import time
from collections.abc import Mapping
from functools import lru_cache

from csi_driver.kubernetes.ledger.accounts import NodeCapacity
from csi_driver.kubernetes.ledger.fit import Refusal, Reserved, Until, judge
from csi_driver.kubernetes.ledger.ledger import Ledger, Need
from csi_driver.metadata import ids

label_of = lru_cache(maxsize=1 << 14)(ids.node_label)

_NO_REPORT = Refusal("no Headroom driver has reported from it")


def refusals_of(
    ledger: Ledger, needs: list[Need], nodes: list[str], reserved: Mapping[tuple[str, str], Reserved]
) -> dict[str, Refusal]:
    # A claim that has its node is counted on that node already.
    new = [need for need in needs if not need.claim.node]
    ties = [tie for need in needs if (tie := _tie(need))]
    refusals, now = {}, time.time()
    for node in nodes:
        label = label_of(node)
        refusal = next((why for only, why in ties if only != label), None) if ties else None
        if new and not refusal:
            capacity = ledger.nodes.get(label)
            refusal = judge(capacity, new, reserved, now) if capacity else _NO_REPORT
        if refusal:
            refusals[node] = refusal
    return refusals


def roomiest_first(ledger: Ledger, needs: list[Need]) -> list[str]:
    """The names of the nodes that have reported."""

    def free_bytes(capacity: NodeCapacity) -> int:
        names = {capacity.class_name(need.storage_class.class_name) for need in needs}
        return sum(capacity.accounts[name].free_bytes for name in names & capacity.accounts.keys())

    ranked = sorted(ledger.nodes.values(), key=lambda each: (-free_bytes(each), each.lease.node))
    return [capacity.lease.report.node for capacity in ranked]


def _tie(need: Need) -> tuple[str, Refusal] | None:
    """The only node that the claim can go to, if any, and the refusal for all others."""
    claim, name = need.claim, need.key[1]
    if claim.node:
        return claim.node, Refusal(f"claim {name} is being made on {claim.node}", Until.REPORT)
    if need.reserved_volume:
        # kube-scheduler would have an empty volume made on any node that the reserved one is not on.
        reason = f"claim {name} is not yet bound to {need.reserved_volume}, which is reserved for it"
        return "", Refusal(reason, Until.REPORT)
    if need.storage_class.problem:
        return "", Refusal(f"StorageClass {claim.storage_class}: {need.storage_class.problem}")
    if claim.source:
        where = (
            f"is on {need.source_node}" if need.source_node else "is not yet a Headroom volume or snapshot"
        )
        return need.source_node, Refusal(f"the source of claim {name}, {claim.source.key[1]}, {where}")
    return None
