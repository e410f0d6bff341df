"""Objects as the API server gives them, for the scheduler's unit tests and its benchmark."""

import hashlib
import uuid
from datetime import UTC, datetime

from csi_driver import DRIVER_NAME, TOPOLOGY_KEY
from csi_driver.kubernetes.ledger import objects
from csi_driver.kubernetes.report import ClassReport, Listed, Report
from csi_driver.kubernetes.reporter.lease import lease_of
from tests.pools import EXTENT


def uid_of(name):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def lv_name_of(name, kind="vol"):
    return f"{kind}_{hashlib.sha256(name.encode()).hexdigest()[:24]}"


def _metadata(name, created=None, **more):
    stamp = (created or datetime.now(UTC)).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {"name": name, "uid": uid_of(name), "resourceVersion": "1", "creationTimestamp": stamp, **more}


def storage_class(name, provisioner=DRIVER_NAME, **parameters):
    return {"metadata": _metadata(name), "provisioner": provisioner, "parameters": parameters}


def claim(name, size, storage_class="headroom", node=None, bound=False, status=None, **spec):
    if bound:
        spec["volumeName"] = f"pvc-{uid_of(name)}"
    annotations = {objects.SELECTED_NODE: node} if node else {}
    return {
        "metadata": _metadata(name, namespace="default", annotations=annotations),
        "spec": {
            "storageClassName": storage_class,
            "resources": {"requests": {"storage": str(size)}},
            **spec,
        },
        "status": status or {"phase": "Bound" if bound else "Pending"},
    }


def volume(claim, size, node, class_name="main", storage_class="headroom", created=None):
    here = {"key": TOPOLOGY_KEY, "operator": "In", "values": [node]}
    return {
        "metadata": _metadata(f"pvc-{uid_of(claim)}", created),
        "spec": {
            "capacity": {"storage": str(size)},
            "storageClassName": storage_class,
            "claimRef": {"namespace": "default", "name": claim, "uid": uid_of(claim)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
            "csi": {
                "driver": DRIVER_NAME,
                "volumeHandle": f"{lv_name_of(claim)}.{node}",
                "volumeAttributes": {"class": class_name},
            },
        },
    }


def snapshot_content(name, of, node, size=None, **status):
    if size:
        status |= {"snapshotHandle": f"{lv_name_of(name, 'snap')}.{node}", "restoreSize": size}
    return {
        "metadata": _metadata(f"snapcontent-{name}", labels={objects.SNAPSHOT_NODE: node}),
        "spec": {
            "driver": DRIVER_NAME,
            "source": {"volumeHandle": f"{lv_name_of(of)}.{node}"},
            "volumeSnapshotRef": {"namespace": "default", "name": name, "uid": uid_of(name)},
        },
        "status": status,
    }


def class_report(total, volumes=None, snapshots=None, **more):
    """`volumes` and `snapshots` are sizes by the name of the claim or VolumeSnapshot."""
    listed = [Listed(lv_name_of(n), f"pvc-{uid_of(n)}", size) for n, size in (volumes or {}).items()]
    for name, size in (snapshots or {}).items():
        listed.append(Listed(lv_name_of(name, "snap"), f"snapshot-{uid_of(name)}", size))
    available = total - sum(each.size_bytes for each in listed)
    settings = {"available": available, "step": EXTENT, "max_volumes": 128} | more
    return ClassReport(total=total, count=len(listed), volumes=tuple(listed), **settings)


def lease(node, taken=None, location="", **classes):
    item = lease_of(Report(node, next(iter(classes)), classes, location), taken or datetime.now(UTC))
    item["metadata"] |= {"namespace": "headroom", "resourceVersion": "1"}
    return item


def filter_arguments(name, claims, nodes):
    volumes = [
        {"name": f"v{n}", "persistentVolumeClaim": {"claimName": each}} for n, each in enumerate(claims)
    ]
    pod = {"metadata": _metadata(name, namespace="default"), "spec": {"volumes": volumes}}
    return {"Pod": pod, "Nodes": None, "NodeNames": nodes}


def volume_snapshot(name, content):
    return {
        "metadata": _metadata(name, namespace="default"),
        "spec": {"source": {}},
        "status": {"boundVolumeSnapshotContentName": content},
    }
