"""A running driver, and a client for it."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import grpc
import pytest

from csi_proto import csi_pb2 as csi
from csi_proto import csi_pb2_grpc
from tests.lab.setting import KERNEL

Code = grpc.StatusCode
Mode = csi.VolumeCapability.AccessMode
# On a busy emulated processor every scan is late, and a snapshot then takes minutes.
_WAIT_SECONDS = 600 if KERNEL == "qemu" else 120
# From before any test has changed it, since the zygote outlives the test that starts it.
_ENVIRONMENT = dict(os.environ)


def capability(kind="ext4", mode=Mode.SINGLE_NODE_WRITER, flags=()):
    how = {"block": {}} if kind == "block" else {"mount": {"fs_type": kind, "mount_flags": flags}}
    return csi.VolumeCapability(access_mode={"mode": mode}, **how)


def eventually(check, seconds=_WAIT_SECONDS):
    """Wait for `check` to return something true. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while True:
        started = time.monotonic()
        if result := check():
            return result
        assert started < deadline, "it never happened"
        # The lab has one processor, and most of it should go to the driver.
        time.sleep(min(2.0, 0.05 + 4 * (time.monotonic() - started)))


def patiently(call):
    """The call's answer. It is repeated while that is ABORTED, as an orchestrator would."""

    def answers():
        try:
            return [call()]
        except grpc.RpcError as error:
            if error.code() != Code.ABORTED:
                raise
            return []

    return eventually(answers)[0]


@contextlib.contextmanager
def refused(code, *words):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code() == code, caught.value.details()
    for word in words:
        assert str(word) in caught.value.details()


@functools.cache
def _zygote():
    command = [sys.executable, "-m", "tests.lab.zygote"]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=_ENVIRONMENT
    )


class Driver:
    def __init__(self, directory, classes, node="node-1", options=(), environment=None, groups=None):
        """`groups` is the configuration's `volumeGroups`."""
        self.directory, self.node, self.options = directory, node, list(options)
        self.environment, self.groups = environment or {}, groups
        self.config, self.socket, self.log_file = (directory / name for name in ("config", "socket", "log"))
        self.endpoint = f"unix://{self.socket}"
        self.pid = self._process = None
        # What every stage is given.
        self.secrets = {}
        directory.mkdir(exist_ok=True)
        self.configure(classes)

    def configure(self, classes):
        listed = {"volumeGroups": self.groups} if self.groups else {}
        self.config.write_text(json.dumps({"defaultClass": next(iter(classes)), "classes": classes} | listed))

    @property
    def arguments(self):
        where = ["--config", str(self.config), "--endpoint", self.endpoint]
        return ["serve", *where, "--node-id", self.node, *self.options]

    def start(self):
        # A child of the last driver may hold the socket for a moment, which `connect` would take for ours.
        eventually(lambda: not self._listening())
        print(
            json.dumps([self.arguments, self.environment, str(self.log_file)]),
            file=_zygote().stdin,
            flush=True,
        )
        self.pid = int(_zygote().stdout.readline())
        return self.connect()

    def launch(self, *wrapper):
        """Start as users do, through the installed command. It takes longer."""
        with self.log_file.open("a") as log:
            command = [*wrapper, "headroom", *self.arguments]
            self._process = subprocess.Popen(command, env=os.environ | self.environment, stderr=log)
        self.pid = self._process.pid
        self.connect()
        return self._process

    def _listening(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def connect(self):
        def listening():
            assert self.running, self.log
            return self._listening()

        eventually(listening)
        # A new channel, which has no back-off to sit out. Calls on the old one fail by themselves.
        channel = grpc.insecure_channel(self.endpoint, [("grpc.use_local_subchannel_pool", 1)])
        stubs = (csi_pb2_grpc.IdentityStub, csi_pb2_grpc.ControllerStub, csi_pb2_grpc.NodeStub)
        self.methods = {name: method for stub in stubs for name, method in vars(stub(channel)).items()}
        return self

    @property
    def running(self):
        if self._process:
            self._process.poll()
        return self.pid is not None and Path(f"/proc/{self.pid}").exists()

    def stop(self, how=signal.SIGKILL):
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, how)
            eventually(lambda: not self.running)
        self.pid = None

    def restart(self, classes=None):
        self.stop()
        if classes:
            self.configure(classes)
        return self.start()

    @property
    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def call(self, method, timeout=120, **fields):
        return self.methods[method](getattr(csi, f"{method}Request")(**fields), timeout=timeout)

    def capacity(self, of=None, **fields):
        return self.call("GetCapacity", parameters={"class": of} if of else {}, **fields)

    def figures(self, of=None):
        reply = self.capacity(of)
        return reply.total_capacity, reply.available_capacity

    def await_available(self, size, of=None):
        eventually(lambda: self.capacity(of).available_capacity == size)

    def create(self, name, size, kind="ext4", of=None, source=None, limit=0, **fields):
        if source:
            key = "snapshot" if source.startswith("snap") else "volume"
            fields["volume_content_source"] = {key: {f"{key}_id": source}}
        fields = {
            "parameters": {"class": of} if of else {},
            "volume_capabilities": [capability(kind)],
        } | fields
        sizes = {"required_bytes": size, "limit_bytes": limit}
        return self.call("CreateVolume", name=name, capacity_range=sizes, **fields).volume

    def delete(self, id_):
        if id_.startswith("snap"):
            self.call("DeleteSnapshot", snapshot_id=id_)
        else:
            self.call("DeleteVolume", volume_id=id_)

    def volumes(self):
        return {entry.volume.volume_id: entry.volume for entry in self.call("ListVolumes").entries}

    def snapshots(self, **filters):
        entries = self.call("ListSnapshots", **filters).entries
        return {entry.snapshot.snapshot_id: entry.snapshot for entry in entries}

    def snapshot(self, name, source, wait=True, **fields):
        def ask():
            snapshot = self.call("CreateSnapshot", name=name, source_volume_id=source, **fields).snapshot
            return snapshot if snapshot.ready_to_use or not wait else None

        return eventually(ask)

    def staging(self, id_):
        return self.directory / f"staged {id_}"

    def target(self, id_, pod="pod"):
        return self.directory / f"{pod} {id_}"

    def stage(self, id_, kind="ext4", **how):
        path = str(self.staging(id_))
        self.call(
            "NodeStageVolume",
            volume_id=id_,
            staging_target_path=path,
            volume_capability=capability(kind, **how),
            secrets=self.secrets,
        )
        return self.staging(id_)

    def publish(self, id_, kind="ext4", pod="pod", readonly=False, **how):
        self.call(
            "NodePublishVolume",
            volume_id=id_,
            staging_target_path=str(self.staging(id_)),
            target_path=str(self.target(id_, pod)),
            volume_capability=capability(kind, **how),
            readonly=readonly,
        )
        return self.target(id_, pod)

    def unpublish(self, id_, pod="pod"):
        self.call("NodeUnpublishVolume", volume_id=id_, target_path=str(self.target(id_, pod)))

    def unstage(self, id_):
        self.call("NodeUnstageVolume", volume_id=id_, staging_target_path=str(self.staging(id_)))

    def attach(self, id_, kind="ext4", **how):
        self.stage(id_, kind, **how)
        return self.publish(id_, kind, **how)

    def detach(self, id_):
        self.unpublish(id_)
        self.unstage(id_)

    def expand(self, id_, size, limit=0, **fields):
        sizes = {"required_bytes": size, "limit_bytes": limit}
        path = str(self.staging(id_))
        return self.call(
            "NodeExpandVolume", volume_id=id_, volume_path=path, capacity_range=sizes, **fields
        ).capacity_bytes

    def grow(self, id_, size, timeout=120):
        """As the cluster's controller asks for it."""
        reply = self.call(
            "ControllerExpandVolume", timeout, volume_id=id_, capacity_range={"required_bytes": size}
        )
        assert not reply.node_expansion_required
        return reply.capacity_bytes

    def stats(self, id_):
        return self.call("NodeGetVolumeStats", volume_id=id_, volume_path=str(self.staging(id_)))

    def condition(self, id_):
        return self.call("ControllerGetVolume", volume_id=id_).status.volume_condition
