"""Whether all of a pod's claims fit on a node together, and in words why not."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from csi_driver.kubernetes.ledger.accounts import Account, NodeCapacity
from csi_driver.kubernetes.ledger.ledger import Ledger, Need
from csi_driver.kubernetes.ledger.quantities import quantity
from csi_driver.kubernetes.report import STALE_SECONDS
from csi_driver.metadata import ids

label_of = lru_cache(maxsize=1 << 14)(ids.node_label)


@dataclass(slots=True)
class Reserved:
    """The sum of the extender's reservations on one class of one node."""

    size_bytes: int = 0
    volumes: int = 0
    with_hints: int = 0
    # Of the reservations for which this node had the best score.
    likely_bytes: int = 0


_NOTHING_RESERVED = Reserved()


class Until(Enum):
    """What a refusal lasts until."""

    CHANGE = auto()
    # A volume that is being made, or being bound, is there.
    REPORT = auto()
    # The node of an earlier pod is known.
    CHOICE = auto()


class Refusal(NamedTuple):
    reason: str
    until: Until = Until.CHANGE


@dataclass(slots=True)
class Demand:
    """What a pod asks of one class of one node, with the driver's rounding."""

    account: Account
    size_bytes: int
    volumes: int
    # The part of that under each set of required hints.
    hinted: dict[str, int]
    # The part that its clones only borrow.
    loan_bytes: int = 0


NO_REPORT = Refusal("no Headroom driver has reported from it")


def demands_on(capacity: NodeCapacity, needs: list[Need]) -> dict[str, Demand] | Refusal:
    demands: dict[str, Demand] = {}
    loans: dict[str, int] = {}
    for need in needs:
        name = capacity.class_name(need.storage_class.class_name)
        account = capacity.accounts.get(name)
        if account is None:
            return Refusal(f"there is no class {name}")
        demand = demands.get(name) or demands.setdefault(name, Demand(account, 0, 0, {}))
        size_bytes = account.granted(need.size_bytes)
        demand.size_bytes += size_bytes
        demand.volumes += 1
        if hints := need.storage_class.required_hints:
            demand.hinted[hints] = demand.hinted.get(hints, 0) + size_bytes
        if loan := capacity.loan_for(need.source_lv_name, name):
            loans[loan[0]] = max(loans.get(loan[0], 0), loan[1])
    for name, size_bytes in loans.items():
        account = capacity.accounts[name]
        if size_bytes > account.loan_bytes:
            demand = demands.setdefault(name, Demand(account, 0, 0, {}))
            demand.loan_bytes = size_bytes - account.loan_bytes
            demand.size_bytes += demand.loan_bytes
    return demands


def judge(
    capacity: NodeCapacity, needs: list[Need], reserved: Mapping[tuple[str, str], Reserved], now: float
) -> Refusal | None:
    """`now` is in seconds since the epoch."""
    if now - capacity.lease.renewed > STALE_SECONDS:
        return Refusal(f"its driver has not reported for over {STALE_SECONDS:.0f} s")
    demands = demands_on(capacity, needs)
    if isinstance(demands, Refusal):
        return demands
    for name in demands:
        if reason := _shortage(capacity, name, demands):
            return Refusal(f"class {name} {reason}")
    for name, demand in demands.items():
        if demand.hinted and (reason := _unmet(capacity, name, demand, needs)):
            return Refusal(f"class {name} {reason}")
    for name, demand in demands.items():
        if refusal := _contention(capacity, name, demand, reserved):
            return refusal
    return None


def _shortage(capacity: NodeCapacity, name: str, demands: dict[str, Demand]) -> str | None:
    demand = demands[name]
    account, report = demand.account, demand.account.report
    if report.obstacle:
        return f"can create nothing: {report.obstacle}"
    if account.volumes + demand.volumes > report.max_volumes:
        return (
            f"has {account.volumes} of at most {report.max_volumes} volumes, and needs {demand.volumes} more"
        )
    # At worst, all that another class takes from the disks comes out of this one's smallest leg.
    others_bytes = 0
    for other in report.shares_with:
        if theirs := capacity.accounts.get(other):
            also = demands.get(other) or Demand(theirs, 0, 0, {})
            raw_bytes = theirs.report.raw_bytes(theirs.promised_bytes + also.size_bytes, also.volumes)
            others_bytes += raw_bytes * report.data_legs
    if demand.size_bytes + others_bytes > account.free_bytes:
        beside = f", of which other classes may take {quantity(others_bytes)}" if others_bytes else ""
        borrowed = f" with the {quantity(demand.loan_bytes)} that a copy borrows" if demand.loan_bytes else ""
        return (
            f"needs {quantity(demand.size_bytes)}{borrowed}, and has {quantity(max(0, account.free_bytes))} "
            f"of {quantity(report.total)} free{beside}"
        )
    return None


def _unmet(capacity: NodeCapacity, name: str, demand: Demand, needs: list[Need]) -> str | None:
    account, report = demand.account, demand.account.report
    for hints, size_bytes in demand.hinted.items():
        if (hinted := report.hinted.get(hints)) is None:
            return f"has not reported for the hints {hints!r}"
        if hinted.obstacle:
            return f"cannot be used: {hinted.obstacle}"
        if size_bytes > (free_bytes := max(0, hinted.available - account.promised_bytes)):
            return (
                f"needs {quantity(size_bytes)}, and has {quantity(free_bytes)} free under the hints {hints!r}"
            )
    # The report knows the volumes that exist, and not that the pod's own must keep apart from each other.
    own = [need for need in needs if capacity.class_name(need.storage_class.class_name) == name]
    for need in own:
        hints, names = need.storage_class.required_hints, set(need.storage_class.required_apart)
        apart = [each for each in own if each is need or names.intersection(each.storage_class.groups)]
        if len(apart) > 1:
            size_bytes = account.granted(max(each.size_bytes for each in apart))
            places = 1 + sum(size_bytes <= each for each in report.hinted[hints].apart)
            if places < len(apart):
                return (
                    f"needs separate disks for {len(apart)} volumes of up to {quantity(size_bytes)}, "
                    f"and has them for {places} under the hints {hints!r}"
                )
    return None


def _contention(
    capacity: NodeCapacity, name: str, demand: Demand, sums: Mapping[tuple[str, str], Reserved]
) -> Refusal | None:
    """Whether other pods are in the way. Where no ledger is exact, any other is."""
    account, report, node = demand.account, demand.account.report, capacity.lease.node
    alone = bool(report.shares_with or demand.hinted)
    for each in (name, *report.shares_with):
        theirs, reserved = capacity.accounts.get(each), sums.get((node, each), _NOTHING_RESERVED)
        if theirs and (theirs.busy_with_hints or (alone and theirs.busy)):
            return Refusal(f"class {name} takes one pod at a time, and a volume is being made", Until.REPORT)
        if reserved.with_hints or (alone and reserved.volumes):
            return Refusal(f"class {name} takes one pod at a time, and another may be coming", Until.CHOICE)
    reserved = sums.get((node, name), _NOTHING_RESERVED)
    if (
        demand.size_bytes + reserved.size_bytes > account.free_bytes
        or account.volumes + demand.volumes + reserved.volumes > report.max_volumes
    ):
        return Refusal(
            f"class {name} needs {quantity(demand.size_bytes)}, and of {quantity(account.free_bytes)} free "
            f"holds {quantity(reserved.size_bytes)} for {reserved.volumes} claims that may be coming",
            Until.CHOICE,
        )
    return None


def refusals_of(
    ledger: Ledger, needs: list[Need], nodes: list[str], reserved: Mapping[tuple[str, str], Reserved]
) -> dict[str, Refusal]:
    # A claim that has its node is counted on that node already.
    new = [need for need in needs if not need.claim.node]
    ties = [tie for need in needs if (tie := tie_of(need))]
    refusals, now = {}, time.time()
    for node in nodes:
        label = label_of(node)
        refusal = next((why for only, why in ties if only != label), None) if ties else None
        if new and not refusal:
            capacity = ledger.nodes.get(label)
            refusal = judge(capacity, new, reserved, now) if capacity else NO_REPORT
        if refusal:
            refusals[node] = refusal
    return refusals


def roomiest_first(ledger: Ledger, needs: list[Need]) -> list[str]:
    """The names of the nodes that have reported."""

    def free_bytes(capacity: NodeCapacity) -> int:
        names = {capacity.class_name(need.storage_class.class_name) for need in needs}
        return sum(capacity.accounts[name].free_bytes for name in names & capacity.accounts.keys())

    ranked = sorted(ledger.nodes.values(), key=lambda each: (-free_bytes(each), each.lease.node))
    return [capacity.lease.report.node for capacity in ranked]


def tie_of(need: Need) -> tuple[str, Refusal] | None:
    """The only node that the claim can go to, if any, and the refusal for all others."""
    claim, name = need.claim, need.key[1]
    if claim.node:
        return claim.node, Refusal(f"claim {name} is being made on {claim.node}", Until.REPORT)
    if need.reserved_volume:
        # kube-scheduler would have an empty volume made on any node that the reserved one is not on.
        reason = f"claim {name} is not yet bound to {need.reserved_volume}, which is reserved for it"
        return "", Refusal(reason, Until.REPORT)
    if need.storage_class.problem:
        return "", Refusal(f"StorageClass {claim.storage_class}: {need.storage_class.problem}")
    if claim.source:
        where = (
            f"is on {need.source_node}" if need.source_node else "is not yet a Headroom volume or snapshot"
        )
        return need.source_node, Refusal(f"the source of claim {name}, {claim.source.key[1]}, {where}")
    return None
