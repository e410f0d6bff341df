"""The extender over HTTP."""

import threading

import httpx2 as httpx
import pytest
from click.testing import CliRunner

from csi_driver.cli.main import main
from csi_driver.kubernetes.extender import web
from tests import api_objects as api
from tests.unit.scheduler.cluster import one_node


@pytest.fixture
def http():
    cluster = one_node(api.claim("pod-scratch", "2Gi"), api.claim("small", "1Gi"))
    with web.Server(("127.0.0.1", 0), cluster.extender) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        with httpx.Client(base_url=f"http://127.0.0.1:{server.server_port}", trust_env=False) as client:
            yield client
        server.shutdown()


def test_the_protocol(http):
    assert http.get("/readyz").status_code == 200
    arguments = api.filter_arguments("pod", ["small"], ["a", "b"])
    assert http.post("/filter", json=arguments).json() == {
        "NodeNames": ["a"],
        "FailedAndUnresolvableNodes": {"b": "b: no Headroom driver has reported from it"},
    }
    scores = http.post("/prioritize", json=arguments).json()
    assert scores == [{"Host": "a", "Score": 10}, {"Host": "b", "Score": 0}]
    arguments["Pod"]["spec"]["volumes"] = [
        {"name": "scratch", "ephemeral": {}},
        {"name": "x", "emptyDir": {}},
    ]
    assert "needs 2Gi" in http.post("/filter", json=arguments).json()["FailedAndUnresolvableNodes"]["a"]


def test_bad_requests_are_told_why(http):
    assert (
        "nodeCacheCapable" in http.post("/filter", json=api.filter_arguments("pod", [], None)).json()["Error"]
    )
    assert "not yet seen" in http.post("/filter", json=api.filter_arguments("pod", ["x"], [])).json()["Error"]
    for body in (b"", b"[]", b'{"Pod": {}}', b'{"NodeNames": ["\xff"]}'):
        assert "not an ExtenderArgs" in http.post("/filter", content=body).json()["Error"]
    assert http.post("/bind").status_code == http.get("/").status_code == 404


def test_a_bad_address_stops_the_start():
    result = CliRunner().invoke(main, ["scheduler", "--namespace=x", "--listen=9809"])
    assert result.exit_code == 1
    assert "--listen must be HOST:PORT" in result.output


def test_preemption_is_narrowed_to_the_nodes_with_room(http):
    victims = {node: {"Pods": [{"UID": "x"}], "NumPDBViolations": 0} for node in "ab"}
    for claim, nodes in (("small", "a"), ("pod-scratch", ""), ("unknown", "")):
        arguments = {"Pod": api.filter_arguments("pod", [claim], [])["Pod"], "NodeNameToMetaVictims": victims}
        assert http.post("/preempt", json=arguments).json() == {
            "NodeNameToMetaVictims": {node: victims[node] for node in nodes}
        }
