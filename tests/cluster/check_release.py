"""Check what `make release` has put into dist/."""

import json
import tarfile

from ruamel.yaml import YAML

from csi_driver import VERSION
from tests.lab.setting import ROOT

DIST = ROOT / "dist"

assert (DIST / f"headroom_csi-{VERSION}-py3-none-any.whl").exists()
with tarfile.open(DIST / f"headroom-{VERSION}.tgz") as archive:
    chart = YAML(typ="safe").load(archive.extractfile("headroom/Chart.yaml"))
assert chart["version"] == chart["appVersion"] == VERSION
with tarfile.open(DIST / f"headroom-csi-{VERSION}.tar") as archive:
    (image,) = json.load(archive.extractfile("manifest.json"))
    assert f"docker.io/library/headroom-csi:{VERSION}" in image["RepoTags"]
    with tarfile.open(fileobj=archive.extractfile(image["Layers"][-1])) as layer:
        assert any(name.endswith(f"headroom_csi-{VERSION}.dist-info") for name in layer.getnames())
print(f"dist/ has the wheel, the image and the chart of {VERSION}.")
