"""Claims, pods and snapshots, as users write them."""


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
