"""Keeping the stock scheduler from choosing the same node again for a pod that was sent back.

It compares each claim by itself with a node's published `maximumVolumeSize`. So for a while, the nodes that
cannot take all of the pod's claims publish a size just below its largest. The scheduler then chooses among
the others, by all of its own rules. Selecting a node for it could put its volumes where the pod cannot run.

That also keeps other large claims off those nodes. So a detour is short, is taken only if some node has room,
and is repeated ever more rarely.
"""

import time
from dataclasses import dataclass, field

from csi_driver.kubernetes.controller.admission import Admission
from csi_driver.kubernetes.ledger.cached import Key
from csi_driver.kubernetes.ledger.fit import Until, judge
from csi_driver.kubernetes.ledger.ledger import Ledger
from csi_driver.waiting import backoff

# The scheduler tries a pod again within ten seconds, and a thousand figures take as long to publish.
DETOUR_SECONDS = 30.0
MAX_REST_SECONDS = 300.0


@dataclass
class _Detour:
    until: float = 0
    not_before: float = 0
    count: int = 0
    # The nodes that have themselves refused, whatever the ledger says of them, and until when that counts.
    refused_by: dict[str, float] = field(default_factory=dict)


class Detours:
    def __init__(self, ledger: Ledger, admission: Admission) -> None:
        self._ledger, self._admission = ledger, admission
        # By the claims of a pod, the oldest first.
        self._detours: dict[tuple[Key, ...], _Detour] = {}

    def begin(self, claims: tuple[Key, ...], refused_by: str | None) -> None:
        now = time.monotonic()
        self._detours = {
            key: each
            for key, each in self._detours.items()
            if now < each.not_before + MAX_REST_SECONDS and self._admission.needs(key)
        }
        detour = self._detours.setdefault(claims, _Detour(not_before=now))
        if refused_by:
            detour.refused_by[refused_by] = now + DETOUR_SECONDS
        needs = self._admission.needs(claims)
        # A copy has only one node to go to, and is steered there.
        if now < detour.not_before or not needs or any(need.claim.source for need in needs):
            return
        others = (each for node, each in self._ledger.nodes.items() if not self.has_refused(claims, node))
        refusals = (judge(each, needs, {}, time.time()) for each in others)
        if any(each is None or each.until is not Until.CHANGE for each in refusals):
            detour.count += 1
            detour.until = now + DETOUR_SECONDS
            detour.not_before = detour.until + backoff(detour.count, DETOUR_SECONDS / 2, MAX_REST_SECONDS)

    def has_refused(self, claims: tuple[Key, ...], node: str) -> bool:
        detour = self._detours.get(claims)
        return detour is not None and detour.refused_by.get(node, 0) > time.monotonic()

    def largest_claim(self, node: str, class_name: str) -> int | None:
        """What the class should publish at most. No detour bars an earlier one's pod where that fits."""
        capacity, now = self._ledger.nodes.get(node), time.monotonic()
        limits, needed = [], 0
        for claims, detour in self._detours.items():
            needs = self._admission.needs(claims) if detour.until > now else []
            if capacity is None or not needs or any(self._admission.held_on(need.key) for need in needs):
                continue
            own = [need for need in needs if capacity.class_name(need.storage_class.class_name) == class_name]
            if not own:
                continue
            size_bytes = max(need.claim.size_bytes for need in own)
            refusal = self._admission.refusal(claims, node)
            if not self.has_refused(claims, node) and (refusal is None or refusal.until is not Until.CHANGE):
                needed = max(needed, size_bytes)
            elif needed < size_bytes == max(need.claim.size_bytes for need in needs):
                limits.append(size_bytes - 1)
        return min(limits, default=None)
