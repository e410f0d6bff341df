"""One whole node: the lab's kernel with systemd, a kubelet and containerd, on a plane's tap device."""

import contextlib
import json
import re
import shutil
import threading

from tests.cluster import images
from tests.cluster.plane import CHART, NAMESPACE, eventually, run
from tests.lab import machine
from tests.lab.setting import PROFILE

NAME, ADDRESS = "whole", "192.0.2.130"
MODULES_DIR = "/run/kernel/lib/modules"
PODS = "198.51.100.0/24"

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "systemd",
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "failSwapOn": False,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/volume-plugins",
    # It notices a volume that is to grow when it next syncs the pod.
    "syncFrequency": "10s",
}
_CONTAINERD = """version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{SystemdCgroup = true}}
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "{settings}/cni"
"""
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": PODS},
}


class _Kernel(machine.UserModeLinux):
    def command(self, init, disk):
        words = ["mem=3G" if word.startswith("mem=") else word for word in super().command(init, disk)]
        return [*words, "vec0:transport=tap,ifname=guest"]


def boot(plane, kubelet_dir, disk_gib=4, add_files=None):
    """Load the images of the chart, and of the one that `plane` has installed. Wait until the node is ready.
    `add_files` is given the node's folder: images in `*.tar`, their further names in `aliases`, and a key
    for logins in `ssh.pub`."""
    settings = plane.directory / "guest"
    (settings / "cni").mkdir(parents=True)
    plane.callback(shutil.rmtree, settings)
    (settings / "variables").write_text(f"KUBELET_DIR={kubelet_dir} DISK_GIB={disk_gib}\n")
    (settings / "kubelet.json").write_text(json.dumps(_KUBELET))
    (settings / "containerd.toml").write_text(_CONTAINERD.format(pause=images.PAUSE, settings=settings))
    (settings / "cni/pods.conf").write_text(json.dumps(_NETWORK))
    (settings / "kubelet").symlink_to(shutil.which("kubelet"))
    (settings / "kubeconfig").symlink_to(plane.kubeconfig)
    every_part = ("--set=volumeGroup=data,scheduler.enabled=true,snapshots.enabled=true", "--dry-run=server")
    names = _images_in(plane.helm("template", "headroom", CHART, *every_part)) - {images.OURS}
    images.write_archive(settings / "others.tar", images.of_chart(names))
    images.export_ours(settings / "ours.tar", images.OURS)
    # Under a released chart, today's sidecars stand in for the ones that it names.
    by_program = {images.program_of(name): name for name in names}
    older = _images_in(plane.helm("get", "manifest", "headroom")) - names - {images.OURS}
    if images.RELEASED in older:
        images.export_ours(settings / "released.tar", images.RELEASED, "localhost/headroom-csi-released")
    aliases = (f"{by_program[images.program_of(name)]} {name}\n" for name in older - {images.RELEASED})
    (settings / "aliases").write_text("".join(aliases))
    if add_files:
        add_files(settings)

    is_alive = start(plane, ["tests/cluster/guest.sh", str(settings)], "systemd")

    def ready():
        assert is_alive(), last_words(plane)
        conditions = (plane.get("nodes", NAME) or {}).get("status", {}).get("conditions", [])
        return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

    eventually(ready, 600, pause=1)
    return is_alive


def _images_in(manifest):
    return set(re.findall(r'image: "(.*)"', manifest))


def start(plane, command, profile=PROFILE):
    """Boot the lab's kernel on a tap device. Returns a function that tells whether the command still runs."""
    run("ip", "tuntap", "add", "guest", "mode", "tap", "vnet_hdr")
    plane.callback(run, "ip", "link", "delete", "guest")
    run("ip", "address", "add", "192.0.2.129/25", "dev", "guest")
    run("ip", "link", "set", "guest", "up")
    run("ip", "route", "add", PODS, "via", ADDRESS)
    guest = plane.enter_context(machine.Machine(_Kernel(), profile))
    log_file = plane.directory / "guest.log"

    def reboots(log):
        """The kernel would start itself again, but could not open the tap device a second time."""
        with contextlib.closing(guest.run(command, seconds=4 * 3600)) as lines:
            for line in lines:
                print(line, file=log, flush=True)
                if line.endswith("reboot: Restarting system"):
                    return True
        return False

    def keep_log():
        with log_file.open("w") as log:
            while reboots(log):
                pass

    thread = threading.Thread(target=keep_log, daemon=True)
    thread.start()
    return thread.is_alive


def on_host(script):
    """Run it on the node, outside any pod."""
    shell = ("socat", "-t", "600", "STDIO", f"TCP:{ADDRESS}:7000")
    *lines, status = run(*shell, input=f"(set -e\n{script}\n) </dev/null; echo $?\n").splitlines()
    assert status == "0", lines
    return "\n".join(lines)


def reboot(plane):
    """systemd stops everything, and the kernel starts anew on the same disks. Waits for the kubelet."""

    def boot_id():
        return plane.get("nodes", NAME)["status"]["nodeInfo"]["bootID"]

    before = boot_id()
    on_host("systemd-run --quiet --property=DefaultDependencies=no sh -c 'sleep 1; systemctl reboot'")
    eventually(lambda: boot_id() != before, 600, pause=1)


def last_words(plane):
    return (plane.directory / "guest.log").read_text()[-4000:]


def running(pod):
    conditions = pod.get("status", {}).get("conditions", [])
    ready = any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
    return ready and "deletionTimestamp" not in pod["metadata"]


def driver_pod(plane):
    pods = plane.list("pods", NAMESPACE, labelSelector="app.kubernetes.io/component=node")
    return next((pod["metadata"]["name"] for pod in pods if running(pod)), None)


def in_driver(plane, *command):
    return plane.kubectl("--namespace", NAMESPACE, "exec", driver_pod(plane), "--", *command).split()
