"""The whole cluster at one moment: each node's classes, the nodes that have none, and why claims wait."""

import contextlib
import time
from collections.abc import Iterator
from datetime import datetime
from http import HTTPStatus

import msgspec

from csi_driver.errors import Busy, InvalidRequest
from csi_driver.kubernetes import report
from csi_driver.kubernetes.api import Api, Object, Refused
from csi_driver.kubernetes.ledger import cached, watches
from csi_driver.kubernetes.ledger.fit import Until, refusals_of, roomiest_first
from csi_driver.kubernetes.ledger.ledger import Ledger, Need
from csi_driver.kubernetes.ledger.objects import PodObject

_UNREACHABLE = "the controller cannot reach its driver"


class ClassRow(msgspec.Struct, rename={"class_name": "class"}):
    node: str
    class_name: str
    total: int
    granted: int
    available: int
    # What claims, growth and snapshots that are under way will take out of `available`.
    reserved: int
    volumes: int
    # Why nothing can be created.
    note: str | None


class PendingClaim(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    storage_class: str
    size: int
    pod: str | None
    reason: str
    # The nodes with room for it and its pod's other claims, and why each other node has none.
    fits: list[str] = []
    refusals: dict[str, str] = {}


class UnreadableObject(msgspec.Struct):
    kind: str
    namespace: str
    name: str
    reason: str


class BareNode(msgspec.Struct):
    name: str
    # As `kubectl taint` takes them.
    taints: list[str]


class Overview(msgspec.Struct, rename="camel"):
    classes: list[ClassRow]
    pending: list[PendingClaim]
    unreadable: list[UnreadableObject]
    # None if the account may not list nodes.
    nodes_without_driver: list[BareNode] | None = None
    # The replicas of the controller that serve CSI, and why any of them cannot reach a node.
    controllers: int = 0
    unreachable: dict[str, str] = {}


async def read(api: Api, namespace: str) -> Overview:
    ledger = Ledger()
    try:
        for feed in watches.feeds(namespace):
            await watches.read_all(api, ledger, feed)
        pages = api.pages("/api/v1/pods", fieldSelector="spec.nodeName=")
        found = overview_of(ledger, [pod async for page in pages for pod in page["items"]])
        found.nodes_without_driver = await _nodes_besides(api, {row.node for row in found.classes})
        await _add_controllers(api, namespace, found)
        return found
    finally:
        await api.close()


async def _add_controllers(api: Api, namespace: str, found: Overview) -> None:
    async for page in api.pages(report.leases_in(namespace), labelSelector=report.CONTROLLER_KEY):
        for lease in page["items"]:
            with contextlib.suppress(KeyError, ValueError):
                age = time.time() - datetime.fromisoformat(lease["spec"]["renewTime"]).timestamp()
                if age <= report.STALE_SECONDS:
                    found.unreachable |= report.of_controller(lease).unreachable
                    found.controllers += 1
    for row in found.classes:
        if row.node in found.unreachable:
            row.note = row.note or _UNREACHABLE


async def _nodes_besides(api: Api, reported: set[str]) -> list[BareNode] | None:
    try:
        return [
            BareNode(node["metadata"]["name"], list(map(_taint, node.get("spec", {}).get("taints", []))))
            async for page in api.pages("/api/v1/nodes")
            for node in page["items"]
            if node["metadata"]["name"] not in reported
        ]
    except Refused as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return None


def _taint(taint: Object) -> str:
    value = f"={taint['value']}" if taint.get("value") else ""
    return f"{taint['key']}{value}:{taint['effect']}"


def overview_of(ledger: Ledger, waiting_pods: list[Object]) -> Overview:
    users = {key: pod for pod in waiting_pods for key in msgspec.convert(pod, PodObject).pod.claims}
    pending = (
        _pending(ledger, key, claim, users.get(key))
        for key, claim in sorted(ledger.claims.all.items())
        if not claim.volume and not claim.deleting
    )
    unreadable = [
        UnreadableObject(cached.KINDS[kind], *key, reason)
        for kind, each in ledger.unreadable.items()
        for key, reason in sorted(each.items())
    ]
    return Overview(list(_class_rows(ledger)), list(filter(None, pending)), unreadable)


def _class_rows(ledger: Ledger) -> Iterator[ClassRow]:
    for _, capacity in sorted(ledger.nodes.items()):
        age = time.time() - capacity.lease.renewed
        stale = f"its driver last reported {age:.0f} s ago" if age > report.STALE_SECONDS else None
        for name, account in sorted(capacity.accounts.items()):
            figures = account.report
            yield ClassRow(
                node=capacity.lease.report.node,
                class_name=name,
                total=figures.total,
                granted=figures.granted or sum(each.size_bytes for each in figures.volumes),
                available=figures.available,
                reserved=account.promised_bytes,
                volumes=figures.count,
                note=stale or figures.obstacle,
            )


def _pending(ledger: Ledger, key: cached.Key, claim: cached.Claim, pod: Object | None) -> PendingClaim | None:
    """None for a claim of another driver."""
    row = PendingClaim(
        *key, claim.storage_class, claim.size_bytes, pod["metadata"]["name"] if pod else None, ""
    )
    if claim.storage_class and ("", claim.storage_class) not in ledger.storage_classes.all:
        row.reason = f"there is no StorageClass {claim.storage_class}"
        return row
    if (own := ledger.need(key, claim)) is None:
        return None
    capacity = ledger.nodes.get(claim.node)
    if capacity and key not in capacity.excesses and own.source_node in ("", claim.node):
        node = capacity.lease.report.node
        row.fits, row.reason = [node], f"its volume is being made on {node}"
        return row
    needs = [own.unplaced, *(need for need in _needs_of(ledger, pod) if need.key != key)]
    nodes = roomiest_first(ledger, needs)
    refusals = refusals_of(ledger, needs, nodes, {})
    row.refusals = {node: each.reason for node, each in refusals.items()}
    row.fits = [node for node in nodes if node not in refusals]
    may_pass = any(each.until is not Until.CHANGE for each in refusals.values())
    row.reason = _reason(row, pod, len(needs), may_pass)
    return row


def _needs_of(ledger: Ledger, pod: Object | None) -> list[Need]:
    try:
        return ledger.needs(msgspec.convert(pod, PodObject).pod.claims) if pod else []
    except (Busy, InvalidRequest):
        # Another of its claims is missing or unreadable, which is shown in its own place.
        return []


def _reason(row: PendingClaim, pod: Object | None, claims: int, may_pass: bool) -> str:
    if not row.fits:
        others = "claims" if claims > 2 else "claim"
        together = f", together with its pod's other {others}" if claims > 1 else ""
        return f"it fits on no node{' just now' if may_pass else ''}{together}"
    room = f"it fits on {len(row.fits)} of {len(row.fits) + len(row.refusals)} nodes"
    if pod is None:
        return f"{room}, and waits for a pod that uses it"
    conditions = pod.get("status", {}).get("conditions", [])
    message = next((each.get("message") for each in conditions if each["type"] == "PodScheduled"), None)
    return f"{room}, but its pod is not scheduled: {message or 'no scheduler has looked at it yet'}"
