"""cgroups in the guest, as the kubelet makes them."""

import contextlib

from csi_driver.host.kernel import CGROUP_ROOT as ROOT
from tests.lab.driver import eventually


@contextlib.contextmanager
def made(name, parent=ROOT):
    """What runs in it is killed at the end."""
    (parent / "cgroup.subtree_control").write_text("+io +memory")
    cgroup = parent / name
    cgroup.mkdir()
    try:
        yield cgroup
    finally:
        (cgroup / "cgroup.kill").write_text("1")
        eventually(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        cgroup.rmdir()


def inside(cgroup):
    """The words before a command that is to run there."""
    return "sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "sh"
