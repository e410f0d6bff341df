"""Sound requests with one field spoiled: a proper status, and nothing changed by a refusal."""

import copy

import grpc
import pytest
from google.protobuf import json_format
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from csi_driver import TOPOLOGY_KEY
from csi_proto import csi_pb2 as csi
from tests.lab.disks import mapped_devices
from tests.lab.driver import Code
from tests.lab.rig import write
from tests.pools import EXTENT, THIN

CALLS = [
    *("CreateVolume", "DeleteVolume", "ValidateVolumeCapabilities", "ListVolumes", "ControllerGetVolume"),
    *("GetCapacity", "CreateSnapshot", "DeleteSnapshot", "ListSnapshots", "NodeStageVolume"),
    *(
        "NodeUnstageVolume",
        "NodePublishVolume",
        "NodeUnpublishVolume",
        "NodeGetVolumeStats",
        "NodeExpandVolume",
    ),
]
ODD_TEXT = [
    "",
    " ",
    "-",
    "--all",
    ".",
    "..",
    "/",
    "//",
    "a/../b",
    "\0",
    "a\nb",
    "%s{0}",
    "é" * 200,
    "x" * 70_000,
    "@tag",
]
ODD_NUMBERS = [-(2**31), -1, 0, 1, 9, 2**31 - 1]


def sound_fields(driver, volume, snapshot):
    wanted = {"mount": {"fs_type": "ext4", "mount_flags": ["noatime"]}, "access_mode": {"mode": 1}}
    here = {"segments": {TOPOLOGY_KEY: "node-1"}}
    return {
        "name": "new",
        "volume_id": volume,
        "source_volume_id": volume,
        "snapshot_id": snapshot,
        "capacity_range": {"required_bytes": EXTENT, "limit_bytes": EXTENT},
        "volume_capability": wanted,
        "volume_capabilities": [wanted],
        "parameters": {"csi.storage.k8s.io/pvc/name": "claim"},
        "volume_content_source": {"snapshot": {"snapshot_id": snapshot}},
        "accessibility_requirements": {"requisite": [here]},
        "accessible_topology": here,
        "max_entries": 1,
        "starting_token": "",
        "staging_target_path": str(driver.staging(volume)),
        "volume_path": str(driver.staging(volume)),
        "target_path": str(driver.target(volume, "new")),
    }


def spoiled(value, key, directory):
    """A strategy for the value with one of its leaves spoiled."""
    if key == "parameters":
        odd = st.sampled_from(ODD_TEXT) | st.text()
        hint = st.tuples(st.sampled_from(["group=", "+near=", "+apart=@", "+diskTag=", "+location="]), odd)
        keys = st.sampled_from(["class", "capacity", "hints", "infoFile", *value]) | odd
        return st.dictionaries(keys, odd | hint.map("".join), min_size=1, max_size=2)
    if isinstance(value, dict):
        return st.sampled_from(list(value)).flatmap(
            lambda inner: spoiled(value[inner], inner, directory).map(lambda new: value | {inner: new})
        )
    if isinstance(value, list):
        return st.just([]) | spoiled(value[0], key, directory).map(lambda new: [new])
    if isinstance(value, int):
        return st.sampled_from(ODD_NUMBERS + [-(2**63), 2**63 - 1] * key.endswith("bytes"))
    near = [value[:-1], value + "\n", value.upper(), f"{value}/{'y' * 300}"]
    if key.endswith("path"):
        odd = ("file", "file/below", "loop", "loop/below", "link", "\t\n\\040", "p/" * 1900)
        near += [f"{directory}/{name}" for name in odd] + ["/proc/nothing", "/dev/null"]
    return st.sampled_from(near) | st.sampled_from(ODD_TEXT) | st.text(max_size=20)


@pytest.mark.parametrize("call", CALLS)
def test_malformed_requests(rig, call):
    group, driver = rig.serve(20, layout=THIN | {"size": "40Mi", "overprovision": 20}, maxVolumes=99)
    volume = driver.create("v", EXTENT).volume_id
    write(driver.attach(volume) / "file", b"kept")
    snapshot = driver.snapshot("s", volume).snapshot_id
    (rig.directory / "file").write_text("kept")
    (rig.directory / "loop").symlink_to("loop")
    (rig.directory / "link").symlink_to("file")
    message = getattr(csi, f"{call}Request")
    fields = sound_fields(driver, volume, snapshot)
    sound = {key: value for key, value in fields.items() if key in message.DESCRIPTOR.fields_by_name}

    def state():
        return group.sequence(), rig.mounts(), mapped_devices()

    before = state()

    @settings(max_examples=12 * len(sound), phases=[Phase.generate])
    @given(spoiled(sound, "", rig.directory))
    def check(request):
        nonlocal before
        try:
            driver.methods[call](json_format.ParseDict(copy.deepcopy(request), message()), timeout=60)
        except grpc.RpcError as error:
            code, details = error.code(), error.details()
        else:
            if not call.startswith(("List", "Get", "Validate")):
                before = state()
            return
        assert code not in (Code.UNKNOWN, Code.INTERNAL, Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED), details
        assert details
        assert state() == before

    check()
    assert (driver.target(volume) / "file").read_bytes() == b"kept"
    assert (rig.directory / "file").read_text() == "kept"
