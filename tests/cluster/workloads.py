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


def snapshot(name, claim):
    return {
        "apiVersion": "snapshot.storage.k8s.io/v1",
        "kind": "VolumeSnapshot",
        "metadata": {"name": name},
        "spec": {"source": {"persistentVolumeClaimName": claim}},
    }


def restore(name, size, snapshot, storage_class="headroom"):
    source = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": snapshot}
    return claim(name, size, storage_class, dataSource=source)


def marked(document, **metadata):
    return document | {"metadata": document["metadata"] | metadata}


def odd_claims():
    """Claims that the API server accepts from any user."""
    sizes = ("1E9", "1e30", "1e-30", "100Ei", "1500m", "9" * 400, "+.5Ki")
    claims = [claim(f"odd-{number}", size) for number, size in enumerate(sizes)]
    return [*claims, marked(claim("odd-text", "1Mi"), annotations={"note": "a\x85b\u2028c\x00d"})]
