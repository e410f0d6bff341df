"""The gRPC server and its socket."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from csi_driver.engine import Runner
from csi_driver.errors import ConfigError
from csi_driver.rpc.calls import MAX_CALLS, Calls, Observer, Options
from csi_driver.rpc.controller import ControllerService
from csi_driver.rpc.identity import IdentityService
from csi_driver.rpc.node import NodeService
from csi_driver.waiting import poll
from csi_proto import csi_pb2 as csi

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
    def __init__(self, runner: Runner, path: Path, options: Options, observe: Observer | None = None) -> None:
        self._calls = Calls(observe)
        identity = IdentityService(runner.node.config.classes)
        services = (identity, ControllerService(runner, options), NodeService(runner, options))
        self._server = grpc.server(ThreadPoolExecutor(MAX_CALLS + 16), list(map(self._handlers, services)))
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._server.add_insecure_port(f"unix:{path}")
        except RuntimeError as error:
            raise ConfigError(f"cannot listen on {path}") from error
        self._server.start()

    def _handlers(self, service: object) -> grpc.GenericRpcHandler:
        """Serve the methods that the class has. gRPC answers UNIMPLEMENTED for the others."""
        descriptor = csi.DESCRIPTOR.services_by_name[type(service).__name__.removesuffix("Service")]
        handlers = {
            method.name: grpc.unary_unary_rpc_method_handler(
                self._calls.wrap(getattr(service, method.name), limited=descriptor.name != "Identity"),
                getattr(csi, method.input_type.name).FromString,
                getattr(csi, method.output_type.name).SerializeToString,
            )
            for method in descriptor.methods
            if hasattr(service, method.name)
        }
        return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)

    def stop(self, grace_seconds: float) -> None:
        """Take no new calls, and finish those that run. Those that only wait answer ABORTED."""
        self._calls.closing.set()
        self._server.stop(grace_seconds).wait()
