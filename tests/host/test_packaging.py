"""`pip install`, outside the checkout, gives a working `headroom`."""

import subprocess
import sys

import pytest

from csi_driver import VERSION
from tests.lab.machine import ROOT, Machine


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        (requirement,) = tmp_path.glob("headroom_csi-*.whl")
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run("venv/bin/pip", "install", "--quiet", requirement, cwd=tmp_path)
    assert run("venv/bin/headroom", "--version", cwd=tmp_path) == f"headroom, version {VERSION}\n"
    assert "HEADROOM_RULE" in run("venv/bin/headroom", "udev-rule", cwd=tmp_path)

    serve = (
        "from tests.lab.rig import Rig, class_on; rig = Rig(); "
        "driver = rig.driver({'main': class_on(rig.group(10))}, start=False); "
        f"driver.launch('env', '--chdir=/', '--unset=PYTHONPATH', "
        f"'PATH={tmp_path}/venv/bin:/usr/sbin:/usr/bin'); "
        "print(driver.create('v', 1).capacity_bytes)"
    )
    with Machine() as machine:
        assert list(machine.run(["python", "-c", serve], seconds=600)) == [str(4 << 20)]
