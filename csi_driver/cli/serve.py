"""`headroom serve`: start, wait for a signal, stop. Also the log's two formats."""

import gc
import json
import logging
import os
import signal
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from csi_driver import VERSION, config, service
from csi_driver.addresses import host_and_port
from csi_driver.capacity import hints
from csi_driver.errors import ConfigError
from csi_driver.host import options, programs
from csi_driver.host.options import HostOptions
from csi_driver.node import Node, ownership
from csi_driver.rpc.calls import Options
from csi_driver.rpc.server import Server, free_socket
from csi_driver.volumes.attach import ceilings, loops
from csi_driver.waiting import in_thread
from csi_driver.work.due import open_node

if TYPE_CHECKING:
    from csi_driver.rpc.peer_server import PeerServer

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
    peer_address: str | None,
    location: str,
    metrics_address: str | None,
    log_format: str,
    advertise_health: bool,
    snapshot_size: str,
    io_cgroup: str,
) -> None:
    _start_log(log_format)
    if not node_id.isprintable() or not 0 < len(node_id.encode()) <= MAX_NODE_ID_BYTES:
        raise ConfigError(f"--node-id must be 1 to {MAX_NODE_ID_BYTES} bytes of printable text")
    if location and (len(location) > MAX_LOCATION_BYTES or not hints.LOCATION.fullmatch(location)):
        raise ConfigError(
            f"--location must be a dotted name of at most {MAX_LOCATION_BYTES} bytes, such as rack7.dc1"
        )
    if peer_address is not None:
        peer_address = _checked_peer_address(peer_address, report_namespace)
    with options.using(HostOptions(command_timeout, io_cgroup)):
        node = open_node(config.load(config_path), node_id, location, is_driver=True)
        answers = Options(advertise_health, snapshot_size == "requested")
        _serve(node, endpoint, answers, report_namespace, peer_address, metrics_address)


def _checked_peer_address(address: str, report_namespace: str | None) -> str:
    host, port = host_and_port("--peer-address", address)
    if report_namespace is None:
        raise ConfigError("--peer-address needs --report-namespace, where the certificates are exchanged")
    if host in ("", "0.0.0.0", "::"):
        raise ConfigError("--peer-address must have a host that the controller can connect to")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _serve(
    node: Node,
    endpoint: str,
    answers: Options,
    report_namespace: str | None,
    peer_address: str | None,
    metrics_address: str | None,
) -> None:
    programs.locate("lvm")
    path = free_socket(endpoint)

    # Through a pipe, since a signal may land on any thread, and only this one runs Python's handlers.
    signals, wakeup = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)

    peer_server = None if report_namespace is None else _join_cluster(node, report_namespace, peer_address)
    observe = None
    if metrics_address is not None:
        from csi_driver.diagnostics import metrics

        observe = metrics.serve(node, metrics_address)
    # A thread that computes hands over this soon, so that GetCapacity does not queue behind a create.
    sys.setswitchinterval(0.0002)
    # The modules need not be searched for garbage again and again. Nor need each new inventory be.
    gc.freeze()
    gc.set_threshold(20_000)
    runner = service.start(node)
    ownership.note_node_id(node.node_id)
    ceilings.keep(node)
    in_thread(loops.empty_all)
    server = Server(runner, path, answers, observe, peer_server)
    log.info("Headroom %s serves node %r on %s", VERSION, node.node_id, endpoint)
    log.info("stopping on %s", signal.Signals(os.read(signals, 1)[0]).name)
    server.stop(grace_seconds=2 * options.current().command_timeout)
    node.jobs.stop(JOB_GRACE_SECONDS)


def _join_cluster(node: Node, namespace: str, peer_address: str | None) -> "PeerServer | None":
    from csi_driver.kubernetes.reporter import lease

    if peer_address is None:
        lease.start(node, namespace, None)
        return None
    from csi_driver.kubernetes.keys import Keys
    from csi_driver.kubernetes.reporter.controllers import Controllers
    from csi_driver.rpc.peer_server import PeerServer

    keys, controllers = Keys(node.node_id), Controllers(namespace)
    server = PeerServer(peer_address, keys, controllers)
    lease.start(node, namespace, (peer_address, keys))
    controllers.start(node)
    return server


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _start_log(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Json() if log_format == "json" else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.getLogger("sh").setLevel(logging.WARNING)  # It logs command lines, mount flags and all.
