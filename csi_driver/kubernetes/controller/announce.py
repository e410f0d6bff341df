"""Keeping a replica's Lease: the certificates that nodes are to trust, and the nodes that it cannot reach."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import Callable
from datetime import UTC, datetime

from csi_driver.errors import HeadroomError
from csi_driver.kubernetes import report
from csi_driver.kubernetes.api import Api
from csi_driver.kubernetes.keys import Keys

log = logging.getLogger(__name__)

PAUSE_SECONDS = 1.0
# An annotation has room for so many nodes, each with the longest name and reason.
MAX_UNREACHABLE = 400


async def announce(
    api: Api, namespace: str, keys: Keys, troubles: Callable[[], dict[str, str]], announced: asyncio.Event
) -> None:
    """Never returns. `announced` is set once the Lease is there."""
    name = os.environ.get("POD_NAME") or f"headroom-controller-{secrets.token_hex(5)}"
    written, due, complaint = None, 0.0, ""
    while True:
        found = sorted(troubles().items())[:MAX_UNREACHABLE]
        unreachable = {node: reason[: report.MAX_OBSTACLE_CHARS] for node, reason in found}
        now = report.ControllerReport(keys.to_publish(), unreachable)
        if now != written or time.monotonic() > due:
            lease = report.lease(name, report.CONTROLLER_KEY, now, datetime.now(UTC))
            try:
                await api.apply(f"{report.leases_in(namespace)}/{name}", lease)
            except HeadroomError as error:
                if str(error) != complaint:
                    log.warning("cannot write the controller's Lease: %s", error)
                complaint = str(error)
            else:
                written, due, complaint = now, time.monotonic() + report.RENEW_SECONDS, ""
                keys.published()
                announced.set()
        await asyncio.sleep(PAUSE_SECONDS)
