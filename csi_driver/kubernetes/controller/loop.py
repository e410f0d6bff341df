"""Carrying out the controller's actions whenever the ledger has changed."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from csi_driver.errors import HeadroomError
from csi_driver.kubernetes import events
from csi_driver.kubernetes.api import Api, Object
from csi_driver.kubernetes.controller import actions, strays
from csi_driver.kubernetes.controller.actions import LabelSnapshot, SelectNode, Warn
from csi_driver.kubernetes.controller.strays import Abandon
from csi_driver.kubernetes.controller.swap import Swap, Swaps
from csi_driver.kubernetes.ledger import cached, objects
from csi_driver.kubernetes.ledger.ledger import Changes, Ledger
from csi_driver.kubernetes.ledger.watches import CONTENTS

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.2
# A look at a large ledger is followed by a pause ten times as long, which leaves the CSI calls their time.
MAX_PAUSE_SECONDS = 2.0
# Before the same action is taken again. A provisioner that fails takes the selected node off its claim.
RETRY_SECONDS = 10.0
# Kubernetes forgets an event after an hour.
EVENT_SECONDS = 600.0

Action = actions.Action | Swap | Abandon


class Controller:
    def __init__(self, api: Api, namespace: str, steer_ahead: bool) -> None:
        """Without `steer_ahead`, a copy is steered only after a scheduler has chosen a wrong node for it."""
        self._api, self._steer_ahead = api, steer_ahead
        self.ledger = Ledger()
        self._changed = asyncio.Event()
        self._swaps, self._swap_requested = Swaps(api, namespace), asyncio.Event()
        # Copies that were seen with a selected node. The provisioner may take a wrong one off at once.
        self._scheduled: set[str] = set()
        self._not_before: dict[Action, float] = {}

    def update(self, kind: type[cached.Cached], changes: Changes, whole: bool = False) -> None:
        self.ledger.update(kind, changes, whole)
        for entry in changes.values():
            if isinstance(entry, cached.Claim) and entry.source and entry.node:
                self._scheduled.add(entry.uid)
        self._changed.set()

    def fall_behind(self, kind: type[cached.Cached]) -> None:
        self.ledger.fall_behind(kind)

    async def run(self) -> None:
        """Never returns."""
        await asyncio.gather(self._act(), self._finish_swaps())

    async def _finish_swaps(self) -> None:
        """Also those that another controller has left. The many swaps of an import hold up nothing else."""
        while True:
            self._swap_requested.clear()
            try:
                for name in [name async for name in self._swaps.unfinished()]:
                    try:
                        await self._swaps.finish(name)
                    except HeadroomError as error:
                        log.warning("cannot go on with %s: %s", name, error)
            except HeadroomError as error:
                log.warning("cannot list the swaps of PersistentVolumes: %s", error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._swap_requested.wait(), RETRY_SECONDS)

    async def _act(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), RETRY_SECONDS / 2)
            self._changed.clear()
            now, began = time.monotonic(), time.thread_time()
            self._not_before = {action: at for action, at in self._not_before.items() if at > now}
            for action in () if self.ledger.behind else self._due():
                if action not in self._not_before:
                    await self._take(action)
            await asyncio.sleep(PAUSE_SECONDS + min(MAX_PAUSE_SECONDS, 10 * (time.thread_time() - began)))

    def _due(self) -> Iterator[Action]:
        """Each copy is judged after the one before it has been counted in the ledger."""
        ledger = self.ledger
        self._scheduled &= {
            claim.uid for claim in ledger.claims.all.values() if claim.source and not claim.volume
        }
        for need in actions.waiting_copies(ledger):
            wanted = self._steer_ahead or need.claim.uid in self._scheduled
            if wanted and (action := actions.steering(ledger, need)):
                yield action
        yield from list(actions.labels(ledger))
        yield from [*strays.of_volumes(ledger), *strays.of_snapshots(ledger)]

    async def _take(self, action: Action) -> None:
        pause = RETRY_SECONDS
        try:
            if not (isinstance(action, Abandon) and await self._api.find(f"/api/v1/nodes/{action.node}")):
                await self._send(action)
                log.info("%r", action)
            pause = EVENT_SECONDS if isinstance(action, Warn) else RETRY_SECONDS
        except HeadroomError as error:
            log.warning("%r failed: %s", action, error)
        self._not_before[action] = time.monotonic() + pause

    async def _send(self, action: Action) -> None:
        """The UID in a patch makes it fail if the name has passed to another object."""
        metadata: Object
        match action:
            case SelectNode(key, uid, node):
                path = objects.claim_path(key)
                known = self.ledger.claims.all.get(action.claim)
                metadata = {"uid": uid, "annotations": {objects.SELECTED_NODE: node}}
                claim = await self._api.patch(path, {"metadata": metadata})
                # Book it now, unless the watch has already brought this or a later version.
                if self.ledger.claims.all.get(action.claim) is known:
                    self.ledger.update(cached.Claim, {action.claim: objects.claim(claim)})
            case LabelSnapshot(name, uid, node):
                metadata = {"uid": uid, "labels": {objects.SNAPSHOT_NODE: node}}
                await self._api.patch(f"{CONTENTS}/{name}", {"metadata": metadata})
            case Swap():
                await self._swaps.request(action)
                self._swap_requested.set()
            case Abandon(path, deletion):
                metadata = {"resourceVersion": deletion.version, "finalizers": deletion.other_finalizers}
                await self._api.patch(path, {"metadata": metadata})
            case Warn(key, uid, reason, message):
                event = events.warning("PersistentVolumeClaim", key, uid, reason, message)
                await self._api.apply(events.path_of(event), event)
