"""csi-sanity, with the cluster's controller as its Controller service and one node's driver as its Node."""

import re

from tests.cluster import guest
from tests.cluster.lab_nodes import path_on
from tests.cluster.plane import run
from tests.pools import EXTENT

_PODS = "/var/lib/kubelet/pods"


def passed_specs(nodes, node, directory):
    def command(name, script):
        """The node's paths are in the lab's kernel. csi-sanity gives each as the only argument."""
        file = directory / name
        line = f"path={path_on(node, '')}$1; {script.replace('$path', chr(92) + '$path')}; exit"
        file.write_text(f'#!/bin/sh\necho "{line}" | socat -t 60 STDIO TCP:{guest.ADDRESS}:7000\n')
        file.chmod(0o755)
        return file

    make, remove = command("make", "mkdir -p $path; echo $1"), command("remove", "rmdir $path")
    check = command(
        "check", "[ -d $path ] && echo directory || { [ -e $path ] && echo file || echo not_found; }"
    )
    output = run(
        "csi-sanity",
        f"--csi.endpoint={nodes.driver_endpoint(node)}",
        f"--csi.controllerendpoint={nodes.controller_endpoint()}",
        *(f"--csi.{each}dir={_PODS}/sanity-{each}" for each in ("mount", "staging")),
        *(f"--csi.create{each}pathcmd={make}" for each in ("mount", "staging")),
        *(f"--csi.remove{each}pathcmd={remove}" for each in ("mount", "staging")),
        f"--csi.checkpathcmd={check}",
        f"--csi.testvolumesize={2 * EXTENT}",
        f"--csi.testvolumeexpandsize={4 * EXTENT}",
        # The chart's drivers list the health calls, which csi-sanity does not know.
        "--ginkgo.skip=NodeGetCapabilities",
        *("--ginkgo.no-color", "--ginkgo.seed=1"),
    )
    return int(re.search(r"SUCCESS! -- (\d+) Passed \| 0 Failed", output)[1])
