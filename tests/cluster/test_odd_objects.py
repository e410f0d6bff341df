"""Whatever the API server accepts, `headroom scheduler` goes on. And wherever the controller is cut off,
it loses no PersistentVolume. There are no drivers, only their reports."""

import itertools
import json
import re
import signal
import subprocess
import sys

import httpx2 as httpx
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from csi_driver.kubernetes import report
from csi_driver.kubernetes.api import Refused
from csi_driver.kubernetes.controller import swap
from csi_driver.kubernetes.ledger.objects import PROVISIONER_FINALIZER, SELECTED_NODE
from csi_driver.kubernetes.ledger.quantities import bytes_of
from tests import api_objects as api
from tests import quantities
from tests.cluster import strays, workloads
from tests.cluster.plane import NAMESPACE, Plane, eventually
from tests.cluster.steps import overview
from tests.pools import GIB

_names = (f"claim-{number}" for number in itertools.count())
CLAIMS = "/api/v1/namespaces/default/persistentvolumeclaims"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("odd")) as plane:
        plane.start().kubectl("create", "namespace", NAMESPACE)
        plane.create("storageclasses", {"metadata": {"name": "headroom"}, "provisioner": "lvm.headroom.csi"})
        plane.create("persistentvolumeclaims", workloads.claim("plain", "1Mi"))
        # These are in the first list, and the tests' own come through the watch.
        for claim in workloads.odd_claims():
            plane.create("persistentvolumeclaims", claim)
        options = (f"--namespace={NAMESPACE}", "--metrics-address=127.0.0.1:9810")
        plane.spawn("env", f"KUBECONFIG={plane.kubeconfig}", "headroom", "scheduler", *options)
        eventually(lambda: "read 1 StorageClasses" in log_of(plane))
        yield plane
        assert "cannot follow" not in log_of(plane)


def log_of(plane):
    return (plane.directory / "env.log").read_text()


def send_report(plane, node="a", text=None):
    lease = api.lease(node, main=api.class_report(GIB))
    del lease["metadata"]["resourceVersion"]
    if text:
        lease["metadata"]["annotations"][report.KEY] = text
    if not plane.patch("leases", lease["metadata"]["name"], lease, NAMESPACE):
        plane.request("POST", "leases", "", NAMESPACE, json=lease)


def refusal_for(claim):
    def ask():
        arguments = api.filter_arguments("pod", [claim], ["a"])
        answer = httpx.post("http://127.0.0.1:9809/filter", json=arguments, trust_env=False).json()
        return "Error" not in answer and "reported" not in str(answer) and answer

    return eventually(ask, 60, 0.02)["FailedAndUnresolvableNodes"].get("a")


@settings(max_examples=60)
@given(quantities.PARTS.map("".join), st.text(st.characters(codec="utf-8"), max_size=20))
@example("1E9", "\x85")
@example("1e30", "\u2028")
def test_any_claim_that_is_accepted_is_read_as_kubernetes_reads_it(plane, size, note):
    send_report(plane)
    name = next(_names)
    response = plane.http.post(
        CLAIMS, json=workloads.marked(workloads.claim(name, size), annotations={"n": note})
    )
    assume(response.status_code != 422)
    # The server gives it back in its own spelling, which means the same below 8 EiB.
    stored = response.json()["spec"]["resources"]["requests"]["storage"]
    assert bytes_of(stored) == bytes_of(size) or bytes_of(size) >= (1 << 63) - 1
    assert bool(refusal_for(name)) == (bytes_of(stored) > GIB)
    assert refusal_for("plain") is None


@pytest.mark.parametrize(
    ("name", "fields", "sign"),
    [
        ("deep", b'{"f:a":' * 9990 + b"{}" + b"}" * 9990, b'{"f:a":' * 9000),
        ("not-utf-8", b'{"f:odd\xff":{}}', b"f:odd"),
        ("surrogate", rb'{"f:odd\ud800":{}}', b"f:odd"),
    ],
    ids=["deep", "not-utf-8", "surrogate"],
)
def test_managed_fields_that_no_parser_expects(plane, name, fields, sign):
    send_report(plane)
    entry = {"manager": "m", "operation": "Apply", "apiVersion": "v1", "fieldsType": "FieldsV1"}
    claim = workloads.marked(workloads.claim(name, "1Mi"), managedFields=[entry | {"fieldsV1": "X"}])
    body = json.dumps(claim).encode().replace(b'"X"', fields)
    assert sign in plane.http.post(CLAIMS, content=body, headers={"Content-Type": "application/json"}).content
    assert refusal_for(name) is None
    assert name in {each["name"] for each in overview(plane)["pending"]}


def test_a_report_that_cannot_be_read_is_logged_and_counted(plane):
    send_report(plane)
    send_report(plane, "b", '{"node": "b", "defaultClass": "x", "classes": {"x": {"dataLegs": 0}}}')
    eventually(lambda: "cannot read headroom/b," in log_of(plane))
    assert refusal_for("plain") is None
    assert httpx.get("http://127.0.0.1:9809/readyz", trust_env=False).json()["unreadable"]["Leases"] == 1
    metrics = httpx.get("http://127.0.0.1:9810/metrics", trust_env=False).text
    assert 'headroom_scheduler_unreadable_objects{kind="Leases"} 1.0' in metrics
    (unreadable,) = overview(plane)["unreadable"]
    assert "dataLegs" in unreadable["reason"]


def test_a_volume_follows_its_disks_though_the_controller_is_killed_after_every_write(plane, tmp_path):
    before = strays.bound_volume(plane, "mortal", "old")
    strays.report(plane, "old", complete=True)
    strays.report(plane, "new", "mortal")
    (writes := tmp_path / "writes").touch()
    command = [sys.executable, "-m", "tests.cluster.dying_controller", writes]
    while strays.unfinished(plane) or not strays.is_on(plane, "mortal", "new"):
        assert subprocess.run(command, env=plane.environment, timeout=60).returncode == -signal.SIGKILL
        assert plane.get(strays.CLAIMS, "mortal")["spec"]["volumeName"] == "mortal"
    assert len(writes.read_text().splitlines()) >= 12
    strays.assert_same_but_for_its_node(plane, before)
    eventually(lambda: strays.phase_of(plane, strays.CLAIMS, "mortal") == "Bound")
    assert plane.get(strays.CLAIMS, "mortal")["metadata"]["annotations"][SELECTED_NODE] == "new"
    assert "is now on node new" in plane.events("mortal")


@pytest.mark.parametrize("given_up", [False, True], ids=["its claim is deleted", "it is deleted too"])
def test_what_is_done_to_a_volume_between_two_steps_holds(plane, given_up):
    """`Retain` is set first. An object that came back with `Delete` would have the data destroyed."""
    for steps in itertools.count():
        name = f"between-{given_up}-{steps}".lower()
        before = strays.bound_volume(plane, name, "old")
        if not strays.swap(plane, before, "new", steps):
            break
        retained = plane.patch(strays.VOLUMES, name, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
        plane.delete(strays.CLAIMS, name)
        eventually(lambda name=name: not plane.get(strays.CLAIMS, name), pause=0.02)
        if given_up and retained:
            # As any node's provisioner does for such a volume.
            strays.remove_finalizer(plane, name, PROVISIONER_FINALIZER)
            plane.delete(strays.VOLUMES, name)
            eventually(lambda name=name: "pv-protection" not in finalizers_of(plane, name), pause=0.02)
        strays.swap(plane, before, "new")
        after = plane.get(strays.VOLUMES, name)
        assert not strays.unfinished(plane)
        if after or not given_up:
            assert after["spec"]["persistentVolumeReclaimPolicy"] == ("Retain" if retained else "Delete")
            assert strays.is_on(plane, name, "new")
            eventually(
                lambda name=name: strays.phase_of(plane, strays.VOLUMES, name) == "Released", pause=0.02
            )
    assert steps > 8


def finalizers_of(plane, volume):
    return str((plane.get(strays.VOLUMES, volume) or {"metadata": {}})["metadata"].get("finalizers"))


def test_a_volume_stays_if_its_replacement_would_be_refused(plane, monkeypatch):
    before = strays.bound_volume(plane, "guarded", "old")
    # No label can have this key, so the API server refuses the new object as a policy would.
    monkeypatch.setattr(swap, "TOPOLOGY_KEY", "not a key")
    with pytest.raises(Refused, match="422"):
        strays.swap(plane, before, "new")
    monkeypatch.undo()
    assert plane.get(strays.VOLUMES, "guarded") == before
    strays.swap(plane, before, "new")
    assert strays.is_on(plane, "guarded", "new")


def test_two_controllers_move_warn_and_let_go(plane):
    policies = {f"twice-{n}": ("Delete", "Retain")[n % 2] for n in range(12)}
    before = {name: strays.bound_volume(plane, name, "old", each) for name, each in policies.items()}
    for name, node in (("lost", "old"), ("away", "waiting"), ("gone", "gone"), ("down", "down")):
        strays.bound_volume(plane, name, node)
    plane.create("nodes", {"metadata": {"name": "down"}})
    plane.kubectl("delete", "pvc", "twice-0", "twice-1", "gone", "down")
    plane.kubectl("delete", "pv", "--wait=false", "gone", "down")
    damaged = {"metadata": {"name": "damaged", "labels": {swap.MARK: ""}}}
    plane.request("POST", "configmaps", "", NAMESPACE, json=damaged)
    log = plane.directory / "controller.log"
    with strays.controller(plane, log), strays.controller(plane, log):
        eventually(lambda: len(re.findall(r"read \d+ Leases", log.read_text())) == 2)
        strays.report(plane, "new", *policies)
        strays.report(plane, "waiting", ahead_seconds=300)
        strays.report(plane, "old", ahead_seconds=300, complete=True)
        eventually(lambda: all(strays.is_on(plane, name, "new") for name in policies))
        eventually(lambda: len(strays.unfinished(plane)) == 1)
        eventually(lambda: "delete this claim and then its pod" in plane.events("lost"))
        eventually(lambda: not plane.get(strays.VOLUMES, "gone"))
        assert PROVISIONER_FINALIZER in finalizers_of(plane, "down")
        assert "delete this claim" not in plane.events("away")
    for number, name in enumerate(policies):
        strays.assert_same_but_for_its_node(plane, before[name])
        kind, phase = (strays.VOLUMES, "Released") if number < 2 else (strays.CLAIMS, "Bound")
        eventually(lambda kind=kind, name=name, phase=phase: strays.phase_of(plane, kind, name) == phase)
