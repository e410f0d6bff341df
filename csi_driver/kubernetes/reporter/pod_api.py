"""The few requests that a node makes of the API server, as its pod's service account.

A Kubernetes client library would add about half again to the memory of every node's driver.
"""

import http.client
import os
import ssl
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from csi_driver.errors import ConfigError, Unavailable
from csi_driver.kubernetes.trust import accept_as_kubectl_does

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
TIMEOUT_SECONDS = 10.0


class PodApi:
    def __init__(self) -> None:
        try:
            self._host = os.environ["KUBERNETES_SERVICE_HOST"]
            self._port = int(os.environ["KUBERNETES_SERVICE_PORT"])
            self._trust = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
        except (KeyError, ValueError, OSError) as error:
            raise ConfigError(
                f"this needs a Kubernetes pod, with a service account in {ACCOUNT}: {error!r}"
            ) from error
        accept_as_kubectl_does(self._trust)

    def get(self, path: str) -> Any:
        return self._request("GET", path, None)

    def find(self, path: str) -> Any:
        """None if there is no such object."""
        return self._request("GET", path, None, optional=True)

    def apply(self, path: str, document: dict[str, Any]) -> None:
        """Create or replace the object."""
        self._request("PATCH", f"{path}?fieldManager=headroom&force=true", msgspec.json.encode(document))

    def _request(self, method: str, path: str, body: bytes | None, optional: bool = False) -> Any:
        connection = http.client.HTTPSConnection(
            self._host, self._port, timeout=TIMEOUT_SECONDS, context=self._trust
        )
        try:
            # The kubelet renews the token, so it is read each time.
            headers = {
                "Authorization": f"Bearer {(ACCOUNT / 'token').read_text().strip()}",
                "Content-Type": "application/apply-patch+yaml",
            }
            with closing(connection):
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise Unavailable(f"the Kubernetes API does not answer: {error}") from error
        if optional and response.status == http.HTTPStatus.NOT_FOUND:
            return None
        if response.status >= 300:
            raise Unavailable(f"the Kubernetes API answers {response.status} for {path}: {answer[:400]!r}")
        return msgspec.json.decode(answer)
