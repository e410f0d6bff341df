"""What to do for volumes and snapshots that are not where the API has them. Nothing here changes anything."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from csi_driver.kubernetes.controller.actions import Warn
from csi_driver.kubernetes.controller.swap import Swap
from csi_driver.kubernetes.ledger import cached
from csi_driver.kubernetes.ledger.accounts import NodeCapacity
from csi_driver.kubernetes.ledger.ledger import Ledger
from csi_driver.kubernetes.ledger.watches import CONTENTS, VOLUMES


@dataclass(frozen=True)
class Abandon:
    """Let a deleted object go without its node's answer, provided that the Node has gone too."""

    path: str
    deletion: cached.Deletion
    node: str


def of_volumes(ledger: Ledger) -> Iterator[Swap | Warn | Abandon]:
    strays = dict(_strays(ledger))
    lv_names, holders = {volume.lv_name for volume in strays.values()}, defaultdict(list)
    for capacity in ledger.nodes.values():
        for lv_name in lv_names & capacity.names:
            holders[lv_name].append(capacity)
    for name, volume in strays.items():
        home, claim = ledger.nodes.get(volume.node), ledger.claims.all.get(volume.claim or ("", ""))
        is_used = claim is not None and claim.volume == name
        if found := holders[volume.lv_name]:
            fresh = [each for each in found if each.is_fresh]
            # With the object away, a claim that has yet to be bound to it would get a new, empty volume.
            is_awaited = claim and not claim.volume and not volume.released
            if len(fresh) == 1 and fresh[0] is not home and not is_awaited:
                yield Swap(name, volume.uid, fresh[0].lease.report.node)
        elif home is None and volume.deletion and not is_used:
            yield Abandon(f"{VOLUMES}/{name}", volume.deletion, volume.node)
        elif home and volume.claim and claim and is_used and not claim.deleting and _is_lost(home, volume):
            message = (
                f"its volume is no longer on node {home.lease.report.node}, and no other node has it. If "
                "the disks have gone to another node, run `headroom import` there. If not, the data is lost: "
                "delete this claim and then its pod, so that both can be made anew"
            )
            yield Warn(volume.claim, claim.uid, "VolumeLost", message)


def _strays(ledger: Ledger) -> Iterator[tuple[str, cached.Volume]]:
    """By name, the PersistentVolumes whose node has no fresh report, or one that lacks their volume."""
    for node in ledger.volumes.nodes():
        home = ledger.nodes.get(node)
        absent = home.absent if home and home.is_fresh else None
        if absent is None or absent:
            for (_, name), volume in ledger.volumes.on(node).items():
                if absent is None or volume.lv_name in absent:
                    yield name, volume


def _is_lost(home: NodeCapacity, volume: cached.Volume) -> bool:
    """A class may have been given another group since, while the volume's own is merely not served."""
    names = [volume.class_name] if volume.class_name else list(home.accounts)
    reports = [home.accounts[name].report for name in names if name in home.accounts]
    in_its_group = any(volume.group in ("", each.group) for each in reports)
    return home.is_fresh and in_its_group and all(home.would_list(each, volume.created) for each in reports)


def of_snapshots(ledger: Ledger) -> Iterator[Abandon]:
    for (_, name), snapshot in ledger.snapshots.all.items():
        is_silent = snapshot.node and snapshot.node not in ledger.nodes
        if snapshot.deletion and is_silent and not ledger.is_listed(snapshot.lv_name):
            yield Abandon(f"{CONTENTS}/{name}", snapshot.deletion, snapshot.node)
