"""Several nodes whose drivers run in one kernel of the lab, where volumes can be activated and copied.

Everything else runs as in `nodes`. Each driver's socket is relayed, for a test to act as its kubelet.
"""

import contextlib
import itertools
import shlex
import subprocess
from pathlib import Path

import grpc

from csi_driver.host import state
from csi_proto import csi_pb2 as csi
from csi_proto import csi_pb2_grpc
from tests.cluster import guest
from tests.cluster.nodes import LVM_CONF, SOCKET, Container, Nodes
from tests.cluster.plane import eventually, run
from tests.pools import MIB

_SHELL = ("socat", "-t", "3600", "STDIO", f"TCP:{guest.ADDRESS}:7000")
_ROOTS = Path("/run/nodes")
# The driver keeps no record on a tmpfs.
_LASTING_ROOTS = Path("/run/state/mounted")


def in_guest(script):
    output = run(*_SHELL, input=f"(set -e\n{script}\n) </dev/null; echo $?\n")
    *lines, status = output.splitlines()
    assert status == "0", output
    return "\n".join(lines)


def path_on(node, path):
    """Where the guest has it."""
    return f"{_ROOTS}/{node}{path}"


class LabNodes(Nodes):
    def __init__(self, plane):
        is_alive = guest.start(plane, ["tests/cluster/lab_nodes.sh"])
        probe = ("socat", "/dev/null", f"TCP:{guest.ADDRESS}:7000,connect-timeout=1")
        eventually(lambda: not is_alive() or subprocess.run(probe, capture_output=True).returncode == 0, 300)
        assert is_alive(), guest.last_words(plane)
        self._ports, self._sector = itertools.count(7001), 2048
        # By node: the paths of each group's disks, and of the blank ones.
        self.disks, self.blank = {}, {}
        # By path: the only node that sees a device. No group is made while one of its name is in sight.
        self._private = {}
        super().__init__(plane)

    def add(self, name, groups, labels=None, blank=(), links=None):
        """`blank` has the sizes of further disks. `links` has those of more, by their paths below this
        node's /dev/disk. One in by-partlabel is the second partition of its disk."""
        disks = self.disks[name] = {
            group: [self._carve(size) for size in sizes] for group, sizes in groups.items()
        }
        others = self.blank[name] = [self._carve(size) for size in blank]
        for link, size in (links or {}).items():
            others.append(self._partition(size) if link.startswith("by-partlabel/") else self._carve(size))
            path = _ROOTS / name / "dev/disk" / link
            in_guest(f"mkdir -p {path.parent}; ln -s {others[-1]} {path}")
            kernel_name = in_guest(f"basename $(readlink /sys/dev/block/$(stat -Lc %Hr:%Lr {path}))")
            self._private |= dict.fromkeys((others[-1], f"/dev/{kernel_name}"), name)
        accepted = "".join(f'"a|^{disk}$|", ' for each in (*disks.values(), others) for disk in each)
        settings = shlex.quote(LVM_CONF.format(accepted=accepted, activation=1))
        in_guest(f"mkdir -p {_ROOTS}/{name}/etc/lvm; echo {settings} >{_ROOTS}/{name}/etc/lvm/lvm.conf")
        for group, each in disks.items():
            self.lvm(name, "vgcreate", group, *each)
        self._register(name, labels)

    def fail(self, disk):
        name = Path(disk).name
        in_guest(f"DM_DISABLE_UDEV=1 dmsetup wipe_table --force --nolockfs {name}")

    def exec(self, node, *command):
        with self._lock:
            driver = self._find("driver", node)
        return in_guest(shlex.join(driver.inside(*driver.sandbox, *command)))

    def lvm(self, node, *arguments):
        settings = f"LVM_SYSTEM_DIR={_ROOTS}/{node}/etc/lvm LVM_SUPPRESS_FD_WARNINGS=1"
        return in_guest(f"{settings} lvm {shlex.join(arguments)}")

    @contextlib.contextmanager
    def mounted(self, node, volume_id):
        """Have the driver stage and publish a volume, as a kubelet would. Yields its path in the guest."""
        staging = f"/var/lib/kubelet/plugins/kubernetes.io/csi/{volume_id}"
        target = f"/var/lib/kubelet/pods/{volume_id}"
        in_guest(f"mkdir -p {_ROOTS}/{node}{staging}")
        capability = {"mount": {"fs_type": "ext4"}, "access_mode": {"mode": "SINGLE_NODE_WRITER"}}
        staged = {"volume_id": volume_id, "staging_target_path": staging}
        with grpc.insecure_channel(f"unix:{self._root(node) / SOCKET}") as channel:
            driver = csi_pb2_grpc.NodeStub(channel)
            driver.NodeStageVolume(csi.NodeStageVolumeRequest(**staged, volume_capability=capability))
            driver.NodePublishVolume(
                csi.NodePublishVolumeRequest(**staged, target_path=target, volume_capability=capability)
            )
            # The mount is only in the driver's own namespace.
            table = in_guest(f"grep -ls ' {target} ' /proc/[0-9]*/mountinfo | head -n 1")
            yield f"{Path(table).parent}/root{target}"
            driver.NodeUnpublishVolume(
                csi.NodeUnpublishVolumeRequest(volume_id=volume_id, target_path=target)
            )
            driver.NodeUnstageVolume(csi.NodeUnstageVolumeRequest(**staged))

    def _partition(self, size_bytes):
        loop = in_guest(f"losetup --find --show --partscan {self._carve(size_bytes + 2 * MIB)}")
        in_guest(f"addpart {loop} 1 2048 2048; addpart {loop} 2 4096 {(size_bytes + MIB) // 512}")
        return f"{loop}p2"

    def _carve(self, size_bytes):
        name, sectors = f"disk{self._sector}", (size_bytes + MIB) // 512
        table = f"0 {sectors} linear $LAB_DISK {self._sector}"
        in_guest(f'DM_DISABLE_UDEV=1 dmsetup create {name} --table "{table}"')
        self._sector += sectors
        return f"/dev/mapper/{name}"

    def _move_disks(self, old, new):
        in_guest(f"mkdir {_ROOTS}/{new}; cp -R {_ROOTS}/{old}/etc {_ROOTS}/{new}")

    def _register(self, name, labels):
        port, outside = next(self._ports), self._root(name) / SOCKET
        outside.parent.mkdir(parents=True)
        in_guest(f"socat TCP-LISTEN:{port},fork,nodelay UNIX-CONNECT:{_ROOTS / name / SOCKET} >&- 2>&- &")
        self._plane.spawn("socat", f"UNIX-LISTEN:{outside},fork", f"TCP:{guest.ADDRESS}:{port},nodelay")
        super()._register(name, labels)

    def _address_for(self, pod):
        if pod["metadata"]["labels"]["app.kubernetes.io/component"] != "node":
            return super()._address_for(pod)
        address = f"192.0.2.{130 + next(self._addresses)}"
        in_guest(f"ip address add {address}/25 dev vec0")
        return address

    def _container(self, pod, spec):
        if spec["name"] != "driver":
            return super()._container(pod, spec)
        node = pod["spec"]["nodeName"]
        hidden = [path for path, owner in self._private.items() if owner != node]
        return _GuestContainer(hidden, self._plane, self._root(node), pod, spec)


class _GuestContainer(Container):
    def __init__(self, hidden, *arguments):
        self._hidden = hidden
        super().__init__(*arguments)

    def _host_path(self, root, path):
        roots = _LASTING_ROOTS if path == state.DEFAULT_DIRECTORY else _ROOTS
        directory = Path(path) if path == "/dev" else roots / root.name / path.lstrip("/")
        in_guest(f"mkdir -p {directory}")
        return directory

    def _further_mounts(self):
        masks = (word for path in self._hidden for word in ("--dev-bind", "/dev/null", path))
        return ["--ro-bind-try", f"{_ROOTS}/{self.node}/dev/disk", "/dev/disk", *masks]

    def inside(self, *command):
        return [
            "env",
            "--unset=HEADROOM_STATE_DIR",
            *(f"{name}={value}" for name, value in self.environment.items()),
            *command,
        ]

    def _launch(self, log):
        """The process here is the connection. When that ends, so does the driver."""
        command = shlex.join(["setsid", *self.inside(*self._command)])
        script = f"exec 3<&0; {command} & pid=$!; (read _ <&3; kill -KILL -$pid) & wait $pid; kill $!; exit\n"
        process = subprocess.Popen(
            ["socat", *_SHELL[-2:]], stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        )
        process.stdin.write(script.encode())
        process.stdin.flush()
        return process
