"""On a node: keeping its report in a Lease, renewed on every change and twice a minute."""

import contextlib
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from csi_driver import DRIVER_NAME
from csi_driver.capacity import Hints
from csi_driver.engine import Periodic, Sleep
from csi_driver.errors import InvalidRequest
from csi_driver.kubernetes import report
from csi_driver.kubernetes.reporter import claim_events
from csi_driver.kubernetes.reporter.contents import collect, situation_of
from csi_driver.kubernetes.reporter.pod_api import PodApi
from csi_driver.node import Node
from csi_driver.waiting import wait_for

log = logging.getLogger(__name__)

# Between reports, so that a burst of calls costs few.
PAUSE_SECONDS = 0.5
RETRY_SECONDS = 5.0


def start(node: Node, namespace: str) -> None:
    report.check_namespace("--report-namespace", namespace)
    api = PodApi()
    look, news, retry = partial(_send, node, api, namespace), partial(_news, node), (RETRY_SECONDS,) * 2
    Periodic("report to the scheduler", look, news, retry, lambda _: PAUSE_SECONDS).start(node)
    claim_events.start(node, api)


@contextmanager
def _news(node: Node) -> Iterator[Sleep]:
    """Neither test runs LVM. Changes made outside the driver show at the next renewal."""
    announced, seen = node.jobs.watch(), _situations(node)
    yield partial(wait_for, lambda seconds: _situations(node) != seen or announced(seconds))


def _situations(node: Node) -> list[object]:
    return [situation_of(group) for group in node.groups.values()]


def _send(node: Node, api: PodApi, namespace: str) -> float:
    due = time.monotonic() + report.RENEW_SECONDS
    # Version 0 lets the API server answer from its cache.
    storage_classes = api.get("/apis/storage.k8s.io/v1/storageclasses?resourceVersion=0")["items"]
    hints = required_hints(storage_classes, node.config.default_class or "")
    taken = datetime.now(UTC)
    lease = lease_of(collect(node, hints), taken)
    # Owned by the pod, the report goes when the node or the release does.
    if (name := os.environ.get("POD_NAME")) and (uid := os.environ.get("POD_UID")):
        lease["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}]
    api.apply(
        f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{lease['metadata']['name']}", lease
    )
    return due - time.monotonic()


def required_hints(storage_classes: list[dict[str, Any]], default_class: str) -> dict[str, list[Hints]]:
    """By class. The oldest StorageClasses come first, so that a new one takes no other's place."""
    found: dict[tuple[str, Hints], None] = {}
    for item in sorted(storage_classes, key=lambda each: each["metadata"]["creationTimestamp"]):
        parameters = item.get("parameters", {})
        # The extender says what is wrong with hints that cannot be read.
        with contextlib.suppress(InvalidRequest):
            if item["provisioner"] == DRIVER_NAME and (
                hints := Hints.parse(parameters.get("hints", "")).required
            ):
                found[parameters.get("class") or default_class, hints] = None
    by_class: dict[str, list[Hints]] = {}
    for name, hints in list(found)[: report.MAX_HINTED]:
        by_class.setdefault(name, []).append(hints)
    return by_class


def lease_of(of: report.Report, taken: datetime) -> dict[str, Any]:
    readable = re.sub("[^a-z0-9]+", "-", of.node.lower())[:200].strip("-")
    return {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {
            "name": f"report-{readable}-{hashlib.sha256(of.node.encode()).hexdigest()[:8]}",
            "labels": {report.KEY: ""},
            "annotations": {report.KEY: msgspec.json.encode(of).decode()},
        },
        "spec": {
            "holderIdentity": of.node,
            "leaseDurationSeconds": int(report.STALE_SECONDS),
            "renewTime": taken.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        },
    }
