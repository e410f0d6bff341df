"""What the controller has to do, worked out from the ledger. Nothing here changes anything."""

from collections.abc import Iterator
from dataclasses import dataclass

from csi_driver.kubernetes.ledger import cached
from csi_driver.kubernetes.ledger.fit import Until, refusals_of
from csi_driver.kubernetes.ledger.ledger import Ledger, Need
from csi_driver.kubernetes.ledger.quantities import quantity


@dataclass(frozen=True)
class SelectNode:
    """Send a restore or a clone to the node of its source."""

    claim: cached.Key
    uid: str
    node: str


@dataclass(frozen=True)
class LabelSnapshot:
    """Record the node that a snapshot has moved to, so that calls find it while that node is silent."""

    name: str
    uid: str
    node: str


@dataclass(frozen=True)
class Warn:
    claim: cached.Key
    uid: str
    reason: str
    message: str


Action = SelectNode | LabelSnapshot | Warn


def waiting_copies(ledger: Ledger) -> Iterator[Need]:
    """The restores and clones that have no volume yet, and whose source's node is known."""
    for key, claim in list(ledger.claims.all.items()):
        waits = claim.source and not claim.volume and not claim.deleting
        if waits and (need := ledger.need(key, claim)) and need.source_node:
            yield need


def steering(ledger: Ledger, need: Need) -> Action | None:
    """The stock scheduler knows nothing of sources, but it keeps to a node that is already selected."""
    if need.claim.size_bytes < need.least_request:
        message = f"ask for at least {quantity(need.least_request)}, which is the size of its source"
        return Warn(need.key, need.claim.uid, "SmallerThanSource", message)
    capacity = ledger.nodes.get(need.source_node)
    if capacity is None or need.claim.node == need.source_node:
        return None
    node = capacity.lease.report.node
    refusal = refusals_of(ledger, [need.unplaced], [node], {}).get(node)
    if refusal is None:
        return SelectNode(need.key, need.claim.uid, node)
    if refusal.until is Until.CHANGE:
        return Warn(need.key, need.claim.uid, "NoRoom", f"its source is on {node}: {refusal.reason}")
    return None


def labels(ledger: Ledger) -> Iterator[Action]:
    """For snapshots whose disks have moved."""
    fresh = [capacity for capacity in ledger.nodes.values() if capacity.is_fresh]
    for (_, name), snapshot in ledger.snapshots.all.items():
        home = ledger.nodes.get(snapshot.node)
        at_home = home and home.is_fresh and snapshot.lv_name in home.names
        if snapshot.lv_name and not at_home:
            holders = [capacity for capacity in fresh if snapshot.lv_name in capacity.names]
            if len(holders) == 1:
                yield LabelSnapshot(name, snapshot.uid, holders[0].lease.node)
