"""The chart and the image, under a real kubelet and containerd. The tests are one story, in order."""

import json
import re

import httpx2 as httpx
import pytest

from tests import manual
from tests.cluster import guest, workloads
from tests.cluster.guest import driver_pod, in_driver, running
from tests.cluster.plane import CHART, NAMESPACE, Plane, eventually, run
from tests.pools import MIB

# Not the usual one, which shows that the chart's setting reaches every place.
KUBELET_DIR = "/var/lib/k0"
VALUES = {
    "volumeGroup": "data",
    "classes": {"default": {"layout": {"type": "raid1", "copies": 2}, "maxVolumes": 8}},
    "host": {"kubeletDir": KUBELET_DIR, "modulesDir": guest.MODULES_DIR},
    "storageClasses": {"headroom": {"infoFile": True}},
    "scheduler": {"enabled": True},
    "node": {"logFormat": "json"},
    "metrics": {"enabled": True},
}
# Of two disks of 4 GiB: each has 1023 extents, and sets one aside for each volume.
TOTAL_MIB = 4 * (1023 - 8)
METRIC = r"headroom_\w+"


def slowly(check):
    return eventually(check, 420, pause=1)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("whole")) as plane:
        plane.start().add_snapshots()
        plane.install(VALUES)
        guest.boot(plane, KUBELET_DIR)
        yield plane


def start(plane, name, claim, **settings):
    plane.create("pods", workloads.pod(name, [claim], **settings))
    slowly(lambda: running(plane.get("pods", name)))


def inside(plane, pod, script):
    return plane.kubectl("exec", pod, "--", "sh", "-ec", script).strip()


def available(plane):
    return [each["capacity"] for each in plane.list("csistoragecapacities", NAMESPACE)]


def test_the_chart_comes_up_and_publishes_the_mirror_s_capacity(plane):
    slowly(lambda: sum(map(running, plane.list("pods", NAMESPACE))) == 3)
    slowly(lambda: available(plane) == [f"{TOTAL_MIB}Mi"])
    (driver,) = slowly(lambda: plane.get("csinodes", guest.NAME)["spec"]["drivers"])
    assert driver["topologyKeys"] == ["lvm.headroom.csi/node"]


def test_a_pod_writes_to_a_mirrored_volume(plane):
    plane.kubectl("apply", "-f-", input=manual.block("kind: Pod"))
    slowly(lambda: running(plane.get("pods", "notes")))
    assert inside(plane, "notes", "echo first >/notes/file; sync; cat /notes/file") == "first"
    assert in_driver(plane, "lvs", "--noheadings", "-o", "segtype,data_copies") == ["raid1", "2"]


def test_an_operator_can_look_into_the_driver_s_pod(plane):
    (row,) = json.loads("".join(in_driver(plane, "headroom", "capacity", "--json")))
    assert (row["total"], row["available"]) == (TOTAL_MIB * MIB, (TOTAL_MIB - 100) * MIB)
    in_driver(plane, "headroom", "check")
    assert json.loads(inside(plane, "notes", "cat /notes/.headroom.json"))["disks"]
    log = plane.kubectl("--namespace", NAMESPACE, "logs", driver_pod(plane))
    assert "CreateVolume" in {json.loads(line).get("method") for line in log.splitlines()}


def test_the_driver_serves_the_metrics_that_the_alerts_and_the_dashboard_read(plane):
    address = plane.get("pods", driver_pod(plane), NAMESPACE)["status"]["podIP"]
    text = httpx.get(f"http://{address}:9810/metrics", trust_env=False, timeout=60).text
    read = {name for file in (CHART / "files").iterdir() for name in re.findall(METRIC, file.read_text())}
    assert read
    assert read <= set(re.findall(METRIC, text))
    assert re.search(r'headroom_volume_abnormal\{claim="notes",.*namespace="default".*\} 0', text)


def test_the_volume_grows_while_it_is_in_use(plane):
    plane.patch(
        "persistentvolumeclaims", "notes", {"spec": {"resources": {"requests": {"storage": "200Mi"}}}}
    )
    slowly(lambda: plane.get("persistentvolumeclaims", "notes")["status"]["capacity"]["storage"] == "200Mi")
    assert int(inside(plane, "notes", "df -Pk /notes").split()[-5]) * 1024 > 150 * MIB


def test_a_snapshot_is_restored_for_another_pod(plane):
    plane.kubectl("apply", "-f-", input=manual.block("kind: VolumeSnapshot"))
    slowly(lambda: plane.get("volumesnapshots", "monday").get("status", {}).get("readyToUse"))
    inside(plane, "notes", "echo second >/notes/file; sync")
    start(plane, "reader", "restored")
    assert inside(plane, "reader", "cat /restored/file") == "first"


def test_an_upgrade_replaces_the_driver_while_the_volume_is_in_use(plane):
    old = driver_pod(plane)
    inside(plane, "notes", "(while echo x >>/notes/log && sync; do sleep 1; done; : >/broken) >&- 2>&- &")
    plane.install(VALUES | {"classes": {"default": VALUES["classes"]["default"] | {"spare": "100Mi"}}})
    slowly(lambda: driver_pod(plane) not in (old, None))
    slowly(lambda: available(plane) == [f"{TOTAL_MIB - 100 - 3 * 200}Mi"])
    script = "[ ! -e /broken ] && [ -s /notes/log ] && echo third >/notes/file && sync && cat /notes/file"
    assert inside(plane, "notes", script) == "third"
    assert plane.get("pods", "notes")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_the_new_driver_unmounts_and_deletes_what_the_old_one_made(plane):
    plane.delete("pods", "reader")
    plane.delete("persistentvolumeclaims", "restored")
    slowly(lambda: len(plane.list("persistentvolumes")) == 1)
    slowly(lambda: len(in_driver(plane, "lvs", "--noheadings", "-o", "lv_name")) == 2)


def test_the_manual_adopts_another_driver_s_claim(plane, tmp_path):
    no_udev = "--config=activation{udev_sync=0 udev_rules=0}"
    in_driver(plane, "lvcreate", no_udev, "--yes", "--mirrors=1", "--size=16m", "--name=f00d", "data")
    script = "mkdir /tmp/files; echo theirs >/tmp/files/file; mkfs.ext4 -q -d /tmp/files /dev/data/f00d"
    in_driver(plane, "sh", "-ec", script)
    theirs = workloads.claim("old", "16Mi", "topolvm", volumeName="theirs")
    spec = {
        "capacity": {"storage": "16Mi"},
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "topolvm",
        "persistentVolumeReclaimPolicy": "Delete",
        "csi": {"driver": "topolvm.io", "volumeHandle": "f00d"},
    }
    plane.create("persistentvolumes", {"metadata": {"name": "theirs"}, "spec": spec})
    plane.create("persistentvolumeclaims", theirs)
    variables = {"CLAIM": "old", "GROUP": "data", "NODE": guest.NAME}
    run("sh", "-c", manual.block("Adopt the volume"), env=plane.environment | variables, cwd=tmp_path)
    plane.create("persistentvolumeclaims", workloads.claim("old", "16Mi"))
    start(plane, "heir", "old")
    assert inside(plane, "heir", "cat /old/file") == "theirs"
    plane.delete("pods", "heir")


def test_the_chart_s_accounts_were_refused_nothing(plane):
    assert not plane.forbidden()


def test_an_uninstall_leaves_the_data_for_the_next_install(plane):
    plane.delete("pods", "notes", gracePeriodSeconds=1)
    slowly(lambda: not plane.list("pods"))
    plane.helm("uninstall", "headroom")
    slowly(lambda: not plane.list("pods", NAMESPACE))
    assert plane.get("persistentvolumeclaims", "notes")["status"]["phase"] == "Bound"
    host = (f"--set=host.{key}={value}" for key, value in VALUES["host"].items())
    layout = '--set-json=classes.default.layout={"type":"raid1","copies":2}'
    plane.helm("install", "headroom", CHART, "--set=volumeGroup=data", layout, *host)
    start(plane, "later", "notes", scheduler="default-scheduler")
    assert inside(plane, "later", "cat /notes/file") == "third"
