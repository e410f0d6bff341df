"""Ranking the nodes that fit: by the wishes of hints first, and then to spread or to pack."""

from collections.abc import Mapping
from enum import StrEnum

from csi_driver.capacity.hints import is_within
from csi_driver.kubernetes.ledger.accounts import NodeCapacity
from csi_driver.kubernetes.ledger.fit import Refusal, Reserved, demands_on
from csi_driver.kubernetes.ledger.ledger import Need

# kube-scheduler's scale for extenders.
MAX_SCORE = 10


class Strategy(StrEnum):
    SPREAD = "spread"
    PACK = "pack"


def scores(
    nodes: dict[str, NodeCapacity],
    needs: list[Need],
    reserved: Mapping[tuple[str, str], Reserved],
    strategy: Strategy,
) -> dict[str, int]:
    """The scale is coarse, so it is stretched over these nodes, and the best alone gets the top score."""
    if not nodes:
        return {}
    sign = 1 if strategy is Strategy.PACK else -1
    fits = _stretched({name: sign * _fullness(capacity, needs, reserved) for name, capacity in nodes.items()})
    merits = _stretched(
        {name: 2 * _wishes_met(capacity, needs) + fits[name] for name, capacity in nodes.items()}
    )
    result = {name: int(merit * (MAX_SCORE - 1)) for name, merit in merits.items()}
    return result | {max(merits, key=merits.__getitem__): MAX_SCORE}


def _stretched(values: dict[str, float]) -> dict[str, float]:
    """From 0 to 1."""
    low, high = min(values.values()), max(values.values())
    return {name: (value - low) / (high - low) if high > low else 1.0 for name, value in values.items()}


def _fullness(capacity: NodeCapacity, needs: list[Need], sums: Mapping[tuple[str, str], Reserved]) -> float:
    """The mean over the pod's classes, once its volumes are there."""
    demands = demands_on(capacity, needs)
    if isinstance(demands, Refusal):
        return 0.0
    free = 0.0
    for name, demand in demands.items():
        reserved = sums.get((capacity.lease.node, name))
        free_bytes = (
            demand.account.free_bytes - demand.size_bytes - (reserved.likely_bytes if reserved else 0)
        )
        free += free_bytes / (demand.account.report.total or 1)
    return 1 - free / len(demands)


def _wishes_met(capacity: NodeCapacity, needs: list[Need]) -> int:
    met = 0
    for need in needs:
        wishes = need.storage_class
        met += sum(name in capacity.names for name in wishes.near)
        met += sum(is_within(capacity.lease.report.location, location) for location in wishes.locations)
    return met
