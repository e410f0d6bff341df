"""Space that is held for pods between their filter call and the choice of their node.

kube-scheduler does not tell an extender which node it chose. That shows a moment later, on the claims,
and the next pod may be filtered first. Until then a claim is held on every node that passed.
"""

from collections import defaultdict
from dataclasses import dataclass

from csi_driver.scheduler.accounts import NodeBooks
from csi_driver.scheduler.facts import Key
from csi_driver.scheduler.ledger import Need

# Only a scheduler that died before it wrote its choice leaves a hold for so long.
EXPIRY_SECONDS = 60.0


@dataclass(slots=True)
class Held:
    """The sum of the holds on one class of one node."""

    size_bytes: int = 0
    volumes: int = 0
    with_hints: int = 0
    # Of the holds for which this node had the best score.
    likely_bytes: int = 0


@dataclass(slots=True)
class _Hold:
    need: Need
    since: float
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
        # By pod UID and claim, the oldest first.
        self._holds: dict[tuple[str, Key], _Hold] = {}

    @property
    def newest(self) -> float:
        return next(reversed(self._holds.values())).since if self._holds else float("-inf")

    def place(self, pod: str, need: Need, nodes: list[NodeBooks], now: float) -> None:
        parts = {}
        for books in nodes:
            node, name = books.lease.node, books.class_name(need.storage_class.class_name)
            parts[node] = self.sums[node, name], books.accounts[name].granted(need.size_bytes)
        hold = self._holds[pod, need.key] = _Hold(need, now, parts)
        hold.count(1)

    def favour(self, pod: str, needs: list[Need], node: str) -> None:
        for need in needs:
            if hold := self._holds.get((pod, need.key)):
                hold.favour(node)

    def claims(self) -> set[Key]:
        return {claim for _, claim in self._holds}

    def release(self, *, pod: str | None = None, claim: Key | None = None, now: float | None = None) -> None:
        """Those of a pod, those for a claim, or those that have expired by now."""
        for key, hold in list(self._holds.items()):
            if key[0] == pod or key[1] == claim or (now is not None and now - hold.since > EXPIRY_SECONDS):
                del self._holds[key]
                hold.favour("")
                hold.count(-1)
        if not self._holds:
            self.sums.clear()
