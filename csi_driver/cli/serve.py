"""`headroom serve`: start, wait for a signal, stop."""

import gc
import logging
import os
import signal
import sys
from pathlib import Path

from csi_driver import VERSION, config
from csi_driver.capacity import hints
from csi_driver.cli import logs
from csi_driver.engine import loop
from csi_driver.errors import ConfigError
from csi_driver.host import programs, throttle
from csi_driver.node.node import Node
from csi_driver.rpc.options import Options
from csi_driver.rpc.server import Server, free_socket
from csi_driver.volumes.attach import ceilings

log = logging.getLogger(__name__)

MAX_NODE_ID_BYTES = 256
MAX_LOCATION_BYTES = 253
JOB_GRACE_SECONDS = 10.0


def run(
    config_path: Path,
    endpoint: str,
    node_id: str,
    command_timeout: float,
    report_namespace: str | None,
    location: str,
    metrics_address: str | None,
    log_format: str,
    advertise_health: bool,
    snapshot_size: str,
    io_cgroup: str,
) -> None:
    logs.start(log_format)
    if not node_id.isprintable() or not 0 < len(node_id.encode()) <= MAX_NODE_ID_BYTES:
        raise ConfigError(f"--node-id must be 1 to {MAX_NODE_ID_BYTES} bytes of printable text")
    if location and (len(location) > MAX_LOCATION_BYTES or not hints.LOCATION.fullmatch(location)):
        raise ConfigError(
            f"--location must be a dotted name of at most {MAX_LOCATION_BYTES} bytes, such as rack7.dc1"
        )
    node = Node(config.load(config_path), node_id, location)
    programs.deadline_seconds = command_timeout
    throttle.cgroup = io_cgroup
    programs.locate("lvm")
    path = free_socket(endpoint)

    # Through a pipe, since a signal may land on any thread, and only this one runs Python's handlers.
    signals, wakeup = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)

    if report_namespace is not None:
        from csi_driver.kubernetes.reporter import lease

        lease.start(node, report_namespace)
    observe = None
    if metrics_address is not None:
        from csi_driver.diagnostics import metrics

        observe = metrics.serve(node, metrics_address)
    # A thread that computes hands over this soon, so that GetCapacity does not queue behind a create.
    sys.setswitchinterval(0.0002)
    # The modules need not be searched for garbage again and again.
    gc.freeze()
    loop.start(node)
    ceilings.keep(node)
    server = Server(node, path, Options(advertise_health, snapshot_size == "requested"), observe)
    log.info("Headroom %s serves node %r on %s", VERSION, node_id, endpoint)
    log.info("stopping on %s", signal.Signals(os.read(signals, 1)[0]).name)
    server.stop(grace_seconds=2 * command_timeout)
    node.jobs.stop(JOB_GRACE_SECONDS)
