"""Run in the guest by tests/host/test_selinux.py: load a policy, and mount each filesystem with a label."""

import os
import sys
from pathlib import Path

from tests.lab.disks import run
from tests.lab.driver import Code, refused
from tests.lab.rig import Rig, write

LABEL = "system_u:object_r:container_file_t:s0:c0,c1"
FLAGS = ["noatime", f'context="{LABEL}"']


def load(policy):
    run("mount", "-t", "selinuxfs", "selinuxfs", "/sys/fs/selinux")
    Path("/sys/fs/selinux/load").write_bytes(policy.read_bytes())
    # The driver's container has no such mount.
    run("umount", "/sys/fs/selinux")


with Rig() as rig:
    _, driver = rig.serve(200)
    ids = {kind: driver.create(kind, 1, kind).volume_id for kind in ("ext4", "xfs", "btrfs")}
    # Without a policy, a label is ignored.
    write(driver.attach(ids["ext4"], flags=FLAGS) / "older", b"unlabelled")
    driver.detach(ids["ext4"])
    load(Path(sys.argv[1]))
    for kind, id_ in ids.items():
        target = driver.attach(id_, kind, flags=FLAGS)
        assert driver.attach(id_, kind, flags=FLAGS) == target
        write(target / "file", b"labelled")
        assert {os.getxattr(each, "security.selinux") for each in target.iterdir()} == {f"{LABEL}\0".encode()}
        assert os.statvfs(target).f_flag & os.ST_NOATIME
        driver.detach(id_)
    with refused(Code.INVALID_ARGUMENT, "refused the mount flags"):
        driver.stage(ids["ext4"], flags=['context="system_u:object_r:no_such_t:s0"'])
    assert (driver.stage(ids["ext4"]) / "older").read_bytes() == b"unlabelled"
