"""Several nodes whose drivers run in one kernel of the lab, where volumes can be activated and copied.

Everything else runs as in `nodes`. Each driver's socket is relayed to its node's sidecars.
"""

import itertools
import shlex
import subprocess
from pathlib import Path

from csi_driver import DRIVER_NAME
from tests.cluster import guest
from tests.cluster.nodes import LVM_CONF, Container, Nodes
from tests.cluster.plane import eventually, run
from tests.pools import MIB

_SHELL = ("socat", "-t", "3600", "STDIO", f"TCP:{guest.ADDRESS}:7000")
_SOCKET = f"var/lib/kubelet/plugins/{DRIVER_NAME}/csi.sock"
_ROOTS = Path("/run/nodes")


def in_guest(script):
    output = run(*_SHELL, input=f"(set -e\n{script}\n) </dev/null; echo $?\n")
    *lines, status = output.splitlines()
    assert status == "0", output
    return "\n".join(lines)


class LabNodes(Nodes):
    def __init__(self, plane):
        is_alive = guest.start(plane, ["tests/cluster/lab_nodes.sh"])
        probe = ("socat", "/dev/null", f"TCP:{guest.ADDRESS}:7000,connect-timeout=1")
        eventually(lambda: not is_alive() or subprocess.run(probe, capture_output=True).returncode == 0, 300)
        assert is_alive(), guest.last_words(plane)
        self._ports, self._sector = itertools.count(7001), 2048
        # By node: the paths of each group's disks, and of the blank ones.
        self.disks, self.blank = {}, {}
        super().__init__(plane)

    def add(self, name, groups, labels=None, blank=()):
        """`blank` has the sizes of further disks."""
        disks = self.disks[name] = {
            group: [self._carve(size) for size in sizes] for group, sizes in groups.items()
        }
        others = self.blank[name] = [self._carve(size) for size in blank]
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
        return in_guest(f"LVM_SYSTEM_DIR={_ROOTS}/{node}/etc/lvm lvm {shlex.join(arguments)}")

    def _carve(self, size_bytes):
        name, sectors = f"disk{self._sector}", (size_bytes + MIB) // 512
        table = f"0 {sectors} linear $LAB_DISK {self._sector}"
        in_guest(f'DM_DISABLE_UDEV=1 dmsetup create {name} --table "{table}"')
        self._sector += sectors
        return f"/dev/mapper/{name}"

    def _move_disks(self, old, new):
        in_guest(f"mkdir {_ROOTS}/{new}; cp -R {_ROOTS}/{old}/etc {_ROOTS}/{new}")

    def _register(self, name, labels):
        port, outside = next(self._ports), self._root(name) / _SOCKET
        outside.parent.mkdir(parents=True)
        in_guest(f"socat TCP-LISTEN:{port},fork,nodelay UNIX-CONNECT:{_ROOTS / name / _SOCKET} >&- 2>&- &")
        self._plane.spawn("socat", f"UNIX-LISTEN:{outside},fork", f"TCP:{guest.ADDRESS}:{port},nodelay")
        super()._register(name, labels)

    def _container(self, pod, spec):
        kind = _GuestContainer if spec["name"] == "driver" else Container
        return kind(self._plane, self._root(pod["spec"]["nodeName"]), pod, spec)


class _GuestContainer(Container):
    def _host_path(self, root, path):
        directory = Path(path) if path == "/dev" else _ROOTS / root.name / path.lstrip("/")
        in_guest(f"mkdir -p {directory}")
        return directory

    def inside(self, *command):
        return ["env", *(f"{name}={value}" for name, value in self.environment.items()), *command]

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
