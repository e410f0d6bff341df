"""Giving the figures for a pod that kube-scheduler refused without asking.

kube-scheduler first compares each claim with the published capacity. A node that fails there never reaches
an extender, and its reason has no figures. So the ledger's reasons go into an event of their own.
"""

import asyncio
import contextlib
import logging

import msgspec

from csi_driver.errors import Busy
from csi_driver.kubernetes import events
from csi_driver.kubernetes.api import Api, Object, Refused
from csi_driver.kubernetes.extender.extender import Extender
from csi_driver.kubernetes.ledger.objects import PodObject, key_of

log = logging.getLogger(__name__)

STOCK_REASON = "did not have enough free storage"
MAX_REASONS = 5
# A new watch begins with every waiting pod, which renews the figures.
RENEW_SECONDS = 120.0
RETRY_SECONDS = 10.0
# Version 0 starts from whatever the API server has cached. Otherwise it may wait for etcd, and time out.
_WAITING = {"fieldSelector": "spec.nodeName=", "resourceVersion": "0"}


async def explain(api: Api, extender: Extender) -> None:
    """Never returns."""
    while True:
        while not extender.ready:
            await asyncio.sleep(1)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RENEW_SECONDS):
                    async for change, pod in api.watch("/api/v1/pods", **_WAITING):
                        if change != "DELETED":
                            await _explain_one(api, extender, pod)
        except Exception as error:
            log.warning("cannot explain the pods that wait: %r", error)
            await asyncio.sleep(RETRY_SECONDS)


async def _explain_one(api: Api, extender: Extender, pod: Object) -> None:
    try:
        if event := event_of(extender, pod):
            await api.apply(events.path_of(event), event)
    except (Refused, msgspec.ValidationError) as error:
        log.warning("cannot explain why pod %s/%s waits: %r", *key_of(pod), error)


def event_of(extender: Extender, item: Object) -> Object | None:
    conditions = item.get("status", {}).get("conditions", [])
    if "deletionTimestamp" in item["metadata"] or not any(
        STOCK_REASON in each.get("message", "") for each in conditions
    ):
        return None
    try:
        reasons = extender.reasons(msgspec.convert(item, PodObject).pod)
    except Busy:
        return None
    if not reasons:
        return None
    if len(reasons) > MAX_REASONS:
        reasons[MAX_REASONS:] = [f"{len(reasons) - MAX_REASONS} more nodes are refused"]
    return events.warning("Pod", key_of(item), item["metadata"]["uid"], "NoRoom", "; ".join(reasons))
