"""Which certificates of an API server the two clients accept."""

import asyncio
import json
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from csi_driver.errors import Unavailable
from csi_driver.kubernetes import api
from csi_driver.kubernetes.reporter import pod_api

HOST = "127.0.0.1"
KEY_USAGE = "keyUsage=keyCertSign"
KEY_IDS = ("subjectKeyIdentifier=hash", "authorityKeyIdentifier=keyid")
NO_KEY_IDS = ("subjectKeyIdentifier=none", "authorityKeyIdentifier=none")


class Answering(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "12")
        self.end_headers()
        self.wfile.write(b'{"ok": true}')

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def strict_by_default(monkeypatch):
    """As the image's Python is."""
    create = ssl.create_default_context

    def strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)


def certify(directory, name, extensions, *signer):
    command = ["openssl", "req", "-config", "/dev/null", "-x509", "-nodes", "-subj", f"/CN={name}", *signer]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
    command += [word for each in extensions for word in ("-addext", each)]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)


@contextmanager
def serving(directory, usage=(), ids=KEY_IDS, address=HOST, signer="ca"):
    for name in {"ca", signer}:
        certify(directory, name, ["basicConstraints=critical,CA:true", *usage, *ids])
    signed = ("-CA", f"{signer}.crt", "-CAkey", f"{signer}.key")
    certify(directory, "server", [f"subjectAltName=IP:{address}", *ids], *signed)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.crt", directory / "server.key")
    with HTTPServer((HOST, 0), Answering) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.fixture(params=["node", "kubeconfig"])
def ask(request, tmp_path, monkeypatch):
    def as_node(port):
        (tmp_path / "token").write_text("token")
        monkeypatch.setattr(pod_api, "ACCOUNT", tmp_path)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", HOST)
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(port))
        return pod_api.PodApi().get("/")

    async def by_kubeconfig(port):
        cluster = {"server": f"https://{HOST}:{port}", "certificate-authority": str(tmp_path / "ca.crt")}
        kubeconfig = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "c", "user": {"token": "token"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        }
        (tmp_path / "config").write_text(json.dumps(kubeconfig))
        client = api.of_kubeconfig(tmp_path / "config", "c")
        try:
            return await client.find("/")
        finally:
            await client.close()

    return as_node if request.param == "node" else lambda port: asyncio.run(by_kubeconfig(port))


@pytest.mark.parametrize(
    ("flaw", "complaint"),
    [({}, "key usage"), ({"usage": [KEY_USAGE], "ids": NO_KEY_IDS}, "Key Identifier")],
    ids=["no key usage", "no key IDs"],
)
def test_certificates_that_only_strict_checks_refuse_are_accepted(ask, flaw, complaint, tmp_path):
    with serving(tmp_path, **flaw) as port:
        strict = HTTPSConnection(HOST, port, context=ssl.create_default_context(cafile=tmp_path / "ca.crt"))
        with pytest.raises(ssl.SSLCertVerificationError, match=complaint):
            strict.connect()
        assert ask(port) == {"ok": True}


@pytest.mark.parametrize(
    ("flaw", "complaint"),
    [({"signer": "other"}, "local issuer"), ({"address": "127.0.0.2"}, "mismatch")],
    ids=["another authority", "another name"],
)
def test_the_chain_and_the_name_are_still_checked(ask, flaw, complaint, tmp_path):
    with serving(tmp_path, **flaw) as port, pytest.raises(Unavailable, match=complaint):
        ask(port)
