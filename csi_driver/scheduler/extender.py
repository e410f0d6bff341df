"""The two questions that kube-scheduler asks, answered from the ledger and the holds."""

import threading
import time
from collections.abc import Mapping
from functools import lru_cache

from csi_driver.errors import Busy
from csi_driver.scheduler import facts, scoring
from csi_driver.scheduler.accounts import NodeBooks
from csi_driver.scheduler.fitting import Refusal, Until, judge
from csi_driver.scheduler.holds import Holds
from csi_driver.scheduler.ledger import Ledger, Need
from csi_driver.scheduler.pods import Pod
from csi_driver.volumes import ids

# kube-scheduler gives up on a call after five seconds, and schedules nothing else meanwhile.
WAIT_SECONDS = 2.0

KINDS: dict[type[facts.Fact], str] = {
    facts.StorageClass: "StorageClasses",
    facts.Claim: "PersistentVolumeClaims",
    facts.Volume: "PersistentVolumes",
    facts.Snapshot: "VolumeSnapshotContents",
    facts.Lease: "Leases",
}

_label = lru_cache(maxsize=1 << 14)(ids.node_label)


class Extender:
    """`Busy` from a call means that the pod should be tried again shortly."""

    def __init__(self, strategy: scoring.Strategy) -> None:
        self.ledger = Ledger()
        self._strategy = strategy
        self._holds = Holds()
        self._behind: set[type[facts.Fact]] = set(KINDS)
        self._changed = threading.Condition()

    def update(
        self, kind: type[facts.Fact], changes: Mapping[facts.Key, facts.Fact | None], whole: bool = False
    ) -> None:
        with self._changed:
            self.ledger.update(kind, changes, whole)
            if whole:
                self._behind.discard(kind)
            if kind is facts.Claim:
                for key in self._holds.claims():
                    claim = self.ledger.claims.all.get(key)
                    if claim is None or claim.node or claim.volume:
                        self._holds.release(claim=key)
            if whole or kind in (facts.Claim, facts.StorageClass):
                self._changed.notify_all()

    def fall_behind(self, kind: type[facts.Fact]) -> None:
        """Place no claim until the whole of this kind has been given again."""
        with self._changed:
            self._behind.add(kind)

    @property
    def ready(self) -> bool:
        return not self._behind

    def filter(self, pod: Pod, nodes: list[str]) -> dict[str, str]:
        """The nodes that are refused, each with the reason."""
        if not pod.claims:
            return {}
        deadline = time.monotonic() + WAIT_SECONDS
        with self._changed:
            self._holds.release(pod=pod.uid, now=time.monotonic())
            needs = self._awaited_needs(pod, deadline)
            refusals = self._refusals(needs, nodes)
            if doubtful := [node for node, refusal in refusals.items() if refusal.until is Until.CHOICE]:
                self._await_choices(needs, doubtful, min(deadline, self._holds.newest + WAIT_SECONDS))
                # The books have moved meanwhile, so the nodes that passed are judged again too.
                needs = self._needs(pod)
                refusals = {node: each for node, each in refusals.items() if each.until is Until.CHANGE}
                refusals |= self._refusals(needs, [node for node in nodes if node not in refusals])
            passed = [node for node in nodes if node not in refusals]
            if not passed:
                # After a refusal kube-scheduler waits for long, and after an error only for seconds.
                for node, refusal in refusals.items():
                    if refusal.until is not Until.CHANGE:
                        raise Busy(f"{node}: {refusal.reason}")
            for need in needs:
                if passed and not need.claim.node:
                    books = [self.ledger.nodes[_label(node)] for node in passed]
                    self._holds.place(pod.uid, need, books, time.monotonic())
        return {node: f"{node}: {refusal.reason}" for node, refusal in refusals.items()}

    def prioritize(self, pod: Pod, nodes: list[str]) -> dict[str, int]:
        """Scores, for the nodes that have one."""
        with self._changed:
            needs = [need for need in self._needs(pod) if not need.claim.node]
            known = self.ledger.nodes
            books = {node: known[_label(node)] for node in nodes if needs and _label(node) in known}
            scores = scoring.scores(books, needs, self._holds.sums, self._strategy)
            if scores:
                self._holds.favour(pod.uid, needs, _label(max(scores, key=scores.__getitem__)))
            return scores

    def reasons(self, pod: Pod) -> list[str]:
        """Why nodes are refused, those with the most room first. It neither waits nor holds anything."""
        with self._changed:
            needs = self._needs(pod)

            def free_bytes(books: NodeBooks) -> int:
                names = {books.class_name(need.storage_class.class_name) for need in needs}
                return sum(books.accounts[name].free_bytes for name in names & books.accounts.keys())

            ranked = sorted(self.ledger.nodes.values(), key=lambda each: (-free_bytes(each), each.lease.node))
            refusals = self._refusals(needs, [books.lease.report.node for books in ranked])
        return [f"{node}: {each.reason}" for node, each in refusals.items() if each.until is Until.CHANGE]

    def _wait(self, until: float) -> bool:
        seconds = until - time.monotonic()
        if seconds > 0:
            self._changed.wait(seconds)
        return seconds > 0

    def _awaited_needs(self, pod: Pod, until: float) -> list[Need]:
        """kube-scheduler's watch may be a moment ahead of ours."""
        while True:
            try:
                return self._needs(pod)
            except Busy:
                if not self._wait(until):
                    raise

    def _await_choices(self, needs: list[Need], nodes: list[str], until: float) -> None:
        while nodes and self._wait(until):
            nodes = [
                node for node, each in self._refusals(needs, nodes).items() if each.until is Until.CHOICE
            ]

    def _needs(self, pod: Pod) -> list[Need]:
        needs = []
        for key in dict.fromkeys(pod.claims):
            claim = self.ledger.claims.all.get(key)
            if claim is None:
                raise Busy(f"the ledger has not yet seen claim {key[1]}")
            if claim.volume:
                continue
            if ("", claim.storage_class) not in self.ledger.storage_classes.all:
                raise Busy(f"the ledger has not yet seen the StorageClass of claim {key[1]}")
            if need := self.ledger.need(key, claim):
                needs.append(need)
        if needs and self._behind:
            raise Busy(f"the ledger is reading {', '.join(sorted(KINDS[kind] for kind in self._behind))}")
        return needs

    def _refusals(self, needs: list[Need], nodes: list[str]) -> dict[str, Refusal]:
        # A claim that has its node is in that node's books already.
        new = [need for need in needs if not need.claim.node]
        ties = [tie for need in needs if (tie := _tie(need))]
        refusals, now = {}, time.time()
        for node in nodes:
            label = _label(node)
            refusal = next((why for only, why in ties if only != label), None) if ties else None
            if new and not refusal:
                books = self.ledger.nodes.get(label)
                refusal = judge(books, new, self._holds.sums, now) if books else _NO_REPORT
            if refusal:
                refusals[node] = refusal
        return refusals


_NO_REPORT = Refusal("no Headroom driver has reported from it")


def _tie(need: Need) -> tuple[str, Refusal] | None:
    """The only node that the claim can go to, if any, and the refusal for all others."""
    claim, name = need.claim, need.key[1]
    if claim.node:
        return claim.node, Refusal(f"claim {name} is being made on {claim.node}", Until.REPORT)
    if need.storage_class.problem:
        return "", Refusal(f"StorageClass {claim.storage_class}: {need.storage_class.problem}")
    if claim.source:
        where = (
            f"is on {need.source_node}" if need.source_node else "is not yet a Headroom volume or snapshot"
        )
        return need.source_node, Refusal(f"the source of claim {name}, {claim.source.key[1]}, {where}")
    return None
