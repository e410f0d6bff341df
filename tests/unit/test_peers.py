"""Mutual TLS between the controller and a node, over loopback. No call here reaches a disk."""

import asyncio
import socket
import threading
from types import SimpleNamespace

import grpc
import msgspec
import pytest
from click.testing import CliRunner

from csi_driver.cli.main import main
from csi_driver.errors import Busy, HeadroomError, Unavailable
from csi_driver.kubernetes import keys, report
from csi_driver.kubernetes.ledger import cached
from csi_driver.kubernetes.ledger.ledger import Ledger
from csi_driver.rpc.calls import Calls
from csi_driver.rpc.cluster import links
from csi_driver.rpc.identity import IdentityService
from csi_driver.rpc.peer_server import PeerServer
from csi_proto import csi_pb2 as csi


class ControllerService:
    def __init__(self):
        self.requests, self.may_answer = [], threading.Event()
        self.may_answer.set()

    def DeleteVolume(self, request):
        self.requests.append(request)
        self.may_answer.wait()
        return csi.DeleteVolumeResponse()


class Pair:
    """Node `a` and the controller. `exchange` does what their Leases would."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.node_keys, self.own_keys = keys.Keys("a"), keys.Keys("controller")
        self.trusted = SimpleNamespace(certificates=frozenset(), read_soon=lambda: None)
        self.service, self.ledger = ControllerService(), Ledger()
        self.peer = PeerServer(self.address, self.node_keys, self.trusted)
        self.peer.start(Calls(), (IdentityService(), self.service), None)
        self.links = links.Links(self.ledger, self.own_keys)
        self.exchange()

    def exchange(self):
        self.trusted.certificates = frozenset(self.own_keys.to_publish())
        self.report("a", certificates=self.node_keys.to_publish())
        self.own_keys.published()
        self.node_keys.published()

    def report(self, node, **fields):
        found = msgspec.structs.replace(report.Report(node, "", {}, address=self.address), **fields)
        self.ledger.update(cached.Lease, {("", node): cached.Lease(node, found, 0)})

    async def delete(self, node="a", **fields):
        await self.links.to(node).change("DeleteVolume", csi.DeleteVolumeRequest(volume_id="v", **fields))


@pytest.fixture
def pair():
    yield (it := Pair())
    it.service.may_answer.set()
    it.peer.server.stop(None).wait()


def test_no_call_fails_while_both_renew_their_keys_and_no_secret_is_sent(pair, monkeypatch):
    async def story():
        seen = set()
        for _ in range(7):
            await pair.delete(secrets={"passphrase": "hush"})
            seen.add((pair.node_keys.current, pair.own_keys.current))
            pair.exchange()
        return seen

    monkeypatch.setattr(keys, "RENEW_SECONDS", 0)
    monkeypatch.setattr(keys, "OVERLAP_SECONDS", 0)
    first = pair.own_keys.current
    assert len(asyncio.run(story())) == 3
    assert first.certificate not in pair.trusted.certificates
    assert not any(each.secrets for each in pair.service.requests)


def test_a_new_key_is_not_used_before_it_has_been_published(monkeypatch):
    monkeypatch.setattr(keys, "RENEW_SECONDS", 0)
    monkeypatch.setattr(keys, "OVERLAP_SECONDS", 0)
    own = keys.Keys("a")
    first = own.current
    assert {len(own.to_publish()) for _ in range(3)} == {2}
    assert own.current is first
    assert "PRIVATE" not in repr(first)


def test_a_controller_whose_lease_has_gone_is_refused_on_its_open_connection(pair):
    async def story():
        await pair.delete()
        pair.trusted.certificates = frozenset()
        await pair.delete()

    with pytest.raises(HeadroomError, match="no controller's Lease") as error:
        asyncio.run(story())
    assert error.value.code is grpc.StatusCode.UNAVAILABLE
    assert len(pair.service.requests) == 1


def test_a_node_that_shows_another_s_address_and_certificate_gets_no_call_sent_there(pair, monkeypatch):
    monkeypatch.setattr(links, "PATIENCE_SECONDS", 0.5)
    pair.report("b", certificates=pair.node_keys.to_publish())
    with pytest.raises(HeadroomError):
        asyncio.run(pair.delete("b"))
    assert not pair.service.requests


@pytest.mark.parametrize("address", ["", "unix:/csi/csi.sock", "a/b:1"])
def test_only_a_host_and_a_port_are_connected_to(pair, address):
    pair.report("a", certificates=pair.node_keys.to_publish(), address=address)
    with pytest.raises(Unavailable, match="no --peer-address"):
        asyncio.run(pair.delete())


@pytest.mark.parametrize("fields", [{"certificates": ("no\0PEM \xe4",)}, {"address": "127.0.0.1:99999999"}])
def test_a_report_that_makes_no_sense_costs_only_its_own_node(pair, monkeypatch, fields):
    async def story():
        pair.links.troubles()
        await pair.delete()
        async with asyncio.timeout(60):
            while not (troubles := pair.links.troubles()):
                await asyncio.sleep(0.05)
        return troubles

    monkeypatch.setattr(links, "PATIENCE_SECONDS", 1)
    pair.report("b", **{"certificates": pair.node_keys.to_publish()} | fields)
    assert "b" in asyncio.run(story())


def test_a_node_that_hangs_keeps_only_so_many_calls_waiting(pair, monkeypatch):
    async def story():
        calls = [asyncio.create_task(pair.delete()) for _ in range(5)]
        refused = await asyncio.gather(*calls[2:], return_exceptions=True)
        pair.service.may_answer.set()
        await asyncio.gather(*calls[:2])
        await pair.delete()
        return refused

    monkeypatch.setattr(links, "MAX_CALLS", 2)
    monkeypatch.setattr(links, "STALLED_SECONDS", 0.2)
    pair.service.may_answer.clear()
    assert [type(each) for each in asyncio.run(story())] == [Busy] * 3
    assert len(pair.service.requests) == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--peer-address=127.0.0.1:9811"], "needs --report-namespace"),
        (["--peer-address=:9811", "--report-namespace=x"], "a host that the controller can connect to"),
        (["--peer-address=127.0.0.1", "--report-namespace=x"], "must be HOST:PORT"),
    ],
)
def test_an_address_that_cannot_work_is_refused(options, words):
    result = CliRunner().invoke(main, ["serve", "--config=none", "--endpoint=x", "--node-id=a", *options])
    assert result.exit_code == 1
    assert words in result.output
