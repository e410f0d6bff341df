"""On a node: the certificates of the controller's replicas, from their Leases. No node may write those."""

import contextlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from csi_driver.engine import Periodic, Sleep
from csi_driver.kubernetes import report
from csi_driver.kubernetes.reporter.pod_api import PodApi
from csi_driver.node import Node

# However often someone connects, the API is asked no more often than this.
PAUSE_SECONDS = 0.5


class Controllers:
    """While the API does not answer, what was last read stays."""

    def __init__(self, namespace: str) -> None:
        self.certificates: frozenset[str] = frozenset()
        self._api, self._wanted = PodApi(), threading.Event()
        # Version 0 lets the API server answer from its cache.
        self._path = f"{report.leases_in(namespace)}?labelSelector={report.CONTROLLER_KEY}&resourceVersion=0"

    def start(self, node: Node) -> None:
        what, retry = "read the controller's certificates", (1.0, 5.0)
        Periodic(what, self._read, self._news, retry, lambda _: PAUSE_SECONDS).start(node)

    def read_soon(self) -> None:
        self._wanted.set()

    @contextmanager
    def _news(self) -> Iterator[Sleep]:
        self._wanted.clear()
        yield self._wanted.wait

    def _read(self) -> float:
        found: set[str] = set()
        for lease in self._api.get(self._path)["items"]:
            with contextlib.suppress(KeyError, msgspec.DecodeError):
                found.update(report.of_controller(lease).certificates)
        self.certificates = frozenset(found)
        return report.RENEW_SECONDS
