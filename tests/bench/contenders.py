"""What is compared. Each can create, delete, and give a fresh figure of free space."""

import json
import re
import subprocess
import sys
import time

import grpc

from csi_driver.volumes.state import ids
from csi_driver.volumes.state.records import BLANK, Record
from csi_driver.volumes.state.states import State
from csi_proto import csi_pb2 as csi
from tests.lab.driver import Driver, capability, eventually
from tests.lab.machine import CACHE
from tests.pools import EXTENT, LINEAR


class Shell:
    """The bare commands in a warm lvm shell: what LVM itself takes."""

    _ANSWERED = re.compile(rb'"log_context":"shell", "log_ret_code":"(\d+)"\}\s*\]\s*\}')

    def __init__(self, group):
        self.group = group
        # With this the shell says when a command has ended.
        (group.home / "etc/lvmlocal.conf").write_text(
            'report{output_format="json"} log{report_command_log=1 command_log_selection="all" '
            'command_log_cols="log_context,log_ret_code"} global{use_aio=0}'
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(["lvm"], env=group.environment, bufsize=0, **pipes)

    def _run(self, line):
        self._process.stdin.write(f"{line}\n".encode())
        answer = b""
        while not (end := self._ANSWERED.search(answer)):
            answer += self._process.stdout.read(1 << 16) or sys.exit("the lvm shell ended")
        assert end[1] == b"1", answer

    def create(self, name, flags=""):
        self._run(
            f"lvcreate --yes -an -Zn {flags} -L {EXTENT}b -n {name} {self._tags(name)} {self.group.name}"
        )
        return name

    def _tags(self, name):
        return ""

    def delete(self, name):
        self._run(f"lvremove --yes {self.group.name}/{name}")

    def capacity(self):
        self._run(f"vgs -o vg_free {self.group.name}")

    def close(self):
        self._process.communicate()
        (self.group.home / "etc/lvmlocal.conf").unlink()


class TaggingShell(Shell):
    """With the tags that Headroom gives a volume, which LVM reads and writes at every change."""

    def _tags(self, name):
        id_ = ids.new_id(ids.Kind.VOLUME, "node-1", "bench")
        record = Record(id_, State.READY, "main", "linear", "none", name, "ext4", BLANK)
        return " ".join(f"--addtag={tag}" for tag in record.tags())


class Headroom:
    def __init__(self, group, shares=(None,)):
        """It has a class for each share, and uses the first."""
        settings = {"volumeGroup": group.name, "layout": LINEAR, "maxVolumes": 4000, "wipe": "none"}
        classes = {
            name: settings | {"share": share}
            for name, share in zip(("main", "second", "third"), shares, strict=False)
        }
        self.driver = Driver(group.home / "driver", classes, environment=group.environment)
        self.driver.launch()
        self._create = csi.CreateVolumeRequest(
            capacity_range={"required_bytes": EXTENT}, volume_capabilities=[capability()]
        )
        self._methods = self.driver.methods

    def create(self, name):
        request = csi.CreateVolumeRequest(name=name)
        request.MergeFrom(self._create)
        return self._methods["CreateVolume"](request).volume.volume_id

    def delete(self, id_):
        self._methods["DeleteVolume"](csi.DeleteVolumeRequest(volume_id=id_))

    def capacity(self):
        assert self._methods["GetCapacity"](csi.GetCapacityRequest()).available_capacity

    def empty(self):
        self._methods["Probe"](csi.ProbeRequest())

    def close(self):
        self.driver.stop()


class Lvmd:
    """TopoLVM's node daemon. Its messages are so small that they are written here as bytes."""

    def __init__(self, group):
        socket, config = group.home / "socket", group.home / "lvmd.json"
        devices = [{"name": "main", "volume-group": group.name, "default": True, "spare-gb": 0}]
        settings = {
            "socket-name": str(socket),
            "device-classes": devices,
            "lvm-command-prefix": ["/sbin/lvm"],
        }
        config.write_text(json.dumps(settings))
        command = [CACHE / "bin/lvmd", f"--config={config}", "--metrics-bind-address="]
        self._process = subprocess.Popen(command, env=group.environment, stderr=subprocess.DEVNULL)
        eventually(socket.exists)
        time.sleep(0.2)
        self._channel = grpc.insecure_channel(f"unix://{socket}")

    def _call(self, method, request):
        return self._channel.unary_unary(f"/proto.{method}")(request)

    def create(self, name):
        assert EXTENT == 1 << 22
        self._call("LVService/CreateLV", self._named(name) + b"\x30\x80\x80\x80\x02")
        return name

    def delete(self, name):
        self._call("LVService/RemoveLV", self._named(name))

    def capacity(self):
        assert self._call("VGService/GetFreeBytes", b"")

    def _named(self, name):
        return bytes([0x0A, len(name)]) + name.encode()

    def close(self):
        self._process.terminate()
        self._process.wait()


class MetalStack:
    """The programs that metal-stack's csi-driver-lvm 0.8.2 runs for each call, without its server."""

    def __init__(self, group):
        self._name, self._run = group.name, group.run

    def _look_for(self, name):
        self._run("lvs", f"{self._name}/{name}", "--noheadings", "-o", "lv_name", check=False)

    def create(self, name, size=EXTENT):
        self._look_for(name)
        self._run("vgs", self._name, "--noheadings", "-o", "pv_count")
        tag = "--addtag=lv.metal-stack.io/csi-lvm-driver"
        self._run("lvcreate", "-v", "--yes", "-n", name, "-W", "y", "-L", f"{size}b", tag, self._name)
        return name

    def delete(self, name):
        self._look_for(name)
        self._look_for(name)
        self._run("lvremove", "-q", "-y", f"{self._name}/{name}")

    def capacity(self):
        self._run("vgs", self._name, "--units", "B", "--nosuffix", "--reportformat", "json")

    def mount(self, name, target):
        device = f"/dev/{self._name}/{name}"
        self._run("lsblk", "-J", "-f", device)
        self._run("mkfs.ext4", device)
        target.mkdir()
        self._run("mount", "--make-shared", "-t", "ext4", device, target)

    def close(self):
        pass
