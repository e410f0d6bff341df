"""The images of the whole node: ours from the Dockerfile, and the others from the programs in .lab."""

import hashlib
import io
import json
import shutil
import tarfile
from pathlib import Path

from tests.cluster.plane import run
from tests.lab.machine import CACHE

BUSYBOX = "docker.io/library/busybox:1.37"
PAUSE = "localhost/pause:latest"
# conda-forge's programs use no library, but are started by this.
_LOADER = "lib64/ld-linux-x86-64.so.2"
# By the last part of an image's repository.
PROGRAMS = {
    "csi-provisioner",
    "csi-resizer",
    "csi-snapshotter",
    "csi-node-driver-registrar",
    "livenessprobe",
    "kube-scheduler",
}


def program_of(image):
    name = image.rpartition("/")[2].partition(":")[0]
    return name if name in PROGRAMS else "headroom"


def write_archive(path, images):
    """`images` are names of the chart's. Each is one static program, so they need no base."""
    with tarfile.open(path, "w") as archive:
        manifest = [
            _add(archive, BUSYBOX, "busybox", [], ("sh", "sleep", "cat", "df", "dd", "sync", "md5sum"))
        ]
        manifest.append(_add(archive, PAUSE, "busybox", ["/bin/busybox", "sleep", "2147483647"]))
        manifest += [_add(archive, name, program_of(name), [f"/bin/{program_of(name)}"]) for name in images]
        _put(archive, "manifest.json", json.dumps(manifest).encode())


def _add(archive, image, program, entrypoint, links=()):
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as files:
        _put(files, f"bin/{program}", Path(shutil.which(program)).read_bytes())
        _put(files, _LOADER, Path("/", _LOADER).read_bytes())
        for name in links:
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, program
            files.addfile(link)
    digest = hashlib.sha256(layer.getvalue()).hexdigest()
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": entrypoint, "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    name = hashlib.sha256(image.encode()).hexdigest()
    _put(archive, f"{name}/layer.tar", layer.getvalue())
    _put(archive, f"{name}.json", json.dumps(config).encode())
    return {"Config": f"{name}.json", "RepoTags": [image], "Layers": [f"{name}/layer.tar"]}


def _put(archive, name, content):
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(content), 0o755
    archive.addfile(entry, io.BytesIO(content))


def export_ours(path, image):
    """The one that tests/cluster/setup.sh has built, under the name that the chart gives it."""
    storage = ("--root", CACHE / "images", "--runroot", CACHE / "images-run", "--storage-driver", "overlay")
    target = f"docker-archive:{path}:docker.io/library/{image}"
    run("buildah", *storage, "push", "--quiet", "localhost/headroom-csi", target)
