"""Claims, pods and snapshots, as users write them."""

import re

from tests.lab.machine import ROOT


def from_manual(words):
    """The one example in the installation guide that has these words."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.DOTALL)
    (found,) = (block for block in blocks if words in block)
    return found


def claim(name, size, storage_class="headroom", **spec):
    return {
        "metadata": {"name": name},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": storage_class,
            "resources": {"requests": {"storage": str(size)}},
            **spec,
        },
    }


def pod(name, claims, scheduler="headroom", **spec):
    """It sleeps, with each claim at /CLAIM."""
    container = {
        "name": "main",
        "image": "docker.io/library/busybox:1.37",
        "imagePullPolicy": "Never",
        "command": ["sleep", "86400"],
        "volumeMounts": [{"name": each, "mountPath": f"/{each}"} for each in claims],
    }
    return {
        "metadata": {"name": name},
        "spec": {
            "schedulerName": scheduler,
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "containers": [container],
            "volumes": [{"name": each, "persistentVolumeClaim": {"claimName": each}} for each in claims],
            **spec,
        },
    }
