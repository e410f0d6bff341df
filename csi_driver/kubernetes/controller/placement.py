"""What a CSI call asks of the ledger, with the waiting and the requests that this takes."""

import asyncio
import time
from collections.abc import Callable

from csi_driver.errors import Busy, Exhausted, Unavailable
from csi_driver.kubernetes.api import Api
from csi_driver.kubernetes.controller.admission import Admission
from csi_driver.kubernetes.controller.detours import Detours
from csi_driver.kubernetes.controller.pods import WaitingPods
from csi_driver.kubernetes.ledger import cached, objects, watches
from csi_driver.kubernetes.ledger.cached import Key
from csi_driver.kubernetes.ledger.fit import Until, label_of, roomiest_first
from csi_driver.kubernetes.ledger.ledger import Ledger
from csi_driver.metadata import ids
from csi_driver.waiting import time_left

PAUSE_SECONDS = 0.1
GATHER_SECONDS = 0.05
# For a watch to catch up, and for another pod's volumes. A call that waits keeps one of a sidecar's threads.
WAIT_SECONDS = 20.0


class Placement:
    def __init__(self, api: Api, ledger: Ledger) -> None:
        self.ledger, self._api, self.pods = ledger, api, WaitingPods()
        self._next_lists: dict[str, asyncio.Task[set[Key]]] = {}
        self._admission = Admission(ledger, self.pods)
        self.detours = Detours(ledger, self._admission)

    async def follow_pods(self) -> None:
        """Never returns."""
        await watches.follow_one(self._api, self.pods, watches.WAITING_PODS)

    async def caught_up(self) -> None:
        if not await _until(lambda: not self.ledger.behind and not self.pods.is_behind):
            raise Unavailable("the controller cannot read the Kubernetes API")

    async def is_claim(self, key: Key, csi_name: str) -> bool:
        """Whether the volume is for a claim that the ledger can follow."""

        def is_known() -> bool:
            return key in self.ledger.claims.all and self.ledger.claims.all[key].csi_name == csi_name

        if is_known():
            return True
        if not all(map(objects.NAME.fullmatch, key)) or key in self.ledger.unreadable[cached.Claim]:
            return False
        # The provisioner's watch may be a moment ahead of ours, and it goes on with a deleted claim.
        await asyncio.sleep(GATHER_SECONDS)
        if is_known():
            return True
        found = await self._api.find(objects.claim_path(key))
        if found is None or csi_name != f"pvc-{found['metadata']['uid']}":
            return False
        if not await _until(is_known):
            raise Busy(f"the ledger has not yet seen claim {key[1]}")
        return True

    async def select(self, key: Key, nodes: list[str]) -> str:
        """For a claim that is bound at once, with no scheduler. The choice is written to the claim before the
        volume is made, so that every later try goes to the same node."""
        if (claim := self.ledger.claims.all[key]).node:
            return claim.node
        await self._find_pods_of(key)
        node = self._admission.held_on(key) or self._roomiest(key, nodes)
        # Hold its room now, so that the next claim of a burst sees it.
        self._admission.admit(key, node)
        name = capacity.lease.report.node if (capacity := self.ledger.nodes.get(node)) else node
        metadata = {"uid": claim.uid, "annotations": {objects.SELECTED_NODE: name}}
        await self._api.patch(objects.claim_path(key), {"metadata": metadata})
        return node

    def _roomiest(self, key: Key, nodes: list[str]) -> str:
        claims, reasons = self.pods.claims_beside(key)[0], []
        for name in roomiest_first(self.ledger, self._admission.needs(claims)):
            node = label_of(name)
            if node in nodes and not self.detours.has_refused(claims, node):
                refusal = self._admission.refusal(claims, node)
                if refusal is None or refusal.until is not Until.CHANGE:
                    return node
                reasons.append(f"{name}: {refusal.reason}")
        raise Exhausted("; ".join([f"no node has room for claim {key[1]}", *reasons[:3]]))

    async def admit(self, key: Key, node: str) -> str | None:
        """Why the claim's volume may not be made there. Otherwise its pod's room is now held."""
        await self._find_pods_of(key)
        deadline = time.monotonic() + min(WAIT_SECONDS, time_left.get()())
        while (refusal := self._admission.admit(key, node)) and refusal.until is not Until.CHANGE:
            if time.monotonic() > deadline:
                raise Busy(f"node {node}: {refusal.reason}")
            await asyncio.sleep(PAUSE_SECONDS)
        return refusal.reason if refusal else None

    def send_back(self, key: Key, node: str, by_node: bool) -> None:
        """The provisioner is about to take the node off the claim."""
        if by_node:
            self._admission.release(key, node)
        for claims in self.pods.claims_beside(key):
            self.detours.begin(claims, node if by_node else None)

    async def spare_held_room(self, node: str, id_: str, new_size: int | None) -> None:
        """Before that volume's growth, or with no size, its snapshot."""
        lv_name = ids.lv_name_of(id_)
        if not await _until(lambda: not self._admission.would_take_held_room(node, lv_name, new_size)):
            raise Busy(f"node {node} holds its room for the claims of a pod that is starting")

    async def _find_pods_of(self, key: Key) -> None:
        """A pod is created before a scheduler sees it, but our watch may be behind the scheduler's."""
        if self.pods.uses(key) or self._admission.held_on(key):
            return
        if key[0] not in self._next_lists:
            self._next_lists[key[0]] = asyncio.create_task(self._claims_of_waiting_pods(key[0]))
        is_used = key in await asyncio.shield(self._next_lists[key[0]])
        if is_used and not await _until(lambda: self.pods.uses(key)):
            raise Busy(f"the ledger has not yet seen the pod of claim {key[1]}")

    async def _claims_of_waiting_pods(self, namespace: str) -> set[Key]:
        """The calls that come before the list is asked for share it."""
        await asyncio.sleep(GATHER_SECONDS)
        del self._next_lists[namespace]
        feed = watches.WAITING_PODS
        pages = self._api.pages(f"/api/v1/namespaces/{namespace}/pods", **feed.query)
        pods = [feed.read(item) async for page in pages for item in page["items"]]
        return {claim for pod in pods if isinstance(pod, cached.Pod) for claim in pod.claims}


async def _until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + min(WAIT_SECONDS, time_left.get()())
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(PAUSE_SECONDS)
    return True
