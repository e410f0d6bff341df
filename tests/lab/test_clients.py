"""The real csc and csi-sanity."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import manual
from tests.lab.disks import run
from tests.lab.driver import Code, eventually
from tests.lab.rig import fs_bytes
from tests.pools import EXTENT, GIB, MIB, MIRROR, THIN

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and not (shutil.which("csc") and shutil.which("csi-sanity")),
    reason="csc and csi-sanity are built with Go, which is not installed",
)


@pytest.mark.parametrize(
    ("layout", "encrypted"),
    [(MIRROR, False), (THIN | {"size": "256Mi", "overprovision": 4}, False), (MIRROR, True)],
    ids=["mirror", "thin", "encrypted"],
)
@pytest.mark.long
def test_csi_sanity(rig, layout, encrypted, record_count):
    _, driver = rig.serve(200, 200, layout=layout, maxVolumes=32, encrypted=encrypted)
    (rig.directory / "secrets").write_text(json.dumps({"NodeStageVolumeSecret": driver.secrets}))
    total, _ = driver.figures()
    output = run(
        "csi-sanity",
        f"--csi.endpoint={driver.endpoint}",
        f"--csi.mountdir={rig.directory}/target",
        f"--csi.stagingdir={rig.directory}/staging",
        f"--csi.testvolumesize={2 * EXTENT}",
        f"--csi.testvolumeexpandsize={4 * EXTENT}",
        f"--csi.secrets={rig.directory}/secrets",
        "--ginkgo.no-color",
        "--ginkgo.seed=1",
    )
    passed = int(re.search(r"SUCCESS! -- (\d+) Passed \| 0 Failed", output)[1])
    record_count(f"csi-sanity specs passed on {'encrypted ' * encrypted}{layout['type']}", passed)
    assert passed >= 60
    driver.await_available(total)


def test_the_readme_as_a_new_user_follows_it(rig):
    group = rig.blank_group(100 * GIB // EXTENT, 10 * GIB // EXTENT, name="data")
    for name, disk in zip(("sdb", "sdc"), group.disks, strict=True):
        Path("/dev", name).symlink_to(disk.path)
    (rig.directory / "files").mkdir()
    (rig.directory / "files/from-before").touch()
    readme = manual.PAGES[:1]
    (rig.directory / "headroom.yaml").write_text(*manual.blocks("yaml", readme))
    *first, adopt = manual.blocks("sh", readme)
    tidy = "trap 'rm /dev/sdb /dev/sdc; umount /run/old || :; kill $!; wait' EXIT\n"
    old = "lvcreate --yes --mirrors=1 --extents=4 --name=old data; mkfs.ext4 -q -d files /dev/data/old\n"
    output = run("sh", "-ec", "".join([tidy, *first, old, adopt]), cwd=rig.directory)
    for words in ("- outside", "45.00 GiB", "the smallest sets the total", "45.00 GiB more"):
        assert words in output
    assert output.split()[-2:] == ["from-before", "lost+found"]


def test_csc_takes_a_volume_through_its_life(rig):
    _, driver = rig.serve(54, 54, layout=MIRROR)
    cap = ("--cap", "SINGLE_NODE_WRITER,mount,ext4")
    staging, target = rig.directory / "staging", rig.directory / "target"

    def csc(*words):
        return run("csc", "--endpoint", driver.endpoint, *words).replace('"', "").split()

    def figures():
        asked = ("class=main,capacity=total", "class=main")
        return [int(csc("controller", "get-capacity", "--params", params)[0]) // MIB for params in asked]

    def attach(id_):
        csc("node", "stage", *cap, "--staging-target-path", staging, id_)
        csc("node", "publish", *cap, "--staging-target-path", staging, "--target-path", target, id_)

    def detach(id_):
        csc("node", "unpublish", "--target-path", target, id_)
        csc("node", "unstage", "--staging-target-path", staging, id_)

    assert csc("identity", "plugin-info")[0] == "lvm.headroom.csi"
    assert csc("node", "get-info")[0] == "node-1"
    assert figures() == [200, 200]
    id_, size, *_ = csc("controller", "create-volume", *cap, "--req-bytes", 15 * MIB, "v")
    assert (int(size), figures()) == (16 * MIB, [200, 184])
    assert id_ in csc("controller", "list-volumes")
    attach(id_)
    (target / "file").write_text("through csc")
    assert id_ in csc("node", "stats", f"{id_}:{target}")
    csc("node", "expand-volume", "--req-bytes", 32 * MIB, id_, target)
    assert fs_bytes(target) > 16 * MIB

    def snapshot():
        words = csc("controller", "create-snapshot", "--source-volume", id_, "s")
        return words[0] if words[-1] == "true" else None

    snapshot_id = eventually(snapshot)
    assert snapshot_id in csc("controller", "list-snapshots", "--source-volume-id", id_)
    assert figures() == [200, 136]
    detach(id_)
    for source in (("--source-snapshot", snapshot_id), ("--source-volume", id_)):
        copy = csc("controller", "create-volume", *cap, *source, "copy")[0]
        attach(copy)
        assert (target / "file").read_text() == "through csc"
        detach(copy)
        csc("controller", "delete-volume", copy)

    too_large = ["controller", "create-volume", *cap, "--req-bytes", str(201 * MIB), "w"]
    assert subprocess.call(["csc", "-e", driver.endpoint, *too_large]) == Code.RESOURCE_EXHAUSTED.value[0]
    csc("controller", "delete-snapshot", snapshot_id)
    csc("controller", "delete-volume", id_)
    eventually(lambda: figures() == [200, 200])
