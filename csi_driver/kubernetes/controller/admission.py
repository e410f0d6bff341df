"""Letting a pod's first volume be made only where all of its claims fit, and holding the room for the others.

The extender counts every claim that has a node. Here only those count that were admitted: the stock scheduler
sends a whole burst to one node, where each pod would otherwise be refused for all the others.

Holds are kept in memory, but need not outlive it. A pod that has just got a volume on a node can run
nowhere else, so its other claims are held there too, and that shows in the API and the reports.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from csi_driver.kubernetes.controller.pods import WaitingPods
from csi_driver.kubernetes.ledger import cached
from csi_driver.kubernetes.ledger.accounts import NodeCapacity
from csi_driver.kubernetes.ledger.cached import Key
from csi_driver.kubernetes.ledger.fit import NO_REPORT, Refusal, Until, judge, tie_of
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
            self._hold([self._need(each) for each in held.group if self.held_on(each) == node], node)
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
        if self.held_on(key) == node:
            for each in self._holds[key].group:
                if self.held_on(each) == node:
                    del self._holds[each]

    def held_on(self, key: Key) -> str | None:
        return self._holds[key].node if key in self._holds else None

    def needs(self, claims: tuple[Key, ...]) -> list[Need]:
        """Those of these claims that are ours and have no volume, as if no node had been selected."""
        return [need for key in dict.fromkeys(claims) if (need := self._need(key))]

    def refusal(self, claims: tuple[Key, ...], node: str, trusts_the_node: bool = False) -> Refusal | None:
        """`trusts_the_node` leaves a single claim to the node, which knows best, if it can harm no other."""
        needs = self.needs(claims)
        if (capacity := self._ledger.nodes.get(node)) is None:
            return NO_REPORT
        unreadable = self._ledger.unreadable[cached.Claim]
        if unseen := [key for key in claims if key not in self._ledger.claims.all and key not in unreadable]:
            return Refusal(f"its pod's claim {unseen[0][1]} is not there yet", Until.REPORT)
        homes = {key: home for key in claims if (home := self._home_of(key, capacity))}
        for key, home in homes.items():
            if home != node:
                return Refusal(f"its pod's claim {key[1]} is on node {home}")
        needs = self._unlisted(needs, node)
        # A pod that is already here yields only to those that were admitted while it waited.
        held = self._claims_held(node, with_followers=not homes)
        fills = {need.claim.fills for need in needs} - {""}
        held = {
            key: need for key, need in held.items() if key not in claims and need.claim.awaits not in fills
        }
        if not needs or (trusts_the_node and len(needs) == 1 and not any(map(self._is_tied, held))):
            return None
        for need in needs:
            # The clone of one of its pod's own claims follows that.
            follows = (
                need.claim.source and not need.claim.source.is_snapshot and need.claim.source.key in claims
            )
            if not follows and (tie := tie_of(need)) and tie[0] != node:
                return tie[1]
        refusal = judge(self._capacity(node, held), needs, {}, time.time())
        if refusal and len(needs) > 1:
            return refusal._replace(reason=f"for its pod's {len(needs)} claims, {refusal.reason}")
        return refusal

    def would_take_held_room(self, node: str, lv_name: str, new_size: int | None) -> bool:
        """Whether that volume's growth, or with no size its snapshot, could leave a pod without its room. The
        ledger may have counted it already, but it is only asked to wait for a moment."""
        self._expire()
        if node not in self._ledger.nodes:
            return False
        held = self._claims_held(node, with_followers=True)
        capacity = self._capacity(node, held)
        tied = {capacity.class_name(held[key].storage_class.class_name) for key in held if self._is_tied(key)}
        for name, account in capacity.accounts.items():
            report = account.report
            if tied & {name, *report.shares_with}:
                for each in (each for each in report.volumes if each.lv_name == lv_name):
                    more = (
                        each.size_bytes if new_size is None else account.granted(new_size) - each.size_bytes
                    )
                    return more > 0 and (more > account.free_bytes or bool(report.shares_with))
        return False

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
        if claim.node and claim.node == self.held_on(key):
            return claim.node
        is_listed = claim.node == capacity.lease.node and claim.csi_name in _listed_names(capacity)
        return claim.node if is_listed else None

    def _claims_held(self, node: str, with_followers: bool) -> dict[Key, Need]:
        held = {
            need.key: need
            for need in self.needs(tuple(key for key in self._holds if self.held_on(key) == node))
        }
        for claims in self._pods_begun_on(node) if with_followers else ():
            # Claims that do not fit are held by nobody, or any user could close a node.
            if needs := [need for need in self.needs(claims) if need.key not in held]:
                refusal = judge(self._capacity(node, held), self._unlisted(needs, node), {}, time.time())
                if refusal is None or refusal.until is not Until.CHANGE:
                    held |= {need.key: need for need in needs}
        return held

    def _pods_begun_on(self, node: str) -> Iterator[tuple[Key, ...]]:
        """The claims of each waiting pod that has several, and has lately got the volume of one here."""
        ledger, since = self._ledger, time.time() - HOLD_SECONDS
        for key, claim in ledger.claims.on(node).items():
            if self._pods.uses(key) and self._home_of(key, ledger.nodes[node]) == node:
                volume = ledger.volumes.all.get(("", claim.volume or claim.csi_name))
                for claims in self._pods.claims_beside(key):
                    is_coming = any(ledger.claims.all[need.key].node == node for need in self.needs(claims))
                    if len(claims) > 1 and (volume is None or volume.created > since or is_coming):
                        yield claims

    def _unlisted(self, needs: list[Need], node: str) -> list[Need]:
        listed = _listed_names(self._ledger.nodes[node])
        return [need for need in needs if need.claim.csi_name not in listed]

    def _is_tied(self, key: Key) -> bool:
        return key not in self._holds or self._holds[key].is_tied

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
