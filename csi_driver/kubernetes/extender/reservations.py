"""Space that is reserved for pods between their filter call and the choice of their node.

kube-scheduler does not tell an extender which node it chose. That shows a moment later, on the claims,
and the next pod may be filtered first. Until then a claim is reserved on every node that passed.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from csi_driver.kubernetes.ledger.accounts import NodeCapacity
from csi_driver.kubernetes.ledger.cached import Key
from csi_driver.kubernetes.ledger.fit import Reserved
from csi_driver.kubernetes.ledger.ledger import Need

# Only a scheduler that died before it wrote its choice leaves a reservation for so long.
EXPIRY_SECONDS = 60.0
# A claim that is held again and again for so long, and never gets its node, is refused for a while.
RENEWAL_SECONDS, PENALTY_SECONDS = 60.0, 600.0


@dataclass(slots=True)
class _Reservation:
    need: Need
    since: float
    # The UIDs of the pods that use the claim.
    pods: set[str]
    # By node.
    parts: dict[str, tuple[Reserved, int]]
    favourite: str = ""
    # What a clone borrows from its source's class. It passes on one node at most.
    loan: tuple[Reserved, int] | None = None

    def count(self, sign: int) -> None:
        with_hints = sign * bool(self.need.storage_class.required_hints)
        for reserved, size_bytes in self.parts.values():
            reserved.size_bytes += sign * size_bytes
            reserved.volumes += sign
            reserved.with_hints += with_hints
        if self.loan:
            self.loan[0].size_bytes += sign * self.loan[1]

    def favour(self, node: str) -> None:
        for each, sign in ((self.favourite, -1), (node, 1)):
            if each in self.parts:
                reserved, size_bytes = self.parts[each]
                reserved.likely_bytes += sign * size_bytes
        self.favourite = node


class Reservations:
    def __init__(self) -> None:
        # By node and class.
        self.sums: defaultdict[tuple[str, str], Reserved] = defaultdict(Reserved)
        # By claim, the oldest first.
        self._reservations: dict[Key, _Reservation] = {}
        # When each claim was first and last held, until it gets its node.
        self._tries: dict[Key, tuple[float, float]] = {}

    @property
    def newest(self) -> float:
        return next(reversed(self._reservations.values())).since if self._reservations else float("-inf")

    def place(self, pod: str, need: Need, nodes: list[NodeCapacity], now: float) -> None:
        """A claim that several pods use is held once, on every node that passed for any of them."""
        reservation = _Reservation(need, now, {pod}, {})
        if earlier := self._reservations.get(need.key):
            self._drop(need.key)
            reservation.pods |= earlier.pods
            reservation.parts |= earlier.parts
        for capacity in nodes:
            node, name = capacity.lease.node, capacity.class_name(need.storage_class.class_name)
            reservation.parts[node] = self.sums[node, name], capacity.accounts[name].granted(need.size_bytes)
            if loan := capacity.loan_for(need.source_lv_name, name):
                reservation.loan = self.sums[node, loan[0]], loan[1]
        self._reservations[need.key] = reservation
        reservation.count(1)
        first, last = self._tries.get(need.key, (now, now))
        self._tries[need.key] = (first if now - last < RENEWAL_SECONDS else now), now

    def is_never_chosen(self, claim: Key, now: float) -> bool:
        """Its node cannot be written, as when its annotations are full. It would block other pods."""
        first, last = self._tries.get(claim, (now, now))
        return last - first > RENEWAL_SECONDS and now - last < PENALTY_SECONDS

    @contextmanager
    def set_aside(self, needs: list[Need]) -> Iterator[None]:
        """Leave these claims out of the sums, so that a pod is not refused for its own claims."""
        own = [self._reservations[need.key] for need in needs if need.key in self._reservations]
        for reservation in own:
            reservation.count(-1)
        try:
            yield
        finally:
            for reservation in own:
                reservation.count(1)

    def favour(self, needs: list[Need], node: str) -> None:
        for need in needs:
            if reservation := self._reservations.get(need.key):
                reservation.favour(node)

    def claims(self) -> set[Key]:
        return set(self._tries)

    def release(self, *, pod: str = "", claim: Key | None = None, now: float | None = None) -> None:
        """Those of a pod, those for a claim, or those that have expired by now."""
        for key, reservation in list(self._reservations.items()):
            reservation.pods.discard(pod)
            has_expired = now is not None and now - reservation.since > EXPIRY_SECONDS
            if not reservation.pods or key == claim or has_expired:
                self._drop(key)
        if claim:
            self._tries.pop(claim, None)
        if not self._reservations:
            self.sums.clear()

    def _drop(self, key: Key) -> None:
        reservation = self._reservations.pop(key)
        reservation.favour("")
        reservation.count(-1)
