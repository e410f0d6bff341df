"""Giving the figures for a pod that kube-scheduler refused without asking.

kube-scheduler first compares each claim with the published capacity. A node that fails there never reaches
an extender, and its reason has no figures. So the ledger's reasons go into an event of their own.
"""

import asyncio
import contextlib
import logging
from datetime import UTC, datetime

import msgspec
from lightkube import AsyncClient
from lightkube.generic_resource import create_namespaced_resource

from csi_driver.errors import Busy
from csi_driver.scheduler.extender import Extender
from csi_driver.scheduler.objects import Object
from csi_driver.scheduler.pods import PodObject

log = logging.getLogger(__name__)

STOCK_REASON = "did not have enough free storage"
MAX_REASONS = 5
# A new watch begins with every waiting pod, which renews the figures.
RENEW_SECONDS = 120.0
RETRY_SECONDS = 10.0


async def explain(client: AsyncClient, extender: Extender) -> None:
    """Never returns."""
    pods = create_namespaced_resource("", "v1", "Pod", "pods")
    events = create_namespaced_resource("", "v1", "Event", "events")
    while True:
        while not extender.ready:
            await asyncio.sleep(1)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RENEW_SECONDS):
                    async for change, pod in client.watch(pods, namespace="*", fields={"spec.nodeName": ""}):
                        if change != "DELETED" and (event := event_of(extender, pod)):
                            await client.apply(events.from_dict(event), field_manager="headroom", force=True)
        except Exception as error:
            log.warning("cannot explain the pods that wait: %r", error)
            await asyncio.sleep(RETRY_SECONDS)


def event_of(extender: Extender, item: Object) -> Object | None:
    """Each pod has one, which is overwritten."""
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
    pod = {key: item["metadata"][key] for key in ("name", "namespace", "uid")}
    return {
        "metadata": {"name": f"headroom.{pod['uid']}", "namespace": pod["namespace"]},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", **pod},
        "type": "Warning",
        "reason": "NoRoom",
        "message": "; ".join(reasons),
        "source": {"component": "headroom"},
        "firstTimestamp": (now := datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")),
        "lastTimestamp": now,
    }
