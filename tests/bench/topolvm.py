"""The whole of TopoLVM on a plane: its controller, the stock provisioner, and each node with its lvmd.

Its images cannot be pulled, so these are plain processes, with the administrator's account. Its webhook,
which only sees pods, is left out.
"""

import contextlib
import json
import os
import subprocess

from tests.cluster.plane import eventually, run
from tests.lab.setting import ROOT

DRIVER, TOPOLOGY_KEY = "topolvm.io", "topology.topolvm.io/node"
# Those of its chart that matter without a pod.
_PROVISIONER = ("--feature-gates=Topology=true", "--enable-capacity", "--capacity-ownerref-level=-1")


def prepare(plane, names):
    """Its custom resource, and what the kubelets would register."""
    module = run(
        "go", "list", "-m", "-f={{.Dir}}", "github.com/topolvm/topolvm", cwd=ROOT / "tests/bench/peers"
    )
    plane.kubectl("create", "-f", f"{module.strip()}/config/crd/bases/topolvm.io_logicalvolumes.yaml")
    plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
    for name in names:
        annotations = {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}
        plane.patch("nodes", name, {"metadata": {"labels": {TOPOLOGY_KEY: name}, "annotations": annotations}})
        driver = {"name": DRIVER, "nodeID": name, "topologyKeys": [TOPOLOGY_KEY]}
        drivers = plane.get("csinodes", name)["spec"]["drivers"]
        plane.patch("csinodes", name, {"spec": {"drivers": [*drivers, driver]}})
    spec = {"attachRequired": False, "storageCapacity": True}
    plane.create("csidrivers", {"metadata": {"name": DRIVER}, "spec": spec})
    storage_class = {"metadata": {"name": "topolvm"}, "provisioner": DRIVER}
    plane.create("storageclasses", storage_class | {"volumeBindingMode": "WaitForFirstConsumer"})


@contextlib.contextmanager
def running(plane, names, *provisioner_flags):
    with contextlib.ExitStack() as stack, (plane.directory / "topolvm.log").open("a") as log:

        def start(*command, **variables):
            environment = plane.environment | variables
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)

        # As for Headroom on these nodes, no volume is activated.
        device = {"name": "main", "volume-group": "data", "default": True, "spare-gb": 0}
        settings = {"device-classes": [device | {"lvcreate-options": ["-an", "-Zn"]}]}
        config = plane.directory / "lvmd.json"
        config.write_text(json.dumps(settings | {"lvm-command-prefix": ["/sbin/lvm"]}))
        quiet, socket = "--metrics-bind-address=0", f"/run/topolvm-{os.urandom(4).hex()}"
        for name in names:
            start(
                *("hypertopolvm", "topolvm-node", "--embed-lvmd", f"--config={config}", quiet),
                *(f"--nodename={name}", f"--csi-socket={socket}-{name}"),
                LVM_SYSTEM_DIR=str(plane.directory / name / "etc/lvm"),
            )
        # Its provisioner asks for capacity only once a minute.
        eventually(lambda: all("capacity.topolvm.io" in str(each) for each in plane.list("nodes")))
        alone = ("--enable-webhooks=false", "--leader-election=false")
        start("hypertopolvm", "topolvm-controller", f"--csi-socket={socket}", quiet, *alone)
        start(
            "csi-provisioner",
            f"--csi-address={socket}",
            *_PROVISIONER,
            *provisioner_flags,
            NAMESPACE="default",
        )
        eventually(
            lambda: sum(each["capacity"] != "0" for each in plane.list("csistoragecapacities")) >= len(names)
        )
        yield
    plane.delete("csistoragecapacities")
