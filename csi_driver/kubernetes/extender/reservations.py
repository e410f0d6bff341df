"""Space that is held for pods between their filter call and the choice of their node.

kube-scheduler does not tell an extender which node it chose. That shows a moment later, on the claims,
and the next pod may be filtered first. Until then a claim is held on every node that passed.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from csi_driver.kubernetes.ledger.accounts import NodeCapacity
from csi_driver.kubernetes.ledger.cached import Key
from csi_driver.kubernetes.ledger.fitting import Held
from csi_driver.kubernetes.ledger.ledger import Need

# Only a scheduler that died before it wrote its choice leaves a hold for so long.
EXPIRY_SECONDS = 60.0
# A claim that is held again and again for so long, and never gets its node, is refused for a while.
RENEWAL_SECONDS, PENALTY_SECONDS = 60.0, 600.0


@dataclass(slots=True)
class _Hold:
    need: Need
    since: float
    # The UIDs of the pods that use the claim.
    pods: set[str]
    # By node.
    parts: dict[str, tuple[Held, int]]
    favourite: str = ""

    def count(self, sign: int) -> None:
        with_hints = sign * bool(self.need.storage_class.required_hints)
        for held, size_bytes in self.parts.values():
            held.size_bytes += sign * size_bytes
            held.volumes += sign
            held.with_hints += with_hints

    def favour(self, node: str) -> None:
        for each, sign in ((self.favourite, -1), (node, 1)):
            if each in self.parts:
                held, size_bytes = self.parts[each]
                held.likely_bytes += sign * size_bytes
        self.favourite = node


class Holds:
    def __init__(self) -> None:
        # By node and class.
        self.sums: defaultdict[tuple[str, str], Held] = defaultdict(Held)
        # By claim, the oldest first.
        self._holds: dict[Key, _Hold] = {}
        # When each claim was first and last held, until it gets its node.
        self._tries: dict[Key, tuple[float, float]] = {}

    @property
    def newest(self) -> float:
        return next(reversed(self._holds.values())).since if self._holds else float("-inf")

    def place(self, pod: str, need: Need, nodes: list[NodeCapacity], now: float) -> None:
        """A claim that several pods use is held once, on every node that passed for any of them."""
        hold = _Hold(need, now, {pod}, {})
        if earlier := self._holds.get(need.key):
            self._drop(need.key)
            hold.pods |= earlier.pods
            hold.parts |= earlier.parts
        for books in nodes:
            node, name = books.lease.node, books.class_name(need.storage_class.class_name)
            hold.parts[node] = self.sums[node, name], books.accounts[name].granted(need.size_bytes)
        self._holds[need.key] = hold
        hold.count(1)
        first, last = self._tries.get(need.key, (now, now))
        self._tries[need.key] = (first if now - last < RENEWAL_SECONDS else now), now

    def is_never_chosen(self, claim: Key, now: float) -> bool:
        """Its node cannot be written, as when its annotations are full. Its holds would block other pods."""
        first, last = self._tries.get(claim, (now, now))
        return last - first > RENEWAL_SECONDS and now - last < PENALTY_SECONDS

    @contextmanager
    def set_aside(self, needs: list[Need]) -> Iterator[None]:
        """Leave these claims out of the sums, so that a pod is not refused for its own claims."""
        own = [self._holds[need.key] for need in needs if need.key in self._holds]
        for hold in own:
            hold.count(-1)
        try:
            yield
        finally:
            for hold in own:
                hold.count(1)

    def favour(self, needs: list[Need], node: str) -> None:
        for need in needs:
            if hold := self._holds.get(need.key):
                hold.favour(node)

    def claims(self) -> set[Key]:
        return set(self._tries)

    def release(self, *, pod: str = "", claim: Key | None = None, now: float | None = None) -> None:
        """Those of a pod, those for a claim, or those that have expired by now."""
        for key, hold in list(self._holds.items()):
            hold.pods.discard(pod)
            if not hold.pods or key == claim or (now is not None and now - hold.since > EXPIRY_SECONDS):
                self._drop(key)
        if claim:
            self._tries.pop(claim, None)
        if not self._holds:
            self.sums.clear()

    def _drop(self, key: Key) -> None:
        hold = self._holds.pop(key)
        hold.favour("")
        hold.count(-1)
