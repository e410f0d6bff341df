"""What is compared. Each can create, delete, and give a fresh figure of free space."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc

from csi_driver.metadata import ids
from csi_driver.metadata.states import State
from csi_driver.metadata.volume_tags import BLANK, Record
from csi_proto import csi_pb2 as csi
from tests.lab.driver import Driver, capability, eventually
from tests.lab.machine import CACHE
from tests.pools import EXTENT, LINEAR, MIRROR, THIN


def _layout_flags(layout, size):
    if layout == THIN:
        return f"--thinpool={THIN['pool']} -V {size}b"
    return f"{'--type=raid1 -m1' * (layout == MIRROR)} -L {size}b"


class Shell:
    """The bare commands in a warm lvm shell: what LVM itself takes."""

    _ANSWERED = re.compile(rb'"log_context":"shell", "log_ret_code":"(\d+)".*\}\s*\]\s*\}')
    # With this the shell says when a command has ended.
    _LOG = (
        'report{output_format="json"} log{report_command_log=1 command_log_selection="all" '
        'command_log_cols="log_context,log_ret_code"} global{use_aio=0}'
    )

    def __init__(self, group, layout=LINEAR, flags="-an -Zn", environment=None):
        self.group, self._layout, self._flags = group, layout, flags
        if environment is None:
            directory = Path(tempfile.mkdtemp(dir=group.home))
            shutil.copy(group.home / "etc/lvm.conf", directory)
            (directory / "lvmlocal.conf").write_text(self._LOG)
            environment = group.environment | {"LVM_SYSTEM_DIR": str(directory)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(["lvm"], env=environment, bufsize=0, **pipes)

    def _run(self, line):
        self._process.stdin.write(f"{line}\n".encode())
        answer = b""
        while not (end := self._ANSWERED.search(answer)):
            answer += self._process.stdout.read(1 << 16) or sys.exit("the lvm shell ended")
        assert end[1] == b"1", answer

    def create(self, name, flags=""):
        flags = f"{self._flags} {flags} {_layout_flags(self._layout, EXTENT)} {self._tags(name)}"
        self._run(f"lvcreate --yes {flags} -n {name} {self.group.name}")
        return name

    def _tags(self, name):
        return ""

    def delete(self, name):
        self._run(f"lvremove --yes {self.group.name}/{name}")

    def capacity(self):
        self._run(f"vgs -o vg_free {self.group.name}")

    def close(self):
        self._process.communicate()


class TaggingShell(Shell):
    """With the tags that Headroom gives a volume, which LVM reads and writes at every change."""

    def _tags(self, name):
        id_ = ids.new_id(ids.Kind.VOLUME, "node-1", "bench")
        record = Record(id_, State.READY, "main", "linear", "none", name, "ext4", BLANK)
        return " ".join(f"--addtag={tag}" for tag in record.tags())


class MarkingShell(TaggingShell):
    """With the second commit by which Headroom marks a RAID or thin volume whole."""

    def create(self, name, flags=""):
        super().create(name, flags)
        self._run(f"lvchange --addtag=whole {self.group.name}/{name}")
        return name


class Headroom:
    def __init__(self, group, shares=(None,), layout=LINEAR, most=4000):
        """It has a class for each share, and uses the first."""
        settings = {"volumeGroup": group.name, "layout": layout, "maxVolumes": most, "wipe": "none"}
        classes = {
            name: settings | {"share": share}
            for name, share in zip(("main", "second", "third"), shares, strict=False)
        }
        self.group = group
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

    def create_mounted(self, name, size):
        id_ = self.driver.create(name, size).volume_id
        self.driver.attach(id_)
        return id_

    def unmount(self, id_):
        self.driver.detach(id_)

    def empty(self):
        self._methods["Probe"](csi.ProbeRequest())

    def close(self):
        self.driver.stop()


class Lvmd:
    """TopoLVM's node daemon. Its messages are so small that they are written here as bytes."""

    def __init__(self, group, layout=LINEAR):
        self.group = group
        socket, config = group.home / "socket", group.home / "lvmd.json"
        devices = [{"name": "main", "volume-group": group.name, "default": True, "spare-gb": 0}]
        if layout == THIN:
            devices[0] |= {"type": "thin", "thin-pool": {"name": THIN["pool"], "overprovision-ratio": 1.0}}
        elif layout == MIRROR:
            devices[0] |= {"lvcreate-options": ["--type=raid1", "-m1"]}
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

    def create(self, name, size=EXTENT):
        # The size is field 6, as it is in a CSI capacity range field 1.
        varint = csi.CapacityRange(required_bytes=size).SerializeToString()[1:]
        self._call("LVService/CreateLV", self._named(name) + b"\x30" + varint)
        return name

    def create_mounted(self, name, size):
        """With the programs that TopoLVM's node server runs to publish a new volume, but not that server."""
        self.create(name, size)
        self._call("VGService/GetLVList", b"")
        run, device, target = self.group.run, f"/dev/{self.group.name}/{name}", self.group.home / name
        target.mkdir()
        run("blkid", "-c", "/dev/null", "-o", "export", device, check=False)
        run("wipefs", "-a", device)
        probe = ("blkid", "-p", "-s", "TYPE", "-s", "PTTYPE", "-o", "export", device)
        run(*probe, check=False)
        run("mkfs.ext4", "-F", "-m0", device)
        run("mount", "-t", "ext4", "-o", "defaults", device, target)
        run(*probe)
        run("blockdev", "--getro", device)
        run("blockdev", "--getsize64", device)
        run("dumpe2fs", "-h", device)
        return name

    def unmount(self, name):
        self.group.run("umount", self.group.home / name)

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

    def create(self, name):
        self._look_for(name)
        self._run("vgs", self._name, "--noheadings", "-o", "pv_count")
        tag = "--addtag=lv.metal-stack.io/csi-lvm-driver"
        self._run("lvcreate", "-v", "--yes", "-n", name, "-W", "y", "-L", f"{EXTENT}b", tag, self._name)
        return name

    def delete(self, name):
        self._look_for(name)
        self._look_for(name)
        self._run("lvremove", "-q", "-y", f"{self._name}/{name}")

    def capacity(self):
        self._run("vgs", self._name, "--units", "B", "--nosuffix", "--reportformat", "json")

    def close(self):
        pass
