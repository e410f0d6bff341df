"""Number partitioning: deal weights into bins so that the lightest bin is as heavy as possible.

A greedy deal is improved by exchanges, and then a search looks for anything better. The work is counted
in steps and never in time, so the same input gives the same answer on every machine.
"""

from collections.abc import Sequence
from itertools import accumulate

SEARCH_STEPS = 400_000


def partition(weights: Sequence[int], bases: Sequence[int]) -> list[int]:
    """Return the bin of each weight. Bin `i` starts out holding `bases[i]`."""
    order = sorted(range(len(weights)), key=lambda index: -weights[index])
    search = _Search([weights[index] for index in order], bases)
    best = search.completed([])
    while (start := search.reach(min(search.loads(best)) + 1)) is not None:
        best = search.completed(start)
    return [bin_ for _, bin_ in sorted(zip(order, best, strict=True))]


class _Search:
    """Weights are heaviest first. A deal lists the bins of the first so many of them."""

    def __init__(self, weights: list[int], bases: Sequence[int]) -> None:
        self.weights = weights
        self.bases = bases
        self.remaining = [*accumulate(reversed(weights), initial=0)][::-1]
        self.steps_left = SEARCH_STEPS

    def loads(self, deal: list[int]) -> list[int]:
        loads = list(self.bases)
        for weight, bin_ in zip(self.weights, deal, strict=False):
            loads[bin_] += weight
        return loads

    def completed(self, deal: list[int]) -> list[int]:
        """Deal the rest to the lightest bins, then even the bins out."""
        loads = self.loads(deal)
        for weight in self.weights[len(deal) :]:
            deal.append(loads.index(min(loads)))
            loads[deal[-1]] += weight
        while self.steps_left > 0 and self._exchange(deal):
            pass
        return deal

    def _exchange(self, deal: list[int]) -> bool:
        """Make the move or swap that helps the lightest bin most. False if none helps."""
        loads = self.loads(deal)
        lightest = loads.index(min(loads))
        returns = [(None, 0), *((i, self.weights[i]) for i, bin_ in enumerate(deal) if bin_ == lightest)]
        self.steps_left -= len(deal) * len(returns)
        best_gain, best = 0, None
        for taken, (weight, donor) in enumerate(zip(self.weights, deal, strict=True)):
            gap = loads[donor] - loads[lightest]
            for given, returned in returns:
                gain = min(weight - returned, gap - weight + returned)
                if gain > best_gain:
                    best_gain, best = gain, (taken, given)
        if best is None:
            return False
        taken, given = best
        if given is not None:
            deal[given] = deal[taken]
        deal[taken] = lightest
        return True

    def reach(self, target: int) -> list[int] | None:
        """The start of a deal that brings every bin to `target`. None if none exists, or steps ran out."""
        stack: list[tuple[list[int], list[int]]] = [([], [max(0, target - base) for base in self.bases])]
        seen = set()
        while stack and self.steps_left > 0:
            deal, needs = stack.pop()
            self.steps_left -= len(needs)
            if not any(needs):
                return deal
            dealt = len(deal)
            state = (dealt, *sorted(needs))
            if sum(needs) > self.remaining[dealt] or state in seen:
                continue
            seen.add(state)
            # Bins with equal needs are alike. The neediest goes on the stack last, to be tried first.
            for need in sorted(set(needs) - {0}):
                bin_, after = needs.index(need), needs.copy()
                after[bin_] = max(0, need - self.weights[dealt])
                stack.append(([*deal, bin_], after))
        return None
