"""`headroom scheduler`, and how it and `headroom controller` start."""

import asyncio
import logging
import signal
import sys
import threading
import time
from collections.abc import Awaitable

from csi_driver import VERSION
from csi_driver.addresses import host_and_port
from csi_driver.errors import ConfigError
from csi_driver.kubernetes import api, report
from csi_driver.kubernetes.extender import pending_claims, web
from csi_driver.kubernetes.extender.extender import Extender
from csi_driver.kubernetes.extender.scores import Strategy
from csi_driver.kubernetes.ledger import watches

log = logging.getLogger(__name__)

# Reservations are kept in memory. After a restart the extender waits so long, so that pods that it had just
# approved show up in the API.
START_DELAY_SECONDS = 2.0


def run_extender(namespace: str, listen: str, strategy: str, metrics_address: str | None) -> None:
    host, port = host_and_port("--listen", listen, lowest_port=0)
    if not host:
        raise ConfigError(f"--listen must be HOST:PORT, not {listen[:80]!r}")
    client = start(namespace)
    extender = Extender(Strategy(strategy))
    try:
        server = web.Server((host, port), extender)
    except OSError as error:
        raise ConfigError(f"cannot listen on {listen}: {error.strerror}") from error
    if metrics_address:
        from csi_driver.kubernetes.extender import metrics

        metrics.serve(extender, metrics_address)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    log.info("Headroom %s is set to %s, and listens on %s:%d", VERSION, strategy, host, server.server_port)
    time.sleep(START_DELAY_SECONDS)
    asyncio.run(
        together(watches.follow(client, extender, namespace), pending_claims.explain(client, extender))
    )


def start(namespace: str) -> api.Api:
    report.check_namespace("--namespace", namespace)
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("csi_driver").setLevel(logging.INFO)
    # It has nothing to save. As a container's first process it would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    return api.of_pod()


async def together(*loops: Awaitable[None]) -> None:
    await asyncio.gather(*loops)
