"""A whole node as the suite needs it: the chart with one class, the suite's images, and a login."""

import contextlib
import json
import os

from tests.cluster import guest, images
from tests.cluster.images import Image
from tests.cluster.plane import Plane, eventually, run
from tests.cluster.steps import published

LAYOUTS = {
    "mirror": {"type": "raid1", "copies": 2},
    "thin": {"type": "thin", "pool": "pool", "size": "24Gi", "overprovision": 4},
}
# The suite names this one in its commands.
KUBELET_DIR = "/var/lib/kubelet"
# No registry is asked. These stand in for the suite's images, under its names.
_REGISTRIES = dict.fromkeys(("promoterE2eRegistry", "gcRegistry", "sigStorageRegistry"), "localhost")
_IMAGES = (
    Image("localhost/busybox:1.37.0-1", ("busybox",)),
    Image("localhost/nginx:1.14-4", ("busybox",)),
    Image("localhost/agnhost:2.56", ("busybox", "agnhost"), ("/agnhost",), ("pause",)),
    images.pause("localhost/pause:3.10.1"),
)
# The suite wants Debian's dd from this one, and our own image has that.
_DEBIAN = "localhost/jessie-dnsutils:1.7"


@contextlib.contextmanager
def started(directory, class_name):
    """Yields the plane, the environment for the suite, and a function that tells whether the node runs."""
    # The suite fills many volumes, and a disk that is in use gives nothing back.
    os.environ.setdefault("HEADROOM_LAB_DISK_MIB", "30000")
    key, registries = directory / "ssh", directory / "registries.json"
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    registries.write_text(json.dumps(_REGISTRIES))

    def add_files(settings):
        images.write_archive(settings / "suite.tar", _IMAGES)
        (settings / "aliases").write_text(f"docker.io/library/{images.OURS} {_DEBIAN}\n")
        (settings / "ssh.pub").write_text(key.with_suffix(".pub").read_text())

    with Plane(directory) as plane:
        plane.start().add_snapshots()
        classes = {"default": {"layout": LAYOUTS[class_name]}}
        plane.install({"volumeGroup": "data", "classes": classes, "host": {"modulesDir": guest.MODULES_DIR}})
        is_alive = guest.boot(plane, KUBELET_DIR, disk_gib=32, add_files=add_files)
        eventually(
            lambda: guest.driver_pod(plane) and published(plane, "headroom").get(guest.NAME, "0") != "0",
            600,
            1,
        )
        login = {"KUBE_SSH_KEY_PATH": str(key), "KUBE_SSH_USER": "suite"}
        yield plane, plane.environment | login | {"KUBE_TEST_REPO_LIST": str(registries)}, is_alive
