"""Giving a PersistentVolume another node. Kubernetes lets nobody change that, so the object is replaced.

A swap is stored in a ConfigMap. Each step is chosen from the objects as they are now, and its write is
refused if they have changed since. So a swap can be cut off anywhere, and several processes may work on it.

Our finalizer holds first the old object and then the new one. Neither can go while we are away, so a saved
copy never undoes what an administrator has done since, such as setting `Retain`. We never change the
reclaim policy: a provisioner deletes only a volume whose claim has gone, whatever becomes of the object.
"""

import hashlib
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from http import HTTPStatus

import msgspec

from csi_driver import DRIVER_NAME, TOPOLOGY_KEY
from csi_driver.errors import Busy, WrongState
from csi_driver.kubernetes import events
from csi_driver.kubernetes.api import Api, Object, Refused
from csi_driver.kubernetes.ledger.objects import SELECTED_NODE
from csi_driver.kubernetes.ledger.watches import VOLUMES
from csi_driver.metadata import ids

log = logging.getLogger(__name__)

# The label of the ConfigMaps, the finalizer, and an annotation of the claim.
MARK = f"{DRIVER_NAME}/swap"
# A swap has eight steps, and takes one again whenever another writer was quicker.
_MAX_TRIES = 50
_KEY = "swap.json"
_KEPT = ("name", "labels", "annotations", "ownerReferences")
# They belong to one deletion, and not to the volume.
_PASSING_FINALIZERS = (MARK, "foregroundDeletion", "orphan")


class Swap(msgspec.Struct, frozen=True, omit_defaults=True):
    # The PersistentVolume's name, and the UID of the object that is to go.
    name: str
    uid: str
    node: str
    # That object, from just before it goes until the new one is there.
    saved: Object | None = None


class Swaps:
    def __init__(self, api: Api, namespace: str) -> None:
        self._api, self._maps = api, f"/api/v1/namespaces/{namespace}/configmaps"

    async def request(self, swap: Swap) -> str:
        """Returns its ConfigMap's name. A PersistentVolume has one swap at a time: an earlier one stays."""
        name = f"headroom-swap-{hashlib.sha256(swap.name.encode()).hexdigest()[:32]}"
        with _ignoring(HTTPStatus.CONFLICT):
            metadata = {"name": name, "labels": {MARK: ""}}
            await self._api.create(self._maps, {"metadata": metadata, "data": _data_of(swap)})
        return name

    async def unfinished(self) -> AsyncIterator[str]:
        async for page in self._api.pages(self._maps, labelSelector=MARK):
            for each in page["items"]:
                yield each["metadata"]["name"]

    async def finish(self, name: str) -> None:
        for _ in range(_MAX_TRIES):
            with _ignoring(HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                if not await self.step(name):
                    return
        raise Busy("its objects keep changing")

    async def step(self, name: str) -> bool:
        """False if none was left. The ConfigMap is read first, so that what is saved only gets newer."""
        path = f"{self._maps}/{name}"
        if (stored := await self._api.find(path)) is None:
            return False
        swap = _swap_in(stored)
        volume = await self._api.find(f"{VOLUMES}/{swap.name}")
        if volume and volume["metadata"]["uid"] == swap.uid:
            await self._remove_old(swap, volume, path, stored)
        elif swap.saved and volume is None:
            # Another process may have saved a later version, and then removed the object.
            if await self._api.find(path) == stored:
                await self._api.create(VOLUMES, _replacement(swap.saved, swap.node))
        elif swap.saved and volume:
            await self._announce(swap, swap.saved, volume)
            await self._store(path, stored, msgspec.structs.replace(swap, saved=None))
        elif volume and MARK in _finalizers(volume):
            await self._set_finalizers(volume, [each for each in _finalizers(volume) if each != MARK])
        else:
            await self._api.delete(path, stored)
        return True

    async def _remove_old(self, swap: Swap, volume: Object, path: str, stored: Object) -> None:
        is_going = "deletionTimestamp" in volume["metadata"]
        volume["metadata"].pop("managedFields", None)
        if not is_going and MARK not in _finalizers(volume):
            await self._prepare(swap, volume)
            await self._set_finalizers(volume, [*_finalizers(volume), MARK])
        elif not is_going:
            await self._api.delete(f"{VOLUMES}/{swap.name}", volume)
        elif swap.saved != volume:
            if MARK not in _finalizers(volume):  # Someone else has deleted it, so it takes no finalizer.
                await self._prepare(swap, volume)
            await self._store(path, stored, msgspec.structs.replace(swap, saved=volume))
        else:
            await self._set_finalizers(volume, [])

    async def _prepare(self, swap: Swap, volume: Object) -> None:
        """A policy that forbids the new object must say so while the old one is there. Only one that has
        passed every check is refused for its name."""
        with _ignoring(HTTPStatus.CONFLICT):
            await self._api.create(f"{VOLUMES}?dryRun=All", _replacement(volume, swap.node))
        # While a claim has no PersistentVolume, the ledger books it on its selected node.
        await self._annotate_claim(volume, {SELECTED_NODE: swap.node})

    async def _announce(self, swap: Swap, saved: Object, volume: Object) -> None:
        handle = saved["spec"]["csi"]["volumeHandle"]
        if volume["spec"].get("csi", {}).get("volumeHandle") != handle:
            log.warning("someone has made another %s, so %s has no PersistentVolume", swap.name, handle)
            return
        log.info("PersistentVolume %s is now on node %s", swap.name, swap.node)
        message = (
            f"volume {handle} is now on node {swap.node}, and its PersistentVolume was replaced to say so. "
            "If Kubernetes called the claim lost meanwhile, that is why, and the data is as it was"
        )
        # As in a namespace that is being deleted.
        with _ignoring(HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY):
            # Any change has Kubernetes bind the claim again at once, and not at its next round.
            if claim := await self._annotate_claim(volume, {MARK: volume["metadata"]["uid"]}):
                key, uid = (claim["namespace"], claim["name"]), claim["uid"]
                event = events.change("PersistentVolumeClaim", key, uid, "VolumeMoved", message, False)
                await self._api.apply(events.path_of(event), event)

    async def _annotate_claim(self, volume: Object, annotations: dict[str, str]) -> Object | None:
        """Returns its metadata, or None if no claim is bound to the volume."""
        reference = volume["spec"].get("claimRef", {})
        if not {"namespace", "name", "uid"} <= reference.keys():
            return None
        path = "/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}".format(**reference)
        claim = await self._api.find(path)
        bond = claim and (claim["metadata"]["uid"], claim["spec"].get("volumeName"))
        if bond != (reference["uid"], volume["metadata"]["name"]):
            return None
        changes = {"metadata": {"uid": reference["uid"], "annotations": annotations}}
        return dict((await self._api.patch(path, changes))["metadata"])

    async def _set_finalizers(self, volume: Object, finalizers: list[str]) -> None:
        path = f"{VOLUMES}/{volume['metadata']['name']}"
        await self._api.patch(path, {"metadata": _as_read(volume) | {"finalizers": finalizers}})

    async def _store(self, path: str, stored: Object, swap: Swap) -> None:
        await self._api.patch(path, {"metadata": _as_read(stored), "data": _data_of(swap)})


def _replacement(volume: Object, node: str) -> Object:
    metadata = {key: value for key, value in volume["metadata"].items() if key in _KEPT}
    finalizers = [each for each in _finalizers(volume) if each not in _PASSING_FINALIZERS]
    here = {"key": TOPOLOGY_KEY, "operator": "In", "values": [ids.node_label(node)]}
    affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}}
    return {
        "metadata": metadata | {"finalizers": [*finalizers, MARK]},
        "spec": volume["spec"] | {"nodeAffinity": affinity},
    }


def _finalizers(item: Object) -> list[str]:
    return list(item["metadata"].get("finalizers", ()))


def _as_read(item: Object) -> Object:
    """With this in its metadata, a patch is refused if the object has changed."""
    return {"resourceVersion": item["metadata"]["resourceVersion"]}


def _data_of(swap: Swap) -> dict[str, str]:
    return {_KEY: msgspec.json.encode(swap).decode()}


def _swap_in(stored: Object) -> Swap:
    try:
        swap = msgspec.json.decode(stored["data"][_KEY], type=Swap)
        saved = swap.saved and (swap.saved["metadata"]["name"], swap.saved["spec"]["csi"]["driver"])
    except (KeyError, TypeError, msgspec.DecodeError) as error:
        raise WrongState(f"its ConfigMap is damaged: {error!r}") from error
    if saved and saved != (swap.name, DRIVER_NAME):
        raise WrongState("its ConfigMap holds another object than its PersistentVolume")
    return swap


@contextmanager
def _ignoring(*statuses: HTTPStatus) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.status not in statuses:
            raise
