"""On a node: an event on a claim when something happens to the disks under its volume.

Each group has a thread for this, so that neither a hung group nor a refused event holds up the Lease.
"""

import logging
import re
import threading
import time
from typing import Any

from csi_driver import DRIVER_NAME
from csi_driver.errors import HeadroomError
from csi_driver.kubernetes import events
from csi_driver.kubernetes.reporter import news
from csi_driver.kubernetes.reporter.contents import situation_of
from csi_driver.kubernetes.reporter.news import News
from csi_driver.kubernetes.reporter.pod_api import PodApi
from csi_driver.node.group import Group
from csi_driver.node.inventory import Volume
from csi_driver.node.node import Node

log = logging.getLogger(__name__)

PAUSE_SECONDS = 1.0
# For what only the kernel knows, such as the end of a sync.
IDLE_SECONDS = 30.0
# After a failure. It doubles, up to IDLE_SECONDS.
RETRY_SECONDS = 2.0
# A look at many volumes is followed by a pause so many times as long, which leaves a burst of calls its time.
PAUSE_FACTOR = 10
_OBJECT_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


def start(node: Node, api: PodApi) -> None:
    for group in node.groups.values():
        threading.Thread(target=_Announcer(node, group, api).run, daemon=True).start()


class _Announcer:
    def __init__(self, node: Node, group: Group, api: PodApi) -> None:
        self._node, self._group, self._api = node, group, api
        # By volume ID: what its claim has been told, and that still held at the last look.
        self._told: dict[str, list[News]] = {}
        # The processor's time that the last look took, without its requests.
        self._look_seconds = 0.0

    def run(self) -> None:
        complaint, pause = "", IDLE_SECONDS
        while not self._node.jobs.stopping:
            seen = situation_of(self._group)
            try:
                self._look(seen)
                complaint, pause = "", IDLE_SECONDS
            except Exception as error:
                if str(error) != complaint:
                    log.warning(
                        "cannot send the events of volume group %s: %s",
                        self._group.name,
                        error,
                        exc_info=not isinstance(error, HeadroomError),
                    )
                pause = min(2 * pause, IDLE_SECONDS) if complaint else RETRY_SECONDS
                complaint = str(error)
            due = time.monotonic() + pause
            time.sleep(min(IDLE_SECONDS, PAUSE_SECONDS + PAUSE_FACTOR * self._look_seconds))
            while situation_of(self._group) == seen and time.monotonic() < due:
                time.sleep(PAUSE_SECONDS)

    def _look(self, seen: object) -> None:
        cache = self._group.cache
        if (inventory := cache.last) is None:
            return
        started = time.thread_time()
        now = news.of_gone_group(inventory) if cache.is_gone else news.of_group(self._group, inventory)
        self._look_seconds = time.thread_time() - started
        self._told = {id_: told for id_, told in self._told.items() if id_ in now}
        changed = [id_ for id_, holds in now.items() if holds != self._told.get(id_, [])]
        if not changed:
            return
        # The kernel's state was judged against that read. If the disks have moved on, the two do not match.
        cache.read(fresh=True)
        if situation_of(self._group) != seen:
            return
        failures = []
        for id_ in changed:
            try:
                self._tell(inventory.volumes[id_], now[id_])
            except HeadroomError as error:  # As in a namespace that is being deleted.
                failures.append(error)
        if failures:
            raise failures[0]

    def _tell(self, volume: Volume, holds: list[News]) -> None:
        told = self._told.get(volume.id, [])
        fresh = [each for each in holds if each not in told] if holds else [news.WHOLE]
        if fresh and (claim := claim_of(self._api, volume)):
            key, uid = (claim["namespace"], claim["name"]), claim["uid"]
            for each in fresh:
                message = f"volume {volume.id} on node {self._node.node_id}: {each.message}"
                event = events.change(
                    "PersistentVolumeClaim", key, uid, each.reason, message, each.is_warning
                )
                self._api.apply(events.path_of(event), event)
        self._told[volume.id] = holds


def claim_of(api: PodApi, volume: Volume) -> dict[str, Any] | None:
    """The metadata of the claim that is bound to the volume now. The claim in the volume's record may have
    made way for another of its name, and a populator hands its volume on to a claim of another name."""
    record = volume.record
    persistent = _persistent_volume(api, record.name, volume.id)
    if persistent is None and (named := _claim(api, record.namespace, record.claim)):
        persistent = _persistent_volume(api, named["spec"].get("volumeName", ""), volume.id)
    if persistent is None:
        return None
    reference = persistent["spec"].get("claimRef", {})
    claim = _claim(api, reference.get("namespace", ""), reference.get("name", ""))
    if claim is None or claim["metadata"]["uid"] != reference.get("uid"):
        return None
    metadata: dict[str, Any] = claim["metadata"]
    return metadata


def _persistent_volume(api: PodApi, name: str, id_: str) -> Any:
    found = api.find(f"/api/v1/persistentvolumes/{name}") if _OBJECT_NAME.fullmatch(name) else None
    source = found["spec"].get("csi", {}) if found else {}
    return found if (source.get("driver"), source.get("volumeHandle")) == (DRIVER_NAME, id_) else None


def _claim(api: PodApi, namespace: str, name: str) -> Any:
    if _OBJECT_NAME.fullmatch(namespace) and _OBJECT_NAME.fullmatch(name):
        return api.find(f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}")
    return None
