"""Requests to the API server. lightkube supplies the credentials.

Its own watch is not used: that ends a line at U+0085 too, which anyone can put into an annotation.
"""

import json
import os
import re
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx2 as httpx
import lightkube
import msgspec
from lightkube.config import client_adapter
from lightkube.config.kubeconfig import SingleConfig
from lightkube.config.models import NameValue

from csi_driver.errors import ConfigError, Unavailable
from csi_driver.kubernetes.trust import accept_as_kubectl_does

Object = dict[str, Any]

PAGE = 500
# Far more than any field that is read.
_MAX_DEPTH = 100
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[][{}]')
_EXEC_V1 = "client.authentication.k8s.io/v1"
_JSON = {"Content-Type": "application/json"}


class Refused(Unavailable):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the Kubernetes API answers {status}: {message[:400]}")
        self.status = status


class Api:
    def __init__(self, config: SingleConfig) -> None:
        self.server = config.cluster.server
        options = client_adapter.ConnectionParams().httpx_params(config)
        accept_as_kubectl_does(options["verify"])
        self._http = httpx.AsyncClient(**options)

    async def close(self) -> None:
        await self._http.aclose()

    async def pages(self, path: str, **query: str) -> AsyncIterator[Object]:
        """The parts of a list. Each has `items`, and the version to watch from in its `metadata`."""
        position = ""
        while True:
            page = await self._request("GET", path, params=query | {"limit": PAGE, "continue": position})
            yield page
            if not (position := page["metadata"].get("continue", "")):
                return

    async def watch(self, path: str, **query: str) -> AsyncIterator[tuple[str, Object]]:
        """Each change's type and object, until the server ends the watch."""
        timeout, query = httpx.Timeout(10, read=None), query | {"watch": "true"}
        async with self._http.stream("GET", path, params=query, timeout=timeout) as response:
            if response.is_error:
                await response.aread()
                raise _refusal(response)
            rest = b""
            async for chunk in response.aiter_bytes():
                *lines, rest = (rest + chunk).split(b"\n")
                for event in map(_decode, lines):
                    if event["type"] == "ERROR":
                        raise Refused(event["object"]["code"], event["object"]["message"])
                    yield event["type"], event["object"]

    async def find(self, path: str) -> Object | None:
        """The object as it is now, not as a cache has it. None if there is none."""
        try:
            return await self._request("GET", path)
        except Refused as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def create(self, collection: str, document: Object) -> Object:
        return await self._request("POST", collection, content=msgspec.json.encode(document), headers=_JSON)

    async def delete(self, path: str, as_read: Object) -> None:
        """It is refused if the object has changed since it was read."""
        conditions = {key: as_read["metadata"][key] for key in ("uid", "resourceVersion")}
        options = msgspec.json.encode({"preconditions": conditions})
        await self._request("DELETE", path, content=options, headers=_JSON)

    async def patch(self, path: str, changes: Object) -> Object:
        headers = {"Content-Type": "application/merge-patch+json"}
        return await self._request("PATCH", path, content=msgspec.json.encode(changes), headers=headers)

    async def apply(self, path: str, document: Object) -> None:
        """Create or replace the object."""
        headers = {"Content-Type": "application/apply-patch+yaml"}
        query = {"fieldManager": "headroom", "force": "true"}
        await self._request(
            "PATCH", path, content=msgspec.json.encode(document), headers=headers, params=query
        )

    async def _request(self, method: str, path: str, **options: Any) -> Object:
        try:
            response = await self._http.request(method, path, **options)
            if response.is_error:
                raise _refusal(response)
            return _decode(response.content)
        except httpx.LocalProtocolError:  # Its text quotes the token.
            raise ConfigError("the token has a line break or another character that HTTP forbids") from None
        except (httpx.HTTPError, ValueError) as error:
            raise Unavailable(f"no Kubernetes API answers at {self.server}: {error!r}") from error
        except lightkube.ConfigError as error:
            raise ConfigError(f"cannot log in to {self.server}: {error}") from error


def _decode(text: bytes) -> Object:
    """The server stores managedFields as any user writes them: nested 10,000 deep, or not valid Unicode.
    That must not spoil a whole list."""
    try:
        return msgspec.json.decode(text, type=Object)
    except (RecursionError, ValueError):
        return dict(json.loads(_emptied_below_max_depth(text).decode(errors="replace")))


def _emptied_below_max_depth(text: bytes) -> bytes:
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in (b"{", b"["):
            depth += 1
            if depth == _MAX_DEPTH:
                kept.append(text[start : token.end()])
        elif token[0] in (b"}", b"]"):
            if depth == _MAX_DEPTH:
                start = token.start()
            depth -= 1
    return b"".join([*kept, text[start:]])


def _refusal(response: httpx.Response) -> Refused:
    try:
        return Refused(response.status_code, response.json()["message"])
    except (ValueError, KeyError):
        return Refused(response.status_code, response.text)


def of_pod() -> Api:
    """As the pod's service account, or outside a pod by the kubeconfig."""
    try:
        config = lightkube.KubeConfig.from_service_account().get()
    except lightkube.ConfigError:
        return of_kubeconfig(None, None)
    assert config
    return Api(config)


def of_kubeconfig(file: Path | None, context: str | None) -> Api:
    """The files are found as kubectl finds them. A context's cluster and user must be in its own file."""
    listed = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    wanted = [file] if file else [Path(each).expanduser() for each in listed]
    names = ", ".join(map(str, wanted))
    if not (files := [each for each in wanted if each.is_file()]):
        raise ConfigError(f"there is no kubeconfig at {names}")
    try:
        configs = [lightkube.KubeConfig.from_file(each) for each in files]
        context = context or next((each.current_context for each in configs if each.current_context), None)
        if config := next((each.get(context) for each in configs if context in each.contexts), None):
            _describe_login_plugin(config)
            return Api(config)
    except Exception as error:
        # The parser's own text may quote a token.
        cause = error if isinstance(error, lightkube.ConfigError | OSError | KeyError) else "it is malformed"
        raise ConfigError(f"cannot use the kubeconfig {names}: {cause!r}") from error
    raise ConfigError(f"{names} has no context {context!r}" if context else f"{names} has no current context")


def _describe_login_plugin(config: SingleConfig) -> None:
    """lightkube runs only plugins of version v1beta1. Those of v1 answer alike, once told their version."""
    if config.user and (plugin := config.user.exec) and plugin.apiVersion == _EXEC_V1:
        info = {"apiVersion": _EXEC_V1, "kind": "ExecCredential", "spec": {"interactive": False}}
        variable = NameValue(name="KUBERNETES_EXEC_INFO", value=msgspec.json.encode(info).decode())
        plugin.apiVersion, plugin.env = f"{_EXEC_V1}beta1", [*(plugin.env or []), variable]
