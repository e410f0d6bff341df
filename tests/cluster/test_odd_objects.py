"""Whatever the API server accepts, `headroom scheduler` goes on. There are no nodes, only one's report."""

import itertools
import json

import httpx2 as httpx
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from csi_driver.kubernetes import report
from csi_driver.kubernetes.ledger.quantities import bytes_of
from tests import api_objects as api
from tests import quantities
from tests.cluster import workloads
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
    eventually(lambda: "cannot read headroom/report-b-" in log_of(plane))
    assert refusal_for("plain") is None
    assert httpx.get("http://127.0.0.1:9809/readyz", trust_env=False).json()["unreadable"]["Leases"] == 1
    metrics = httpx.get("http://127.0.0.1:9810/metrics", trust_env=False).text
    assert 'headroom_scheduler_unreadable_objects{kind="Leases"} 1.0' in metrics
    (unreadable,) = overview(plane)["unreadable"]
    assert "dataLegs" in unreadable["reason"]
