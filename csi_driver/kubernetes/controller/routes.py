"""Which node a call concerns. Nodes are named by their topology value. Nothing here changes anything."""

from csi_driver.errors import Unavailable, WrongState
from csi_driver.kubernetes.ledger.ledger import Ledger
from csi_driver.metadata import ids


def holder_of(ledger: Ledger, id_: str) -> str | None:
    """The one node whose word on this ID counts, even if that is to say that it has no such thing. It may be
    a node that is down or gone. None if the ID is malformed."""
    if ids.kind_of(id_) is None:
        return None
    lv_name, maker = ids.lv_name_of(id_), ids.node_of(id_)
    listing = _listing(ledger, lv_name)
    fresh = [node for node in listing if ledger.nodes[node].is_fresh]
    if fresh == [maker]:
        return maker
    # An ID tells only where it was made, and the disks may have been imported elsewhere since.
    homes = _homes(ledger, lv_name)
    elsewhere = sorted(set(listing) - {maker}) or sorted(homes - {maker})
    candidates = [node for node in fresh if node in homes] or fresh or elsewhere or [maker]
    if len(candidates) > 1:
        raise Unavailable(f"{id_} seems to be on both {candidates[0]} and {candidates[1]}")
    return candidates[0]


def refuse_foreign(ledger: Ledger, id_: str, node: str) -> None:
    """For the ID with which a node answers a create. Another's would give that volume to this claim."""
    lv_name = ids.lv_name_of(id_)
    listing = {each for each in _listing(ledger, lv_name) if ledger.nodes[each].is_fresh}
    if ids.node_of(id_) == node:
        is_own = listing <= {node}
    else:  # The disks have been imported since an earlier try.
        is_own = listing == {node} and _homes(ledger, lv_name) <= {node}
    if not is_own:
        raise WrongState(f"node {node} has answered with {id_[:256]!r}, which is not known to be its own")


def listing_name(ledger: Ledger, csi_name: str) -> list[str]:
    return [
        node
        for node, capacity in ledger.nodes.items()
        for account in capacity.accounts.values()
        if any(each.name == csi_name for each in account.report.volumes)
    ]


def best_for(ledger: Ledger, nodes: list[str], preferred: list[str], class_name: str, size_bytes: int) -> str:
    """For a volume without a claim: the first preferred node that has room, or else the roomiest."""

    def free_bytes(node: str) -> int:
        capacity = ledger.nodes[node]
        account = capacity.accounts.get(capacity.class_name(class_name))
        return account.free_bytes if account else -1

    roomy = (node for node in preferred if node in nodes and free_bytes(node) >= max(1, size_bytes))
    return next(roomy, None) or max(sorted(nodes), key=free_bytes)


def _listing(ledger: Ledger, lv_name: str) -> list[str]:
    return [node for node, each in ledger.nodes.items() if lv_name in each.names]


def _homes(ledger: Ledger, lv_name: str) -> set[str]:
    """Where PersistentVolumes and VolumeSnapshotContents have it."""
    table = ledger.snapshots if lv_name.startswith(ids.Kind.SNAPSHOT) else ledger.volumes
    return {each.node for each in table.all.values() if each.lv_name == lv_name}
