"""kube-scheduler's extender protocol, over HTTP."""

import logging
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import msgspec

from csi_driver.errors import Busy, InvalidRequest
from csi_driver.kubernetes.extender.extender import Extender
from csi_driver.kubernetes.ledger.objects import Pod, PodObject

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 << 20


class _Arguments(msgspec.Struct, rename="pascal"):
    pod: PodObject
    node_names: list[str] | None = None
    # For preemption: the pods that would be evicted from each node.
    node_name_to_meta_victims: dict[str, Any] | None = None


def _filter(extender: Extender, pod: Pod, nodes: list[str]) -> object:
    refused = extender.filter(pod, nodes)
    passed = [node for node in nodes if node not in refused]
    # Unresolvable, since evicting pods frees no volume.
    return {"NodeNames": passed, "FailedAndUnresolvableNodes": refused}


def _prioritize(extender: Extender, pod: Pod, nodes: list[str]) -> object:
    scores = extender.prioritize(pod, nodes)
    return [{"Host": node, "Score": scores.get(node, 0)} for node in nodes]


def _preempt(extender: Extender, pod: Pod, victims: dict[str, Any]) -> object:
    nodes = extender.worth_preempting(pod, list(victims))
    return {"NodeNameToMetaVictims": {node: victims[node] for node in nodes}}


# Each verb's function, and the field of the arguments that has its nodes.
_VERBS: dict[str, tuple[Callable[[Extender, Pod, Any], object], str]] = {
    "/filter": (_filter, "node_names"),
    "/prioritize": (_prioritize, "node_names"),
    "/preempt": (_preempt, "node_name_to_meta_victims"),
}


class Server(ThreadingHTTPServer):
    def __init__(self, address: tuple[str, int], extender: Extender) -> None:
        super().__init__(address, _Handler)
        self.extender = extender


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # Longer than Go's client keeps an idle connection, so that it is the one to close it.
    timeout = 120

    def do_GET(self) -> None:
        if self.path != "/readyz":
            self._fail(HTTPStatus.NOT_FOUND, "only /readyz can be read")
        elif self.server.extender.ready:
            self._reply(HTTPStatus.OK, {"unreadable": self.server.extender.unreadable()})
        else:
            self._fail(HTTPStatus.SERVICE_UNAVAILABLE, "the ledger is reading the API")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if self.path not in _VERBS:
            return self._fail(HTTPStatus.NOT_FOUND, f"the verbs are {', '.join(_VERBS)}")
        if not length.isdecimal() or len(length) > 10 or int(length) > MAX_BODY_BYTES:
            return self._fail(HTTPStatus.BAD_REQUEST, f"Content-Length must be 0 to {MAX_BODY_BYTES}")
        try:
            arguments = msgspec.json.decode(self.rfile.read(int(length)), type=_Arguments)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return self._fail(HTTPStatus.BAD_REQUEST, f"this is not an ExtenderArgs: {error}")
        # kube-scheduler shows the text of a filter's error only if the status is OK.
        status = HTTPStatus.OK if self.path == "/filter" else HTTPStatus.SERVICE_UNAVAILABLE
        verb, field = _VERBS[self.path]
        if (nodes := getattr(arguments, field)) is None:
            return self._fail(status, "set nodeCacheCapable: true for this extender")
        try:
            answer = verb(self.server.extender, arguments.pod.pod, nodes)
        except (Busy, InvalidRequest) as error:
            return self._reply(status, {"Error": f"Headroom will be asked again: {error}"})
        self._reply(HTTPStatus.OK, answer)

    def _fail(self, status: HTTPStatus, reason: str) -> None:
        self.close_connection = True  # The body may be unread.
        self._reply(status, {"Error": reason})

    def _reply(self, status: HTTPStatus, answer: object) -> None:
        body = msgspec.json.encode(answer)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)
