"""A control plane: etcd, the API server, the controller manager, the stock scheduler, and a client."""

import contextlib
import json
import os
import secrets
import signal
import ssl
import subprocess
import time

import httpx2 as httpx

from tests.lab.machine import CACHE, ROOT

if "CLUSTER_ENTERED" not in os.environ:
    raise RuntimeError("this runs only in namespaces of its own: tests/cluster/enter.sh COMMAND")

# The first service address is the API server's own, so pods reach it without kube-proxy.
ADDRESS, SERVICES = "192.0.2.1", "192.0.2.0/28"
NAMESPACE = "headroom"
CHART = ROOT / "charts/headroom"
_CONTROLLERS = (
    "daemonset,deployment,replicaset,statefulset,garbagecollector,serviceaccount,root-ca-cert-publisher,"
    "persistentvolume-binder,pv-protection,pvc-protection,ephemeral-volume,namespace,resourcequota"
)
_GROUPS = {
    "storage.k8s.io": ("storageclasses", "csidrivers", "csinodes", "csistoragecapacities"),
    "snapshot.storage.k8s.io": ("volumesnapshots", "volumesnapshotcontents"),
    "coordination.k8s.io": ("leases",),
    "apps": ("daemonsets", "deployments"),
}
_GLOBAL = (
    "nodes",
    "namespaces",
    "persistentvolumes",
    "storageclasses",
    "csidrivers",
    "csinodes",
    "volumesnapshotcontents",
)
_CRITICAL = {
    "scopeName": "PriorityClass",
    "operator": "In",
    "values": ["system-node-critical", "system-cluster-critical"],
}


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def eventually(check, seconds=120, pause=0.25):
    """Wait for `check` to return something true. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"it never happened: {check.__code__}"
        time.sleep(pause)
    return result


class Plane(contextlib.ExitStack):
    """Whatever is entered into it ends before it does. Logs are in `directory`."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.certificate, self.key, self.kubeconfig = (directory / n for n in ("ca.crt", "key", "kubeconfig"))
        self.environment = os.environ | {"KUBECONFIG": str(self.kubeconfig), "HOME": str(directory)}
        self._processes, self._audited = {}, 0

    def start(self, like_gke=False):
        """GKE admits pods of the critical priority classes only where a quota covers them."""
        directory, token = self.directory, secrets.token_hex(16)
        run("ip", "address", "replace", f"{ADDRESS}/32", "dev", "lo")
        names = ("-subj", "/CN=kubernetes", "-addext", f"subjectAltName=IP:{ADDRESS}")
        files = ("-keyout", self.key, "-out", self.certificate)
        run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, *files)
        (directory / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": f"https://{ADDRESS}", "certificate-authority": str(self.certificate)}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(kubeconfig))
        rule = {"level": "Metadata", "userGroups": [f"system:serviceaccounts:{NAMESPACE}"]}
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}
        (directory / "audit.json").write_text(json.dumps(policy | {"omitStages": ["RequestReceived"]}))
        version = {"apiVersion": "apiserver.config.k8s.io/v1"}
        limited = [{"resource": "pods", "matchScopes": [_CRITICAL]}] if like_gke else []
        quota = version | {"kind": "ResourceQuotaConfiguration", "limitedResources": limited}
        admission = {
            "kind": "AdmissionConfiguration",
            "plugins": [{"name": "ResourceQuota", "configuration": quota}],
        }
        (directory / "admission.json").write_text(json.dumps(version | admission))
        self.spawn("etcd", f"--data-dir=/run/etcd-{secrets.token_hex(4)}")
        self.spawn(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={ADDRESS}",
            "--secure-port=443",
            f"--service-cluster-ip-range={SERVICES}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self.key}",
            f"--token-auth-file={directory / 'tokens'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.key}",
            f"--service-account-signing-key-file={self.key}",
            "--allow-privileged",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=TaintNodesByCondition",
            f"--admission-control-config-file={directory / 'admission.json'}",
            "--kubelet-preferred-address-types=InternalIP",
            f"--audit-policy-file={directory / 'audit.json'}",
            f"--audit-log-path={directory / 'audit.log'}",
        )
        self.http = self.enter_context(
            httpx.Client(
                base_url=cluster["server"],
                verify=ssl.create_default_context(cafile=self.certificate),
                headers={"Authorization": f"Bearer {token}"},
                timeout=60,
            )
        )
        eventually(self._ready)
        common = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self.spawn("kube-scheduler", *common)
        self.spawn(
            "kube-controller-manager",
            *common,
            f"--controllers={_CONTROLLERS}",
            f"--root-ca-file={self.certificate}",
            *("--kube-api-qps=200", "--kube-api-burst=400"),
        )
        eventually(lambda: self.get("serviceaccounts", "default"))
        return self

    def _ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def spawn(self, program, *arguments):
        with (self.directory / f"{program}.log").open("a") as log:
            process = subprocess.Popen(
                [program, *arguments], stdout=log, stderr=log, stdin=subprocess.DEVNULL
            )
        self.callback(process.wait)
        self.callback(process.kill)
        self._processes[program] = process

    def stop(self, program):
        if program in self._processes:
            self._processes.pop(program).kill()

    @contextlib.contextmanager
    def paused(self, program):
        self._processes[program].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._processes[program].send_signal(signal.SIGCONT)

    def add_snapshots(self, *flags):
        self.kubectl("create", "-f", CACHE / "snapshot-crds.yaml")
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")
        self.start_snapshot_controller(*flags)

    def start_snapshot_controller(self, *flags):
        """In place of one that runs."""
        self.stop("snapshot-controller")
        self.spawn("snapshot-controller", f"--kubeconfig={self.kubeconfig}", *flags)

    def kubectl(self, *arguments, **options):
        return run("kubectl", *arguments, env=self.environment, **options)

    def helm(self, *arguments, **options):
        return run("helm", "--namespace", NAMESPACE, *arguments, env=self.environment, **options)

    def install(self, values, chart=CHART, *options):
        arguments = ("--install", "--create-namespace", "headroom", chart, "--values=-", *options)
        return self.helm("upgrade", *arguments, input=json.dumps(values))

    def request(self, method, kind, name="", namespace="default", **options):
        """`kind` is the plural of the API's paths. None if there is no such object."""
        group = next((f"apis/{group}" for group, kinds in _GROUPS.items() if kind in kinds), "api")
        scope = "" if kind in _GLOBAL else f"/namespaces/{namespace}"
        response = self.http.request(method, f"/{group}/v1{scope}/{kind}/{name}".rstrip("/"), **options)
        if response.status_code == 404 and method != "POST":
            return None
        assert response.is_success, response.text
        return response.json()

    def get(self, kind, name, namespace="default"):
        return self.request("GET", kind, name, namespace)

    def list(self, kind, namespace="default", **query):
        return self.request("GET", kind, "", namespace, params=query)["items"]

    def create(self, kind, document):
        return self.request("POST", kind, json=document)

    def patch(self, kind, name, changes, namespace="default"):
        headers = {"Content-Type": "application/merge-patch+json"}
        return self.request("PATCH", kind, name, namespace, content=json.dumps(changes), headers=headers)

    def delete(self, kind, name="", namespace="default", **query):
        return self.request("DELETE", kind, name, namespace, params=query)

    def events(self, name):
        """What `kubectl describe` would show of the object."""
        found = self.list("events", fieldSelector=f"involvedObject.name={name}")
        return "\n".join(event.get("message", "") for event in found)

    def audit(self):
        """The requests of the chart's service accounts so far."""
        return map(json.loads, (self.directory / "audit.log").read_text().split("\n")[self._audited : -1])

    def forget_requests(self):
        self._audited += sum(1 for _ in self.audit())

    @contextlib.contextmanager
    def refusing(self, resource, condition, probe):
        """Meanwhile no such object can be created. `probe` is one that meets the condition, which is CEL."""
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": [resource]}
        validation = {"expression": f"!({condition})"}
        specs = {
            "Policy": {"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]},
            "PolicyBinding": {"policyName": "refuse", "validationActions": ["Deny"]},
        }
        for kind, spec in specs.items():
            head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": f"ValidatingAdmission{kind}"}
            self.kubectl(
                "create", "-f-", input=json.dumps(head | {"metadata": {"name": "refuse"}, "spec": spec})
            )
        scope = "" if resource in _GLOBAL else "/namespaces/default"
        eventually(
            lambda: "'refuse'" in self.http.post(f"/api/v1{scope}/{resource}?dryRun=All", json=probe).text
        )
        yield
        self.kubectl("delete", "validatingadmissionpolicybinding,validatingadmissionpolicy", "refuse")

    def forbidden(self):
        """What the chart's service accounts have asked for and were not allowed."""
        return {
            (entry["user"]["username"], entry["verb"], entry["requestURI"].partition("?")[0])
            for entry in self.audit()
            if entry.get("responseStatus", {}).get("code") == 403
        }
