"""On a node: an event on a claim when something happens to the disks under its volume.

Each group has a thread for this, so that neither a hung group nor a refused event holds up the Lease.
"""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from csi_driver import DRIVER_NAME
from csi_driver.disks.replace import progress
from csi_driver.engine import Periodic, Sleep
from csi_driver.errors import HeadroomError
from csi_driver.health import device_health
from csi_driver.kubernetes import events
from csi_driver.kubernetes.reporter.contents import situation_of
from csi_driver.kubernetes.reporter.pod_api import PodApi
from csi_driver.lvm import LogicalVolume, VolumeGroup, redundancy
from csi_driver.metadata import Kind, scrub_tags
from csi_driver.node import Group, Inventory, Node, Volume
from csi_driver.waiting import poll

log = logging.getLogger(__name__)

PAUSE_SECONDS = 1.0
# For what only the kernel knows, such as the end of a sync.
IDLE_SECONDS = 30.0
# A look at many volumes is followed by a pause so many times as long, which leaves a burst of calls its time.
PAUSE_FACTOR = 10
_OBJECT_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


@dataclass(frozen=True)
class News:
    """Two are equal if the second would tell nothing new. One lost leg is described in several ways as it
    drops out, is found missing and is given up, so the message does not count."""

    reason: str
    message: str = field(compare=False)
    is_warning: bool = False
    lost_legs: int = 0


WHOLE = News("VolumeWhole", "it is whole, and is neither being rebuilt nor moved")
_REBUILDING = News("Rebuilding", "its lost leg is being rebuilt. It stays in use, and may be slower")
_MOVING = News("Moving", "it is being moved to another disk. It stays in use, and may be slower")


def claimable(inventory: Inventory) -> list[Volume]:
    return [each for each in inventory.volumes.values() if each.record.kind is Kind.VOLUME and each.visible]


def of_gone_group(inventory: Inventory) -> dict[str, list[News]]:
    news = News("DataUnavailable", f"every disk of volume group {inventory.vg.name} is missing", True)
    return {volume.id: [news] for volume in claimable(inventory)}


def of_group(group: Group, inventory: Inventory) -> dict[str, list[News]]:
    """What holds now, by volume ID, with causes before their effects. A whole volume has an empty list."""
    vg, status = inventory.vg, progress.status_of(group, inventory)
    work = status.volumes if status else {}
    holders = {volume.id: vg.holder_of(volume.lv) for volume in claimable(inventory)}
    # All volumes of a thin pool fare alike.
    distinct = {lv.name: lv for lv in holders.values()}
    found = {name: list(_of_holder(vg, lv, work.get(name))) for name, lv in distinct.items()}
    return {id_: found[lv.name] for id_, lv in holders.items()}


def _of_holder(vg: VolumeGroup, lv: LogicalVolume, work: str | None) -> Iterator[News]:
    state = redundancy.examine(vg, lv)
    lost = max(len(part.missing | part.dropped) for part in state.parts)
    counted = any(part.array and part.array.mismatches for part in state.parts)
    if lost or state.needs_refresh or counted or scrub_tags.read(lv.tags).mismatches:
        conditions = [each for each in device_health.of_disks(vg, lv) if each.abnormal]
        if error := next((each for each in conditions if each.level == "error"), None):
            yield News("DataUnavailable", error.message, True)
            return
        if leg := next((each for each in conditions if each.reason in ("DiskMissing", "LegDropped")), None):
            yield News("LegLost", leg.message, True, max(lost, 1))
        if differ := next((each for each in conditions if each.reason == "LegsDiffer"), None):
            yield News("LegsDiffer", differ.message, True)
    if work == "rebuild" or state.rebuilding:
        yield _REBUILDING
    elif work == "move":
        yield _MOVING


def start(node: Node, api: PodApi) -> None:
    for group in node.groups.values():
        it = _Announcer(node, group, api)
        what = f"send the events of volume group {group.name}"
        Periodic(what, it.look, it.news, rest_seconds=it.rest_seconds).start(node)


class _Announcer:
    def __init__(self, node: Node, group: Group, api: PodApi) -> None:
        self._node, self._group, self._api = node, group, api
        # By volume ID: what its claim has been told, and that still held at the last look.
        self._told: dict[str, list[News]] = {}
        # The processor's time that the last look took, without its requests.
        self._look_seconds = 0.0
        self._seen: object = None

    @contextmanager
    def news(self) -> Iterator[Sleep]:
        self._seen = seen = situation_of(self._group)
        yield lambda seconds: poll(lambda: situation_of(self._group) != seen, seconds, PAUSE_SECONDS)

    def rest_seconds(self, _: float) -> float:
        return min(IDLE_SECONDS, PAUSE_SECONDS + PAUSE_FACTOR * self._look_seconds)

    def look(self) -> float:
        self._look(self._seen)
        return IDLE_SECONDS

    def _look(self, seen: object) -> None:
        cache = self._group.cache
        if (inventory := cache.last) is None:
            return
        started = time.thread_time()
        now = of_gone_group(inventory) if cache.is_gone else of_group(self._group, inventory)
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
        fresh = [each for each in holds if each not in told] if holds else [WHOLE]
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
