"""Mounting with a label, in a kernel of its own: a policy cannot be unloaded."""

import subprocess

from tests.lab.machine import ROOT, Machine

# The least that the kernel loads. It is not enforced.
POLICY = """
class process
class file
sid kernel
sid security
sid unlabeled
class process { transition dyntransition }
class file { read }
sensitivity s0;
dominance { s0 }
category c0;
category c1;
level s0:c0.c1;
mlsconstrain file read ( l1 eq l2 );
type host_t;
type container_file_t;
allow host_t self:process transition;
role system_r;
role system_r types host_t;
user system_u roles system_r level s0 range s0 - s0:c0.c1;
sid kernel system_u:system_r:host_t:s0
sid security system_u:object_r:host_t:s0
sid unlabeled system_u:object_r:host_t:s0
fs_use_xattr ext4 system_u:object_r:host_t:s0;
fs_use_xattr xfs system_u:object_r:host_t:s0;
fs_use_xattr btrfs system_u:object_r:host_t:s0;
"""


def test_the_kubelet_s_label_reaches_the_kernel(tmp_path):
    subprocess.run([ROOT / "tests/lab/setup.sh", "packages", "checkpolicy"], check=True)
    (tmp_path / "source").write_text(POLICY)
    subprocess.run(["checkpolicy", "-M", "-U", "allow", "-o", "policy", "source"], cwd=tmp_path, check=True)
    with Machine() as machine:
        output = list(
            machine.run(["python", "-m", "tests.lab.labels", str(tmp_path / "policy")], seconds=600)
        )
    assert machine.status == 0, "\n".join(output)
