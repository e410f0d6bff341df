"""The controller's connection to each node, and whether that node can be reached."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import BoolValue, StringValue

from csi_driver.errors import Busy, Unavailable
from csi_driver.kubernetes.keys import Key, Keys, host_name
from csi_driver.kubernetes.ledger.ledger import Ledger
from csi_driver.metadata import Kind
from csi_driver.rpc.calls import MAX_WAIT_SECONDS, Relayed
from csi_driver.rpc.peer_server import PEER_SERVICE
from csi_driver.waiting import time_left
from csi_proto import csi_pb2 as csi

log = logging.getLogger(__name__)

PROBE_SECONDS = 10.0
# For a connection to be made, and for a probe's answer.
PATIENCE_SECONDS = 5.0
# Each call keeps one of a sidecar's threads. A node gets so many at once, and the others wait only while some
# of those end. So a node whose disks hang leaves the sidecars threads for all other nodes.
MAX_CALLS = 32
STALLED_SECONDS = 10.0

_ADDRESS = re.compile(r"([\w.-]+|\[[\w:.]+\]):\d+", re.ASCII)
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 3000),
    # In spite of its name, this is the time that a connection may take.
    ("grpc.min_reconnect_backoff_ms", 5000),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_Code = grpc.StatusCode
# No driver answers with these, so they leave open what became of the call.
_OF_THE_CONNECTION = (_Code.UNAUTHENTICATED, _Code.UNIMPLEMENTED, _Code.CANCELLED, _Code.UNKNOWN)
_REPLIES = {
    method.name: getattr(csi, method.output_type.name)
    for method in csi.DESCRIPTOR.services_by_name["Controller"].methods
}


class _Terms(NamedTuple):
    """A connection is made anew when any of these changes."""

    node: str
    address: str
    certificates: tuple[str, ...]
    own_key: Key


class Link:
    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        # Why the node cannot be reached. Calls then fail at once.
        self.trouble: str | None = None
        # It rises whenever a call that may have changed the node ends.
        self.changes = 0
        self._slots, self._last_ended = asyncio.Semaphore(MAX_CALLS), 0.0
        self._running, self._doubt = 0, asyncio.Event()
        key = terms.own_key
        credentials = grpc.ssl_channel_credentials(
            "".join(terms.certificates).encode(), key.private, key.certificate.encode()
        )
        options = [*_OPTIONS, ("grpc.ssl_target_name_override", host_name(terms.node))]
        self._channel = grpc.aio.secure_channel(f"dns:///{terms.address}", credentials, options)
        self._watcher = asyncio.create_task(self._watch())

    async def ask(self, method: str, request: Message, seconds: float = MAX_WAIT_SECONDS) -> Any:
        """A call of the Controller service that changes nothing."""
        return await self._call(f"/csi.v1.Controller/{method}", request, _REPLIES[method].FromString, seconds)

    async def change(self, method: str, request: Any) -> Any:
        # No node has a use for them.
        request.ClearField("secrets")
        async with self._slot():
            return await self.ask(method, request)

    async def has_name(self, kind: Kind, name: str) -> bool:
        path, request = f"/{PEER_SERVICE}/Has{kind.noun.title()}", StringValue(value=name)
        async with self._slot():
            return bool((await self._call(path, request, BoolValue.FromString, MAX_WAIT_SECONDS)).value)

    def require_reachable(self) -> None:
        if self.trouble:
            raise Unavailable(f"node {self.terms.node} cannot be reached: {self.trouble}")

    async def close(self) -> None:
        """Calls that run may finish."""
        self._watcher.cancel()
        while self._running:
            await asyncio.sleep(1)
        await self._channel.close()

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        self.require_reachable()
        self._running += 1
        try:
            await self._await_slot()
            try:
                yield
            finally:
                self._last_ended, self.changes = time.monotonic(), self.changes + 1
                self._slots.release()
        finally:
            self._running -= 1

    async def _await_slot(self) -> None:
        if not self._slots.locked():
            self._last_ended = time.monotonic()
        while (seconds := self._last_ended + STALLED_SECONDS - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._slots.acquire()
                    return
        raise Busy(f"node {self.terms.node} is at work on {MAX_CALLS} calls")

    async def _call(self, path: str, request: Message, read: Callable[[bytes], Any], seconds: float) -> Any:
        self.require_reachable()
        self._running += 1
        try:
            await self._await_connection()
            return await self._send(path, request, read, min(seconds, time_left.get()()))
        except grpc.aio.AioRpcError as error:
            code = _Code.UNAVAILABLE if error.code() in _OF_THE_CONNECTION else error.code()
            if code in (_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED):
                self._doubt.set()
            raise Relayed(code, f"node {self.terms.node}: {error.details()}") from None
        finally:
            self._running -= 1

    async def _send(self, path: str, request: Message, read: Callable[[bytes], Any], seconds: float) -> Any:
        method: Any = self._channel.unary_unary(path, type(request).SerializeToString, read)
        return await method(request, timeout=seconds)

    async def _await_connection(self) -> None:
        """A node refuses a new controller's first connection. If this times out, the next call says why."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._channel.get_state(try_to_connect=True) is not grpc.ChannelConnectivity.READY:
            if time.monotonic() > deadline:
                return
            await asyncio.sleep(0.1)

    async def _watch(self) -> None:
        while True:
            self._doubt.clear()
            # One miss may be our own, while this process is busy.
            trouble = await self._probe() and await self._probe()
            if trouble and not self.trouble:
                log.warning("node %s cannot be reached: %r", self.terms.node, trouble)
            elif self.trouble and not trouble:
                log.info("node %s can be reached again", self.terms.node)
            self.trouble = trouble
            await asyncio.sleep(0.5)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._doubt.wait(), 0 if trouble else PROBE_SECONDS)

    async def _probe(self) -> str | None:
        await self._await_connection()
        try:
            await self._send("/csi.v1.Identity/Probe", csi.ProbeRequest(), bytes, PATIENCE_SECONDS)
        except grpc.aio.AioRpcError as error:
            return f"{self.terms.address}: {error.details()}"
        return None


class Links:
    """Nodes are named by their topology value."""

    def __init__(self, ledger: Ledger, keys: Keys) -> None:
        self._ledger, self._keys = ledger, keys
        self._links: dict[str, Link] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def to(self, node: str) -> Link:
        if (capacity := self._ledger.nodes.get(node)) is None:
            raise Unavailable(f"no driver reports from node {node}")
        report = capacity.lease.report
        terms = _Terms(report.node, report.address, report.certificates, self._keys.current)
        link = self._links.get(node)
        if link is None or link.terms != terms:
            self._drop(node)
            if not (report.certificates and _ADDRESS.fullmatch(report.address)):
                raise Unavailable(
                    f"the driver on node {report.node} has no --peer-address. It may be an older release"
                )
            link = self._links[node] = Link(terms)
        return link

    def trouble_of(self, node: str) -> str | None:
        try:
            return self.to(node).trouble
        except Unavailable as error:
            return str(error)

    def troubles(self) -> dict[str, str]:
        """By the name of each node that has reported. This also connects to new nodes, and drops old ones."""
        for node in self._links.keys() - self._ledger.nodes.keys():
            self._drop(node)
        found = ((each.lease.report.node, self.trouble_of(node)) for node, each in self._ledger.nodes.items())
        return {name: trouble for name, trouble in found if trouble}

    def _drop(self, node: str) -> None:
        if link := self._links.pop(node, None):
            self._closing.add(task := asyncio.create_task(link.close()))
            task.add_done_callback(self._closing.discard)
