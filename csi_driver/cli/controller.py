"""`headroom controller`."""

import asyncio
import logging

from csi_driver import VERSION
from csi_driver.cli.scheduler import start, together
from csi_driver.kubernetes.controller.loop import Controller
from csi_driver.kubernetes.controller.placement import Placement
from csi_driver.kubernetes.ledger import watches
from csi_driver.rpc.cluster.server import serve
from csi_driver.rpc.server import free_socket

log = logging.getLogger(__name__)


def run(namespace: str, steer: str, endpoint: str | None = None, advertise_health: bool = False) -> None:
    path = None if endpoint is None else free_socket(endpoint)
    client = start(namespace)
    controller = Controller(client, namespace, steer_ahead=steer == "ahead")
    log.info("Headroom %s steers restores and clones %s", VERSION, steer)
    loops = [watches.follow(client, controller, namespace), controller.run()]
    if path:
        placement = Placement(client, controller.ledger)
        loops += [placement.follow_pods(), serve(path, client, namespace, placement, advertise_health)]
        log.info("it serves CSI for the cluster on %s", endpoint)
    asyncio.run(together(*loops))
