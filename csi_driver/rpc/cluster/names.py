"""Which node has a volume or snapshot of some CSI name. A name must not be made on two."""

import time

from csi_driver.kubernetes.controller import routes
from csi_driver.kubernetes.ledger.ledger import Ledger
from csi_driver.kubernetes.report import STALE_SECONDS
from csi_driver.metadata import Kind
from csi_driver.rpc.cluster.links import Links


class Names:
    def __init__(self, ledger: Ledger, links: Links, kind: Kind) -> None:
        self._ledger, self._links, self._kind = ledger, links, kind
        # Where each name was last sent, and when, the oldest first. Later, its node's report tells.
        self._sent: dict[str, tuple[str, float]] = {}

    def note(self, name: str, node: str) -> None:
        now = time.monotonic()
        self._sent.pop(name, None)
        self._sent[name] = node, now
        while now - self._sent[oldest := next(iter(self._sent))][1] > STALE_SECONDS:
            del self._sent[oldest]

    async def holder(self, name: str, but: str | None = None) -> str | None:
        """A node that may have it is asked, so this fails while that one is down."""
        earlier = [self._sent[name][0]] if name in self._sent else []
        for node in dict.fromkeys([*earlier, *routes.listing_name(self._ledger, name)]):
            if node != but and await self._links.to(node).has_name(self._kind, name):
                return node
        return None
