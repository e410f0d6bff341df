"""The questions that kube-scheduler asks, answered from the ledger and the reservations."""

import threading
import time

from csi_driver.errors import Busy, InvalidRequest
from csi_driver.kubernetes.extender.reservations import Reservations
from csi_driver.kubernetes.extender.scores import Strategy, scores
from csi_driver.kubernetes.ledger import cached
from csi_driver.kubernetes.ledger.cached import KINDS
from csi_driver.kubernetes.ledger.fit import Refusal, Until, label_of, refusals_of, roomiest_first
from csi_driver.kubernetes.ledger.ledger import Changes, Ledger, Need
from csi_driver.kubernetes.ledger.objects import Pod

# kube-scheduler gives up on a call after five seconds, and schedules nothing else meanwhile.
WAIT_SECONDS = 2.0


class Extender:
    """`Busy` from a call means that the pod should be tried again shortly."""

    def __init__(self, strategy: Strategy) -> None:
        self.ledger = Ledger()
        self._strategy = strategy
        self._reservations = Reservations()
        self._changed = threading.Condition()

    def update(self, kind: type[cached.Cached], changes: Changes, whole: bool = False) -> None:
        with self._changed:
            self.ledger.update(kind, changes, whole)
            if kind is cached.Claim:
                for key in self._reservations.claims():
                    claim = self.ledger.claims.all.get(key)
                    if claim is None or claim.node or claim.volume:
                        self._reservations.release(claim=key)
            if whole or kind in (cached.Claim, cached.StorageClass):
                self._changed.notify_all()

    def fall_behind(self, kind: type[cached.Cached]) -> None:
        with self._changed:
            self.ledger.fall_behind(kind)

    @property
    def ready(self) -> bool:
        return not self.ledger.behind

    def unreadable(self) -> dict[str, int]:
        """How many objects of each kind could not be read."""
        return {KINDS[kind]: len(each) for kind, each in self.ledger.unreadable.items()}

    def filter(self, pod: Pod, nodes: list[str]) -> dict[str, str]:
        """The nodes that are refused, each with the reason."""
        try:
            return self._filter(pod, nodes) if pod.claims else {}
        except InvalidRequest as error:
            return dict.fromkeys(nodes, str(error))

    def _filter(self, pod: Pod, nodes: list[str]) -> dict[str, str]:
        deadline = time.monotonic() + WAIT_SECONDS
        with self._changed:
            self._reservations.release(pod=pod.uid, now=time.monotonic())
            needs = self._awaited_needs(pod, deadline)
            for need in needs:
                if self._reservations.is_never_chosen(need.key, time.monotonic()):
                    raise InvalidRequest(
                        f"claim {need.key[1]} passed for a minute, and no node was written to it"
                    )
            refusals = self._refusals(needs, nodes)
            if doubtful := [node for node, refusal in refusals.items() if refusal.until is Until.CHOICE]:
                self._await_choices(needs, doubtful, min(deadline, self._reservations.newest + WAIT_SECONDS))
                # The ledger has changed meanwhile, so the nodes that passed are judged again too.
                needs = self.ledger.needs(pod.claims)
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
                    capacity = [self.ledger.nodes[label_of(node)] for node in passed]
                    self._reservations.place(pod.uid, need, capacity, time.monotonic())
        return {node: f"{node}: {refusal.reason}" for node, refusal in refusals.items()}

    def prioritize(self, pod: Pod, nodes: list[str]) -> dict[str, int]:
        """Scores, for the nodes that have one."""
        with self._changed:
            needs = [need for need in self.ledger.needs(pod.claims) if not need.claim.node]
            known = self.ledger.nodes
            capacity = {node: known[label_of(node)] for node in nodes if needs and label_of(node) in known}
            by_node = scores(capacity, needs, self._reservations.sums, self._strategy)
            if by_node:
                self._reservations.favour(needs, label_of(max(by_node, key=by_node.__getitem__)))
            return by_node

    def worth_preempting(self, pod: Pod, nodes: list[str]) -> list[str]:
        """The nodes that the pod's claims fit on now. Evicting pods frees no volume."""
        with self._changed:
            try:
                refusals = self._refusals(self.ledger.needs(pod.claims), nodes)
            except (Busy, InvalidRequest):
                return []
        return [node for node in nodes if node not in refusals]

    def reasons(self, pod: Pod) -> list[str]:
        """Why nodes are refused, those with the most room first. It neither waits nor holds anything."""
        with self._changed:
            try:
                needs = self.ledger.needs(pod.claims)
            except InvalidRequest as error:
                return [str(error)]
            refusals = self._refusals(needs, roomiest_first(self.ledger, needs))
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
                return self.ledger.needs(pod.claims)
            except Busy:
                if not self._wait(until):
                    raise

    def _await_choices(self, needs: list[Need], nodes: list[str], until: float) -> None:
        while nodes and self._wait(until):
            nodes = [
                node for node, each in self._refusals(needs, nodes).items() if each.until is Until.CHOICE
            ]

    def _refusals(self, needs: list[Need], nodes: list[str]) -> dict[str, Refusal]:
        with self._reservations.set_aside(needs):
            return refusals_of(self.ledger, needs, nodes, self._reservations.sums)
