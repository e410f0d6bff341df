"""Several nodes on this machine, each with a volume group on loop devices.

A thread stands in for their kubelets. It runs the pods that the real controllers make of the chart: each
container with its own arguments, environment, mounts, address and token, under bubblewrap. Other pods are
only scheduled. There is no device-mapper here, so volumes are created but never activated.
"""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from csi_driver import DRIVER_NAME, TOPOLOGY_KEY
from tests.cluster import images
from tests.cluster.plane import ADDRESS, NAMESPACE, eventually, run
from tests.lab.machine import CACHE, ROOT
from tests.pools import MIB

# They serve a kubelet, and the whole node tests them.
_LEFT_OUT = ("registrar", "liveness-probe")
SOCKET = f"var/lib/kubelet/plugins/{DRIVER_NAME}/csi.sock"
LVM_CONF = """
global {{ activation={activation} use_aio=0 }}
activation {{ udev_sync=0 udev_rules=0 monitoring=0 reserved_memory=0 reserved_stack=0 }}
devices {{ obtain_device_list_from_udev=0 hints="none" global_filter=[{accepted}"r|.*|"] }}
backup {{ backup=0 archive=0 }}
"""


class _MissingSourceError(Exception):
    """A pod's ConfigMap or service account is not there, as in the middle of an install or an uninstall."""


class Nodes:
    def __init__(self, plane):
        self._plane = plane
        self._containers = {}
        # The folder that has the csi_driver for new containers.
        self.source = ROOT
        self._addresses = itertools.count(1)
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        plane.callback(self._close)

    def add(self, name, groups, labels=None):
        """`groups` has the sizes in bytes of each volume group's disks."""
        root = self._root(name)
        (root / "etc/lvm").mkdir(parents=True)
        disks = {group: [self._disk(root, size) for size in sizes] for group, sizes in groups.items()}
        accepted = "".join(f'"a|^{disk}$|", ' for each in disks.values() for disk in each)
        (root / "etc/lvm/lvm.conf").write_text(LVM_CONF.format(accepted=accepted, activation=0))
        for group, each in disks.items():
            self.lvm(name, "vgcreate", group, *each)
        self._register(name, labels)

    def replace(self, old, new):
        """One node is lost, and its disks go to another."""
        self._plane.delete("nodes", old)
        # As the pod garbage collector would, a minute later.
        self._plane.delete("pods", fieldSelector=f"spec.nodeName={old}", gracePeriodSeconds=0)
        self._plane.delete("pods", "", NAMESPACE, fieldSelector=f"spec.nodeName={old}")
        eventually(lambda: not self._plane.list("pods", NAMESPACE, fieldSelector=f"spec.nodeName={old}"))
        self._move_disks(old, new)
        self._register(new, None)

    def _move_disks(self, old, new):
        shutil.copytree(self._root(old) / "etc", self._root(new) / "etc")

    def _container(self, pod, spec):
        return Container(self._plane, self._root(pod["spec"]["nodeName"]), pod, spec, self.source)

    def _register(self, name, labels):
        labels = {"kubernetes.io/os": "linux", "kubernetes.io/hostname": name, **(labels or {})}
        room = {"cpu": "64", "memory": "256Gi", "pods": "250"}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        metadata = {"name": name, "labels": labels | {TOPOLOGY_KEY: name}}
        self._plane.create("nodes", {"metadata": metadata, "status": status})
        driver = {"name": DRIVER_NAME, "nodeID": name, "topologyKeys": [TOPOLOGY_KEY]}
        self._plane.create("csinodes", {"metadata": {"name": name}, "spec": {"drivers": [driver]}})

    def _root(self, node):
        return self._plane.directory / node

    def _disk(self, root, size_bytes):
        file = root / "disk"
        with file.open("wb") as opened:
            opened.truncate(size_bytes + MIB)  # LVM's label and metadata take the first.
        device = run("losetup", "--find", "--show", file).strip()
        # Detached while it is open, it lasts until this process lets go of it, however that ends.
        self._plane.callback(os.close, os.open(device, os.O_RDONLY))
        run("losetup", "--detach", device)
        file.unlink()
        return device

    def lvm(self, node, *arguments):
        return run("lvm", *arguments, env=os.environ | {"LVM_SYSTEM_DIR": str(self._root(node) / "etc/lvm")})

    def log(self, container):
        """Of every node, and of every start."""
        return "".join(file.read_text() for file in self._plane.directory.glob(f"*/{container}.log"))

    def kill(self, container, node=None):
        """It is started again, as a kubelet would."""
        with self._lock:
            self._find(container, node).kill()

    def running(self, container, pod=None):
        with self._lock:
            return [
                each
                for (name, own), each in self._containers.items()
                if own == container and pod in (None, name)
            ]

    def leader(self):
        """The name of the controller's pod whose provisioner acts."""
        lease = eventually(lambda: self._plane.get("leases", "lvm-headroom-csi", NAMESPACE))
        return lease["spec"]["holderIdentity"]

    @contextlib.contextmanager
    def down(self, *containers):
        """They are killed, and stay away meanwhile."""
        with self._lock:
            for each in containers:
                each.is_held_down = True
                each.kill()
        try:
            yield
        finally:
            for each in containers:
                each.is_held_down = False

    @contextlib.contextmanager
    def paused(self, *containers):
        for each in containers:
            each.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for each in containers:
                each.signal(signal.SIGCONT)

    def controller_endpoint(self):
        """Of the replica that acts."""
        (container,) = eventually(lambda: self.running("controller", self.leader()))
        return _endpoint(container.directory / "socket/csi.sock")

    def driver_endpoint(self, node):
        return _endpoint(self._root(node) / SOCKET)

    def driver(self, node):
        with self._lock:
            return self._find("driver", node)

    def _address_for(self, pod):
        return "127.1.{}.{}".format(*divmod(next(self._addresses), 250))

    def exec(self, node, *command):
        """With the mounts and the environment of the node's driver."""
        with self._lock:
            driver = self._find("driver", node)
        return run(*driver.sandbox, *command, env=driver.environment)

    def _find(self, name, node):
        (found,) = (
            each for each in self._containers.values() if each.name == name and node in (None, each.node)
        )
        return found

    def _run(self):
        while not self._stop.wait(0.5):
            pods = [pod for pod in self._plane.list("pods", NAMESPACE) if "nodeName" in pod["spec"]]
            with self._lock:
                for pod in pods:
                    # Like a kubelet, leave the pod pending and try again.
                    with contextlib.suppress(_MissingSourceError):
                        self._sync(pod)

    def _sync(self, pod):
        name, ending = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
        if not ending and "podIP" not in pod["status"]:
            pod["status"]["podIP"] = address = self._address_for(pod)
            status = {"podIP": address, "podIPs": [{"ip": address}]}
            self._plane.patch("pods", f"{name}/status", {"status": status}, NAMESPACE)
        for spec in pod["spec"]["containers"]:
            key = name, spec["name"]
            if ending and key in self._containers:
                self._containers.pop(key).kill()
            elif not ending and spec["name"] not in _LEFT_OUT:
                if key not in self._containers:
                    self._containers[key] = self._container(pod, spec)
                self._containers[key].keep_running()
        if ending:
            self._plane.delete("pods", name, NAMESPACE, gracePeriodSeconds=0)
        elif pod["status"]["phase"] != "Running":
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            self._plane.patch("pods", f"{name}/status", {"status": status}, NAMESPACE)

    def _close(self):
        self._stop.set()
        self._thread.join()
        for container in self._containers.values():
            container.kill()


class Container:
    def __init__(self, plane, root, pod, spec, source=ROOT):
        self.name, self.node = spec["name"], pod["spec"]["nodeName"]
        self._log, self._process, self.is_held_down = root / f"{self.name}.log", None, False
        self.directory = root / "pods" / pod["metadata"]["name"]
        self.environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(source)}
        self.environment |= {"KUBERNETES_SERVICE_HOST": ADDRESS, "KUBERNETES_SERVICE_PORT": "443"}
        for variable in spec.get("env", []):
            if "value" in variable:
                self.environment[variable["name"]] = variable["value"]
            else:
                part, field = variable["valueFrom"]["fieldRef"]["fieldPath"].split(".")
                self.environment[variable["name"]] = pod[part].get(field, "")
        program = shutil.which(spec.get("command", [images.program_of(spec["image"])])[0])
        arguments = [re.sub(r"\$\((\w+)\)", lambda m: self.environment[m[1]], word) for word in spec["args"]]
        # This machine's programs stand in for the image.
        image = {"/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/sys", sys.base_prefix}
        # .lab and .venv may be links to another checkout's.
        image |= {str(ROOT), str(source), str(CACHE), str((ROOT / ".venv").resolve())}
        mounts = [word for path in sorted(image) for word in ("--ro-bind", path, path)]
        mounts += ["--proc", "/proc", "--dev", "/dev", "--dir", "/run", "--symlink", "/run", "/var/run"]
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in spec["volumeMounts"]:
            if mount["name"] != "modules":
                volume = volumes[mount["name"]]
                path = volume.get("hostPath", {}).get("path")
                outside = self._host_path(root, path) if path else _files(plane, root, pod, volume)
                target = re.sub("^/var/run/", "/run/", mount["mountPath"])
                mounts += ["--ro-bind" if mount.get("readOnly") else "--dev-bind", outside, target]
        # The sidecars stand for election under their host's name.
        own_name = [] if self.name == "driver" else ["--unshare-uts", "--hostname", pod["metadata"]["name"]]
        self.sandbox = ["bwrap", *own_name, *map(str, mounts), *self._further_mounts()]
        self._command = [*self.sandbox, program, *arguments]

    def _further_mounts(self):
        return []

    def _host_path(self, root, path):
        directory = Path(path) if path == "/dev" else root / path.lstrip("/")
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def _launch(self, log):
        return subprocess.Popen(
            self._command, env=self.environment, stdout=log, stderr=log, start_new_session=True
        )

    def keep_running(self):
        if not self.is_held_down and (self._process is None or self._process.poll() is not None):
            with self._log.open("a") as log:
                self._process = self._launch(log)

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._process.wait()


def _endpoint(path):
    """Through a link, as the path may be too long for a socket."""
    link = Path(tempfile.mkdtemp(dir="/run"), "csi.sock")
    link.symlink_to(path)
    return f"unix://{link}"


def _files(plane, root, pod, volume):
    directory = root / "pods" / pod["metadata"]["name"] / volume["name"]
    if not directory.exists():
        if "emptyDir" in volume:
            files = {}
        elif "configMap" in volume:
            config_map = plane.get("configmaps", volume["configMap"]["name"], NAMESPACE)
            if config_map is None:
                raise _MissingSourceError
            files = config_map["data"]
        else:
            account = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{pod['spec']['serviceAccountName']}"
            bound = {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]}
            spec = {"boundObjectRef": bound, "expirationSeconds": 86400}
            response = plane.http.post(f"{account}/token", json={"spec": spec})
            if response.status_code == 404:
                raise _MissingSourceError
            files = {"token": response.raise_for_status().json()["status"]["token"], "namespace": NAMESPACE}
            files["ca.crt"] = plane.certificate.read_text()
        directory.mkdir(parents=True)
        for name, text in files.items():
            (directory / name).write_text(text)
    return directory
