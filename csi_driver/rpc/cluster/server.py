"""The controller's socket."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from csi_driver.errors import ConfigError
from csi_driver.kubernetes.api import Api
from csi_driver.kubernetes.controller.announce import announce
from csi_driver.kubernetes.controller.placement import Placement
from csi_driver.kubernetes.keys import Keys
from csi_driver.rpc import calls, handlers
from csi_driver.rpc.cluster.links import Links
from csi_driver.rpc.cluster.services import ControllerService, IdentityService
from csi_driver.waiting import time_left


async def serve(path: Path, api: Api, namespace: str, placement: Placement, advertise_health: bool) -> None:
    """Never returns."""
    ledger, keys = placement.ledger, Keys("controller")
    links = Links(ledger, keys)
    services = IdentityService(ledger), ControllerService(ledger, links, placement, advertise_health)
    server = grpc.aio.server(handlers=[handlers.of(each, _wrap) for each in services])
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        server.add_insecure_port(f"unix:{path}")
    except RuntimeError as error:
        raise ConfigError(f"cannot listen on {path}") from error
    # The sidecars run as another user, in the pod's group.
    path.chmod(0o660)
    announced = asyncio.Event()
    announcing = asyncio.create_task(announce(api, namespace, keys, links.troubles, announced))
    try:
        # No node would let it in before.
        await announced.wait()
        await server.start()
        await announcing
    finally:
        await server.stop(None)


def _wrap(method: Callable[[Any], Awaitable[Message]], _: bool) -> handlers.Handler:
    async def handle(request: Message, context: grpc.aio.ServicerContext[Message, Message]) -> Message:
        started = time.monotonic()
        # The node's answer must come while the caller still waits.
        allowed = min(context.time_remaining() or calls.MAX_WAIT_SECONDS, calls.MAX_WAIT_SECONDS)
        until = started + allowed - min(1.0, allowed / 8)
        time_left.set(lambda: until - time.monotonic())
        try:
            reply = await method(request)
        except Exception as error:
            await context.abort(*calls.failure(method.__name__, request, error, time.monotonic() - started))
        calls.log_success(method.__name__, request, reply, time.monotonic() - started)
        return reply

    return handle
