"""The gRPC server and its socket."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from csi_driver.engine import Runner
from csi_driver.errors import ConfigError
from csi_driver.rpc import handlers
from csi_driver.rpc.calls import MAX_CALLS, Calls, Observer, Options
from csi_driver.rpc.controller import ControllerService
from csi_driver.rpc.identity import IdentityService
from csi_driver.rpc.node import NodeService
from csi_driver.waiting import poll

if TYPE_CHECKING:
    from csi_driver.rpc.peer_server import PeerServer

MAX_SOCKET_PATH_BYTES = 107
# A driver that was killed while it started a program leaves its socket open in that child for a moment.
LINGER_SECONDS = 2.0


def free_socket(endpoint: str) -> Path:
    """The endpoint's path, with a stale socket out of the way. gRPC would also replace a live one."""
    path = Path(endpoint.removeprefix("unix://"))
    if not endpoint.startswith("unix:///") or len(bytes(path)) > MAX_SOCKET_PATH_BYTES:
        raise ConfigError(
            f"the endpoint must be unix:///PATH, with a path of at most {MAX_SOCKET_PATH_BYTES} bytes"
        )
    if path.is_socket():
        if not poll(lambda: not _is_listening(path), LINGER_SECONDS, pause=0.1):
            raise ConfigError(f"another process is listening on {path}")
        path.unlink(missing_ok=True)
    elif path.exists():
        raise ConfigError(f"{path} exists and is not a socket")
    return path


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


class Server:
    def __init__(
        self,
        runner: Runner,
        path: Path,
        options: Options,
        observe: Observer | None,
        peer: "PeerServer | None",
    ) -> None:
        self._calls = Calls(observe)
        identity, controller = IdentityService(runner.node.config.classes), ControllerService(runner, options)
        services = (identity, controller, NodeService(runner, options))
        server = grpc.server(
            ThreadPoolExecutor(MAX_CALLS + 16), [handlers.of(each, self._calls.wrap) for each in services]
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            server.add_insecure_port(f"unix:{path}")
        except RuntimeError as error:
            raise ConfigError(f"cannot listen on {path}") from error
        server.start()
        self._servers = [server]
        if peer:
            peer.start(self._calls, (identity, controller), runner.node)
            self._servers.append(peer.server)

    def stop(self, grace_seconds: float) -> None:
        """Take no new calls, and finish those that run. Those that only wait answer ABORTED."""
        self._calls.closing.set()
        for stopped in [each.stop(grace_seconds) for each in self._servers]:
            stopped.wait()
