"""The images of the whole node: ours from the Dockerfile, and the others from the programs in .lab."""

import hashlib
import io
import json
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

from csi_driver import VERSION
from tests.cluster.plane import run
from tests.lab.machine import CACHE

OURS = f"headroom-csi:{VERSION}"
RELEASED, RELEASED_CHART = "headroom-csi:0.2.0", CACHE / "released-01c1838/charts/headroom"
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


@dataclass(frozen=True)
class Image:
    """Static programs of this machine, which need no base. With busybox come all of its commands."""

    name: str
    programs: tuple[str, ...]
    entrypoint: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()


def pause(name):
    return Image(name, ("busybox",), ("/bin/sleep", "2147483647"))


def of_chart(names):
    """The chart's images by other makers, and what the tests' own pods run."""
    programs = (Image(name, (program_of(name),), (f"/bin/{program_of(name)}",)) for name in names)
    return [Image(BUSYBOX, ("busybox",)), pause(PAUSE), *programs]


def write_archive(path, images):
    with tarfile.open(path, "w") as archive:
        _put(archive, "manifest.json", json.dumps([_add(archive, image) for image in images]).encode())


def _add(archive, image):
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as files:
        _put(files, _LOADER, Path("/", _LOADER).read_bytes())
        for program in image.programs:
            _put(files, f"bin/{program}", Path(shutil.which(program)).read_bytes())
            _link(files, program, f"bin/{program}")
        if "busybox" in image.programs:
            for command in set(run("busybox", "--list").split()) - {"busybox"}:
                _link(files, f"bin/{command}", "busybox")
            directory = tarfile.TarInfo("tmp")
            directory.type, directory.mode = tarfile.DIRTYPE, 0o1777
            files.addfile(directory)
    digest = hashlib.sha256(layer.getvalue()).hexdigest()
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": image.entrypoint, "Cmd": image.arguments, "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    name = hashlib.sha256(image.name.encode()).hexdigest()
    _put(archive, f"{name}/layer.tar", layer.getvalue())
    _put(archive, f"{name}.json", json.dumps(config).encode())
    return {"Config": f"{name}.json", "RepoTags": [image.name], "Layers": [f"{name}/layer.tar"]}


def _link(archive, name, target):
    link = tarfile.TarInfo(name)
    link.type, link.linkname = tarfile.SYMTYPE, target
    archive.addfile(link)


def _put(archive, name, content):
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(content), 0o755
    archive.addfile(entry, io.BytesIO(content))


def export_ours(path, image, built="localhost/headroom-csi"):
    """One that tests/cluster/setup.sh has built, under the name that the chart gives it."""
    storage = ("--root", CACHE / "images", "--runroot", CACHE / "images-run", "--storage-driver", "overlay")
    target = f"docker-archive:{path}:docker.io/library/{image}"
    run("buildah", *storage, "push", "--quiet", built, target)
