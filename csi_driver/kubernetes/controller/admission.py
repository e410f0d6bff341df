"""Letting a pod's first volume be made only where all of its claims fit, and holding the room for the others.

The extender counts every claim that has a node. Here only those count that were admitted: the stock scheduler
sends a whole burst to one node, where each pod would otherwise be refused for all the others.

Holds are kept in memory, but need not outlive it. A pod that has a volume on a node can run nowhere else, so
its other claims are held there too, and that shows in the API and the reports.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from csi_driver.kubernetes.controller.pods import WaitingPods
from csi_driver.kubernetes.ledger.accounts import NodeCapacity
from csi_driver.kubernetes.ledger.cached import Key
from csi_driver.kubernetes.ledger.fit import NO_REPORT, Refusal, judge, tie_of
from csi_driver.kubernetes.ledger.ledger import Ledger, Need

# After the last call for any of its pod's claims. A call can take two minutes, and is soon repeated.
HOLD_SECONDS = 300.0


@dataclass(frozen=True)
class _Hold:
    uid: str
    node: str
    until: float
    # The claims that were admitted with it, itself included.
    group: tuple[Key, ...]
    # It cannot just go to another node if its room is taken.
    is_tied: bool


class Admission:
    def __init__(self, ledger: Ledger, pods: WaitingPods) -> None:
        self._ledger, self._pods = ledger, pods
        self._holds: dict[Key, _Hold] = {}

    def admit(self, key: Key, node: str) -> Refusal | None:
        """Hold the room of the claim and of its pod's other claims, unless they are refused."""
        self._expire()
        held = self._holds.get(key)
        if held and held.node == node:
            self._hold([self._need(each) for each in held.group if self._node_of_hold(each) == node], node)
            return None
        refusal = None
        # Of several pods that share the claim, one is enough.
        for claims in self._pods.claims_beside(key):
            if (refusal := self.refusal(claims, node, trusts_the_node=True)) is None:
                self._hold([*self.needs(claims)], node)
                break
        return refusal

    def release(self, key: Key, node: str) -> None:
        """Its hold there, and those that were made with it."""
        if self._node_of_hold(key) == node:
            for each in self._holds[key].group:
                if self._node_of_hold(each) == node:
                    del self._holds[each]

    def is_held(self, key: Key) -> bool:
        return key in self._holds

    def needs(self, claims: tuple[Key, ...]) -> list[Need]:
        """Those of these claims that are ours and have no volume, as if no node had been selected."""
        return [need for key in dict.fromkeys(claims) if (need := self._need(key))]

    def refusal(self, claims: tuple[Key, ...], node: str, trusts_the_node: bool = False) -> Refusal | None:
        """`trusts_the_node` leaves a single claim to the node, which knows best, if it can harm no other."""
        needs = self.needs(claims)
        if (capacity := self._ledger.nodes.get(node)) is None:
            return NO_REPORT
        homes = {key: home for key in claims if (home := self._home_of(key, capacity))}
        for key, home in homes.items():
            if home != node:
                return Refusal(f"its pod's claim {key[1]} is on node {home}")
        listed = _listed_names(capacity)
        needs = [need for need in needs if need.claim.csi_name not in listed]
        # A pod that is already here yields only to those that were admitted while it waited.
        held = self._held_on(node, with_followers=not homes)
        fills = {need.claim.fills for need in needs} - {""}
        held = {
            key: need for key, need in held.items() if key not in claims and need.claim.awaits not in fills
        }
        if not needs or (trusts_the_node and len(needs) == 1 and not any(map(self._is_tied, held))):
            return None
        for need in needs:
            if (tie := tie_of(need)) and tie[0] != node:
                return tie[1]
        refusal = judge(self._capacity(node, held), needs, {}, time.time())
        if refusal and len(needs) > 1:
            return refusal._replace(reason=f"for its pod's {len(needs)} claims, {refusal.reason}")
        return refusal

    def is_overdrawn(self, node: str) -> bool:
        """Whether the growth and snapshots that the API asks for would take room that is held for a pod."""
        self._expire()
        if node not in self._ledger.nodes:
            return False
        # Not for a claim that no scheduler has sent here, which may wait for ever.
        held = {
            key: need
            for key, need in self._held_on(node, with_followers=True).items()
            if key in self._holds or self._ledger.claims.all[key].node == node
        }
        capacity = self._capacity(node, held)
        classes = {
            capacity.class_name(held[key].storage_class.class_name) for key in held if self._is_tied(key)
        }
        return any(account.free_bytes < 0 for name, account in capacity.accounts.items() if name in classes)

    def _capacity(self, node: str, held: dict[Key, Need]) -> NodeCapacity:
        capacity = self._ledger.capacity_with(node, {key: need.claim for key, need in held.items()})
        for account in capacity.accounts.values():
            account.promised_bytes -= account.report.returning
        return capacity

    def _need(self, key: Key) -> Need | None:
        claim = self._ledger.claims.all.get(key)
        if claim is None or claim.volume or ("", claim.csi_name) in self._ledger.volumes.all:
            return None
        need = self._ledger.need(key, claim)
        return need.unplaced if need and not need.reserved_volume else None

    def _home_of(self, key: Key, capacity: NodeCapacity) -> str | None:
        """The node that has the claim's volume, or is making it. Only this node's report is looked at."""
        if (claim := self._ledger.claims.all.get(key)) is None:
            return None
        if volume := self._ledger.volumes.all.get(("", claim.volume or claim.csi_name)):
            return volume.node
        if claim.node and claim.node == self._node_of_hold(key):
            return claim.node
        is_listed = claim.node == capacity.lease.node and claim.csi_name in _listed_names(capacity)
        return claim.node if is_listed else None

    def _held_on(self, node: str, with_followers: bool) -> dict[Key, Need]:
        keys = [key for key, each in self._holds.items() if each.node == node]
        keys += self._followers(node) if with_followers else ()
        return {need.key: need for need in self.needs(tuple(keys))}

    def _followers(self, node: str) -> Iterator[Key]:
        """The claims of the waiting pods that have a volume on the node."""
        capacity = self._ledger.nodes[node]
        here = {
            *self._ledger.claims.on(node),
            *(each.claim for each in self._ledger.volumes.on(node).values()),
        }
        for key in here:
            if key and self._pods.uses(key) and self._home_of(key, capacity) == node:
                for claims in self._pods.claims_beside(key):
                    # One that is being made alone is only in the holds.
                    yield from claims if len(claims) > 1 else ()

    def _is_tied(self, key: Key) -> bool:
        return key not in self._holds or self._holds[key].is_tied

    def _node_of_hold(self, key: Key) -> str | None:
        return self._holds[key].node if key in self._holds else None

    def _hold(self, needs: list[Need | None], node: str) -> None:
        group, until = tuple(need.key for need in needs if need), time.monotonic() + HOLD_SECONDS
        for need in filter(None, needs):
            is_tied = bool(need.claim.source) or any(
                len(each) > 1 for each in self._pods.claims_beside(need.key)
            )
            self._holds[need.key] = _Hold(need.claim.uid, node, until, group, is_tied)

    def _expire(self) -> None:
        now, claims = time.monotonic(), self._ledger.claims.all
        self._holds = {
            key: held
            for key, held in self._holds.items()
            if held.until > now and key in claims and claims[key].uid == held.uid and self._need(key)
        }


def _listed_names(capacity: NodeCapacity) -> set[str]:
    return {each.name for account in capacity.accounts.values() for each in account.report.volumes}
