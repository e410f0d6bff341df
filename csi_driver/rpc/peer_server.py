"""A node's server on the network. It speaks mutual TLS, and serves only the cluster's controller."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import grpc
from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import BoolValue, StringValue

from csi_driver.errors import ConfigError
from csi_driver.kubernetes.keys import Key, Keys
from csi_driver.metadata import Kind
from csi_driver.node import Node
from csi_driver.rpc import handlers
from csi_driver.rpc.calls import MAX_CALLS, Calls
from csi_driver.volumes import create

PEER_SERVICE = "headroom.Peer"
_OPTIONS = [
    # Otherwise a second process could listen on the same port.
    ("grpc.so_reuseport", 0),
    # The controller's pings, by which it notices a node that has died during a call.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # And ours, which end the connections and calls of a controller that has died.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.server_handshake_timeout_ms", 10_000),
]


class Trusted(Protocol):
    certificates: frozenset[str]

    def read_soon(self) -> None: ...


class PeerService:
    """What the controller asks beyond CSI."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def HasVolume(self, request: StringValue) -> BoolValue:
        """Whether a volume of this CSI name is here, or is being made."""
        return BoolValue(value=create.is_taken(self._node, Kind.VOLUME, request.value))

    def HasSnapshot(self, request: StringValue) -> BoolValue:
        return BoolValue(value=create.is_taken(self._node, Kind.SNAPSHOT, request.value))


class PeerServer:
    def __init__(self, address: str, keys: Keys, trusted: Trusted) -> None:
        """It takes the port, and serves nothing until it is started."""
        self._keys, self._trusted = keys, trusted
        self._in_use: tuple[Key, frozenset[str]] | None = None
        self.server = grpc.server(ThreadPoolExecutor(MAX_CALLS + 16), options=_OPTIONS)
        credentials = grpc.dynamic_ssl_server_credentials(
            self._configuration(), self._on_connection, require_client_authentication=True
        )
        try:
            self.server.add_secure_port(address, credentials)
        except RuntimeError as error:
            raise ConfigError(f"cannot listen on {address}") from error

    def start(self, calls: Calls, services: tuple[object, ...], node: Node) -> None:
        def wrap(method: Callable[[Any], Message], limited: bool) -> handlers.Handler:
            return self._guarded(calls.wrap(method, limited))

        peer, codec = PeerService(node), (StringValue.FromString, BoolValue.SerializeToString)
        methods = {
            each.__name__: grpc.unary_unary_rpc_method_handler(wrap(each, True), *codec)
            for each in (peer.HasVolume, peer.HasSnapshot)
        }
        own = grpc.method_handlers_generic_handler(PEER_SERVICE, methods)
        self.server.add_generic_rpc_handlers([own, *(handlers.of(each, wrap) for each in services)])
        self.server.start()

    def _guarded(self, handle: handlers.Handler) -> handlers.Handler:
        """A connection outlasts the trust with which it began."""

        def guarded(request: Message, context: grpc.ServicerContext) -> Message:
            shown: Any = context.auth_context().get("x509_pem_cert", ())
            if not any(each.decode() in self._trusted.certificates for each in shown):
                self._trusted.read_soon()
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "no controller's Lease has this certificate")
            reply: Message = handle(request, context)
            return reply

        return guarded

    def _on_connection(self) -> Any:
        """The new configuration, if there is one. This must not wait, so a controller that has just started
        is refused once, and connects again."""
        self._trusted.read_soon()
        is_current = self._in_use == (self._keys.current, self._trusted.certificates)
        return None if is_current else self._configuration()

    def _configuration(self) -> grpc.ServerCertificateConfiguration:
        key, trusted = self._in_use = self._keys.current, self._trusted.certificates
        # gRPC demands a root. Only this process has the key of its own certificate.
        roots = "".join(trusted) or key.certificate
        return grpc.ssl_server_certificate_configuration(
            [(key.private, key.certificate.encode())], roots.encode()
        )
