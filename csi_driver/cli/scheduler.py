"""`headroom scheduler`: follow the API, and answer kube-scheduler."""

import asyncio
import logging
import signal
import sys
import threading
import time

import lightkube

from csi_driver import VERSION
from csi_driver.errors import ConfigError
from csi_driver.scheduler import explaining, watching, web
from csi_driver.scheduler.extender import Extender
from csi_driver.scheduler.scoring import Strategy

log = logging.getLogger(__name__)

# Holds end with their process. This lets kube-scheduler write the choices that they stood for.
SETTLE_SECONDS = 2.0


def run(namespace: str, listen: str, strategy: str) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("csi_driver").setLevel(logging.INFO)
    # It has nothing to save. As a container's first process it would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    host, _, port = listen.rpartition(":")
    if not host or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
        raise ConfigError(f"--listen must be HOST:PORT, not {listen[:80]!r}")
    try:
        client = lightkube.AsyncClient()
    except lightkube.ConfigError as error:
        raise ConfigError(f"there is neither a service account nor a kubeconfig: {error}") from error
    extender = Extender(Strategy(strategy))
    try:
        server = web.Server((host, int(port)), extender)
    except OSError as error:
        raise ConfigError(f"cannot listen on {listen}: {error.strerror}") from error
    threading.Thread(target=server.serve_forever, daemon=True).start()
    log.info("Headroom %s is set to %s, and listens on %s:%d", VERSION, strategy, host, server.server_port)
    time.sleep(SETTLE_SECONDS)
    asyncio.run(_follow(client, extender, namespace))


async def _follow(client: lightkube.AsyncClient, extender: Extender, namespace: str) -> None:
    await asyncio.gather(watching.follow(client, extender, namespace), explaining.explain(client, extender))
