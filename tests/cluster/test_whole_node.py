"""The chart and the image, under a real kubelet and containerd. The tests are one story, in order."""

import itertools
import json
import re

import httpx2 as httpx
import pytest
from ruamel.yaml import YAML

from csi_driver import VERSION
from tests import manual
from tests.cluster import guest, images, workloads
from tests.cluster.guest import driver_pod, in_driver, running
from tests.cluster.plane import CHART, NAMESPACE, Plane, eventually, run
from tests.cluster.steps import published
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
# Of two disks of 6 GiB: each has 1535 extents, and sets one aside for each volume.
TOTAL_MIB = 4 * (1535 - 8)
METRIC = r"headroom_\w+"


def slowly(check):
    return eventually(check, 420, pause=1)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("whole")) as plane:
        plane.start().add_snapshots()
        plane.install(VALUES, images.RELEASED_CHART)
        guest.boot(plane, KUBELET_DIR, disk_gib=6)
        yield plane


def start(plane, name, claim, **settings):
    plane.create("pods", workloads.pod(name, [claim], **settings))
    slowly(lambda: running(plane.get("pods", name)))


def inside(plane, pod, script):
    return plane.kubectl("exec", pod, "--", "sh", "-ec", script).strip()


def available(plane):
    return [each["capacity"] for each in plane.list("csistoragecapacities", NAMESPACE)]


def request(plane, size):
    plane.patch("persistentvolumeclaims", "notes", {"spec": {"resources": {"requests": {"storage": size}}}})


def take_and_restore(plane, size):
    plane.kubectl("apply", "-f-", input=manual.block("kind: VolumeSnapshot").replace("1G", size))
    slowly(lambda: plane.get("volumesnapshots", "monday").get("status", {}).get("readyToUse"))


def test_the_released_chart_comes_up_and_publishes_the_mirror_s_capacity(plane):
    slowly(lambda: sum(map(running, plane.list("pods", NAMESPACE))) == 3)
    slowly(lambda: available(plane) == [f"{TOTAL_MIB}Mi"])
    (driver,) = slowly(lambda: plane.get("csinodes", guest.NAME)["spec"]["drivers"])
    assert driver["topologyKeys"] == ["lvm.headroom.csi/node"]


def test_a_pod_writes_to_a_mirrored_volume(plane):
    plane.kubectl("apply", "-f-", input=manual.block("kind: Pod").replace("1G", "100Mi"))
    slowly(lambda: running(plane.get("pods", "notes")))
    assert inside(plane, "notes", "echo first >/notes/file; sync; cat /notes/file") == "first"
    assert in_driver(plane, "lvs", "--noheadings", "-o", "segtype,data_copies") == ["raid1", "2"]


def test_the_pod_never_stops_writing_through_an_upgrade(plane, tmp_path):
    def version():
        return in_driver(plane, "headroom", "--version")[-1]

    assert version() != VERSION
    old = driver_pod(plane)
    writer = "while date +%s >>/notes/log && sync /notes/log; do sleep 1; done; : >/broken"
    inside(plane, "notes", f"({writer}) >&- 2>&- &")
    (tmp_path / "charts").symlink_to(CHART.parent)
    (tmp_path / "values.yaml").write_text("{}")
    run("sh", "-ec", manual.command("helm upgrade"), env=plane.environment, cwd=tmp_path)
    slowly(lambda: driver_pod(plane) not in (old, None))
    slowly(lambda: [running(each) for each in plane.list("pods", NAMESPACE)] == [True] * 4)
    assert version() == VERSION
    times = [
        int(each) for each in inside(plane, "notes", "[ ! -e /broken ]; cat /notes/log; date +%s").split()
    ]
    pause = max(later - earlier for earlier, later in itertools.pairwise(times))
    print(f"{len(times) - 1} writes in {times[-1] - times[0]} s, at most {pause} s apart")
    # The node has one processor, which the upgrade keeps busy.
    assert pause < (times[-1] - times[0]) / 2
    assert plane.get("pods", "notes")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_an_operator_can_look_into_the_driver_s_pod(plane):
    (row,) = json.loads("".join(in_driver(plane, "headroom", "capacity", "--json")))
    assert (row["total"], row["available"]) == (TOTAL_MIB * MIB, (TOTAL_MIB - 100) * MIB)
    in_driver(plane, "headroom", "check")
    assert json.loads(inside(plane, "notes", "cat /notes/.headroom.json"))["disks"]


def test_the_driver_serves_the_metrics_that_the_alerts_and_the_dashboard_read(plane):
    addresses = [
        pod["status"]["podIP"]
        for pod in plane.list(
            "pods", NAMESPACE, labelSelector="app.kubernetes.io/component in (node,scheduler)"
        )
    ]
    text = "".join(
        httpx.get(f"http://{each}:9810/metrics", trust_env=False, timeout=60).text for each in addresses
    )
    assert "headroom_scheduler_unreadable_objects" in text
    read = {name for file in (CHART / "files").iterdir() for name in re.findall(METRIC, file.read_text())}
    assert read
    assert read <= set(re.findall(METRIC, text))
    assert re.search(r'headroom_volume_abnormal\{claim="notes",.*namespace="default".*\} 0', text)


def test_the_volume_grows_while_it_is_in_use_after_a_request_that_was_too_large(plane):
    request(plane, "1Ti")
    # Only the condition lasts. The resizer turns the status NodeResizeInfeasible straight back to pending.
    slowly(lambda: "Lower the request to at most" in plane.kubectl("describe", "pvc/notes"))
    request(plane, "200Mi")
    slowly(lambda: plane.get("persistentvolumeclaims", "notes")["status"]["capacity"]["storage"] == "200Mi")
    assert int(inside(plane, "notes", "df -Pk /notes").split()[-5]) * 1024 > 150 * MIB


def test_a_snapshot_is_restored_for_another_pod(plane):
    take_and_restore(plane, "200Mi")
    inside(plane, "notes", "echo second >/notes/file; sync")
    start(plane, "reader", "restored")
    assert inside(plane, "reader", "cat /restored/file") == "first"
    log = plane.kubectl("--namespace", NAMESPACE, "logs", driver_pod(plane))
    assert "CreateVolume" in {json.loads(line).get("method") for line in log.splitlines()}


def test_a_restored_volume_is_unmounted_and_deleted(plane):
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
    name = plane.kubectl("get", "-f", tmp_path / "old.yaml", "-o", "jsonpath={.metadata.name}")
    plane.create("persistentvolumeclaims", workloads.claim("old", "16Mi", volumeName=name))
    start(plane, "heir", "old")
    assert inside(plane, "heir", "cat /old/file") == "theirs"
    plane.delete("pods", "heir")


def test_the_chart_s_accounts_were_refused_nothing(plane):
    # Under the released chart, today's snapshotter looks for groups of snapshots.
    assert not [each for each in plane.forbidden() if "groupsnapshot" not in each[2]]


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
    assert inside(plane, "later", "cat /notes/file") == "second"


def test_the_released_driver_s_volume_is_deleted(plane):
    plane.delete("pods", "later")
    plane.kubectl("delete", "volumesnapshots,persistentvolumeclaims", "--all")
    # The adopted one is retained.
    slowly(lambda: in_driver(plane, "lvs", "--noheadings", "-o", "lv_size") == ["16.00m"])


def test_the_adopted_volume_is_deleted_once_its_policy_says_so(plane):
    names = [each["metadata"]["name"] for each in plane.list("persistentvolumes")]
    (name,) = [each for each in names if each.startswith("adopted-")]
    plane.patch("persistentvolumes", name, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}})
    slowly(lambda: not in_driver(plane, "lvs", "--noheadings", "-o", "lv_size"))


def test_the_manual_s_claim_of_1g_is_snapshotted_and_restored_under_both_schedulers(plane):
    def reinstall(scheduler):
        old = driver_pod(plane)
        plane.install({"volumeGroup": "data", "host": VALUES["host"], "scheduler": {"enabled": scheduler}})
        slowly(lambda: [running(each) for each in plane.list("pods", NAMESPACE)] == [True] * (3 + scheduler))
        return old

    old = reinstall(scheduler=False)
    slowly(lambda: driver_pod(plane) not in (old, None))
    plane.kubectl("apply", "-f-", input=manual.block("kind: Pod"))
    slowly(lambda: running(plane.get("pods", "notes")))
    inside(plane, "notes", "echo monday >/notes/file; sync")
    take_and_restore(plane, "1G")
    start(plane, "stock", "restored", scheduler="default-scheduler")
    reinstall(scheduler=True)
    plane.create("persistentvolumeclaims", workloads.restore("again", "1G", "monday"))
    start(plane, "ours", "again")
    assert (
        inside(plane, "stock", "cat /restored/file") == inside(plane, "ours", "cat /again/file") == "monday"
    )


def test_one_values_file_takes_blank_disks_to_three_storage_classes(plane):
    text = manual.block("for blank disks").replace(
        "/dev/disk/by-id/nvme-SAMSUNG_MZQL2*", "/dev/mapper/blank*"
    )
    values = YAML(typ="safe").load(text.replace("data", "fresh"))
    names = [f"headroom-{name}" for name in values["classes"]]
    # For the tests below, which so need no further restart of the driver.
    more = YAML(typ="safe").load(manual.block("values.yaml, with encryption").replace("safe", "locked"))
    more["storageClasses"]["slow"] = {"class": "scratch", "writeBPS": "64Ki", "rootMode": "0750"}
    more["classes"] |= values["classes"]
    # This kubelet makes no cgroup for its pods, and containerd puts them there.
    plane.install(values | more | {"host": VALUES["host"], "node": {"ioCgroup": "/k8s.io"}})
    slowly(lambda: all(published(plane, name).get(guest.NAME, "0") != "0" for name in names))
    for name in names:
        plane.create("persistentvolumeclaims", workloads.claim(name, "20Mi", name))
    plane.create("pods", workloads.pod("three", names, scheduler="default-scheduler"))
    slowly(lambda: running(plane.get("pods", "three")))
    script = "; ".join(f"echo {name} >/{name}/file; sync; cat /{name}/file" for name in names)
    assert inside(plane, "three", script).split() == names
    rows = json.loads("".join(in_driver(plane, "headroom", "capacity", "--json")))
    assert [row["total"] - row["available"] for row in rows if row["class"] != "locked"] == [20 * MIB] * 3


def test_a_pod_is_held_to_its_ceiling_and_its_neighbour_is_not(plane):
    plane.create("persistentvolumeclaims", workloads.claim("slow", "40Mi", "slow"))
    start(plane, "slow", "slow", scheduler="default-scheduler")
    assert inside(plane, "slow", "stat -c %a /slow") == "750"
    # At its ceiling this takes eight minutes.
    inside(
        plane, "slow", "(dd if=/dev/zero of=/slow/file bs=64k count=500 oflag=direct; : >/done) >&- 2>&- &"
    )
    slowly(lambda: inside(plane, "slow", "[ ! -s /slow/file ] || echo begun"))
    same = "dd if=/dev/zero of=/headroom-scratch/large bs=64k count=200 oflag=direct"
    inside(plane, "three", "; ".join([same] * 10))
    assert 0 < int(inside(plane, "slow", "[ ! -e /done ]; stat -c %s /slow/file")) < 500 << 16
    plane.delete("pods", "slow")


def test_an_encrypted_mirror_is_grown_snapshotted_restored_and_given_a_new_passphrase(plane):
    def set_secret(name, **keys):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": keys}
        plane.kubectl("apply", "-f-", input=json.dumps(secret))

    def holds(device, text):
        return in_driver(plane, "sh", "-c", f"grep -c {text} {device} || :") != ["0"]

    set_secret("vault", passphrase="the first")
    plane.create("persistentvolumeclaims", workloads.claim("vault", "16Mi", "per-claim"))
    start(plane, "vault", "vault", scheduler="default-scheduler")
    inside(plane, "vault", "echo for-nobody-else >/vault/file; sync")
    pv = plane.get("persistentvolumes", plane.get("persistentvolumeclaims", "vault")["spec"]["volumeName"])
    name = pv["spec"]["csi"]["volumeHandle"].partition(".")[0]
    (opened,) = in_driver(plane, "sh", "-c", f"ls /dev/mapper/headroom.crypt-{name}")
    assert holds(opened, "for-nobody-else")
    assert not any(holds(f"/dev/mapper/data-{name}_rimage_{leg}", "for-nobody-else") for leg in (0, 1))

    plane.patch("persistentvolumeclaims", "vault", {"spec": {"resources": {"requests": {"storage": "32Mi"}}}})
    slowly(lambda: int(inside(plane, "vault", "df -Pk /vault").split()[-5]) * 1024 > 20 * MIB)
    plane.create("volumesnapshots", workloads.snapshot("vault", "vault"))
    slowly(lambda: plane.get("volumesnapshots", "vault").get("status", {}).get("readyToUse"))
    set_secret("copy", passphrase="the second", previousPassphrase="the first")
    plane.create("persistentvolumeclaims", workloads.restore("copy", "32Mi", "vault", "per-claim"))
    start(plane, "copy", "copy", scheduler="default-scheduler")
    assert inside(plane, "copy", "cat /copy/file") == "for-nobody-else"

    set_secret("vault", passphrase="the third", previousPassphrase="the first")
    plane.delete("pods", "vault")
    slowly(lambda: name not in " ".join(in_driver(plane, "dmsetup", "ls", "--target=crypt")))
    start(plane, "after", "vault", scheduler="default-scheduler")
    assert inside(plane, "after", "cat /vault/file") == "for-nobody-else"
    opens = "echo the {} | cryptsetup open --test-passphrase /dev/data/" + name + " && echo yes || echo no"
    assert in_driver(plane, "sh", "-c", f"{opens.format('first')}; {opens.format('third')}") == ["no", "yes"]
    assert "the first" not in plane.kubectl("--namespace", NAMESPACE, "logs", driver_pod(plane))
