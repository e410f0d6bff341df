"""On a node: keeping its report in a Lease, renewed on every change and twice a minute."""

import contextlib
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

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

if TYPE_CHECKING:
    from csi_driver.kubernetes.keys import Keys

# Where the node listens for the controller, and with which keys.
Peer = tuple[str, "Keys"]

log = logging.getLogger(__name__)

# Between reports, so that a burst of calls costs few.
PAUSE_SECONDS = 0.5
RETRY_SECONDS = 5.0


def start(node: Node, namespace: str, peer: Peer | None) -> None:
    report.check_namespace("--report-namespace", namespace)
    api = PodApi()
    look, retry = partial(_send, node, api, namespace, peer), (RETRY_SECONDS,) * 2
    Periodic("report to the scheduler", look, partial(_news, node), retry, lambda _: PAUSE_SECONDS).start(
        node
    )
    claim_events.start(node, api)


@contextmanager
def _news(node: Node) -> Iterator[Sleep]:
    """Neither test runs LVM. Changes made outside the driver show at the next renewal."""
    announced, seen = node.jobs.watch(), _situations(node)
    yield partial(wait_for, lambda seconds: _situations(node) != seen or announced(seconds))


def _situations(node: Node) -> list[object]:
    return [situation_of(group) for group in node.groups.values()]


def _send(node: Node, api: PodApi, namespace: str, peer: Peer | None) -> float:
    due = time.monotonic() + report.RENEW_SECONDS
    # Version 0 lets the API server answer from its cache.
    storage_classes = api.get("/apis/storage.k8s.io/v1/storageclasses?resourceVersion=0")["items"]
    hints = required_hints(storage_classes, node.config.default_class or "")
    taken = datetime.now(UTC)
    found = collect(node, hints)
    if peer:
        found = msgspec.structs.replace(found, address=peer[0], certificates=peer[1].to_publish())
    api.apply(f"{report.leases_in(namespace)}/{quote(node.node_id, safe='')}", lease_of(found, taken))
    if peer:
        peer[1].published()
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
    return report.lease(of.node, report.KEY, of, taken)
