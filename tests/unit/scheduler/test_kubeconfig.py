"""How `headroom cluster` finds its cluster, and what it says when it cannot."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

from csi_driver.cli.main import main


class Forbidding(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403)
        self.end_headers()
        self.wfile.write(json.dumps({"message": f"no entry for {self.headers['Authorization']}"}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def kubeconfig():
    with HTTPServer(("127.0.0.1", 0), Forbidding) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        script = """echo "$KUBERNETES_EXEC_INFO" | grep -q '/v1"' && echo '{"status": {"token": "plugin"}}'"""
        plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}
        yield {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [
                {"name": "plain", "user": {"token": "plain"}},
                {"name": "sso", "user": {"exec": plugin}},
            ],
            "contexts": [
                {"name": each, "context": {"cluster": "c", "user": each}} for each in ("plain", "sso")
            ],
            "current-context": "plain",
        }
        server.shutdown()


def error_of(files, *options):
    result = CliRunner().invoke(main, ["cluster", *options], env={"KUBECONFIG": ":".join(map(str, files))})
    assert result.exit_code == 1
    assert isinstance(result.exception, SystemExit)
    return result.output


def test_contexts_plugins_and_a_list_of_files(kubeconfig, tmp_path):
    files = [tmp_path / "absent", tmp_path / "config"]
    files[1].write_text("\ufeff" + json.dumps(kubeconfig, indent=1).replace("\n", "\r\n"))
    assert "answers 403: no entry for Bearer plain" in error_of(files)
    assert "no entry for Bearer plugin" in error_of(files, "--context=sso")
    assert "has no context 'other'" in error_of(files, "--context=other")
    assert "there is no kubeconfig at" in error_of(files, f"--kubeconfig={files[0]}")
    assert "not the name of a namespace" in error_of(files, "--namespace=a/b")


def test_a_token_with_a_line_break_is_not_quoted(kubeconfig, tmp_path):
    kubeconfig["users"][0]["user"]["token"] = "secret\n"
    (tmp_path / "config").write_text(json.dumps(kubeconfig))
    error = error_of([tmp_path / "config"])
    assert "line break" in error
    assert "secret" not in error


def test_a_malformed_kubeconfig_is_not_quoted(tmp_path):
    (tmp_path / "config").write_text("users: [{token: secret")
    error = error_of([tmp_path / "config"])
    assert "malformed" in error
    assert "secret" not in error
