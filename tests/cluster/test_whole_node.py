"""The chart and the image, under systemd, a kubelet and containerd. The tests are one story, in order."""

import itertools
import json
import re

import httpx2 as httpx
import pytest
from ruamel.yaml import YAML

from csi_driver import VERSION
from tests import manual
from tests.cluster import guest, images, workloads
from tests.cluster.guest import driver_pod, in_driver, on_host, running
from tests.cluster.plane import CHART, NAMESPACE, Plane, eventually, run
from tests.cluster.scribe import RECORD_BYTES, Scribe
from tests.cluster.steps import STOCK, grow, published, take_snapshot
from tests.lab.sample import TURN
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
# After the uninstall, the chart runs with its scheduler and without it by turns.
LATER_SCHEDULER = ("headroom", STOCK)[TURN % 2]
CLASSES = ("dev", "safe", "scratch")
NESTED = ("array", "group")
METRIC = r"headroom_\w+"


def slowly(check):
    return eventually(check, 420, pause=1)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("whole")) as plane:
        # The last release needs this flag.
        plane.start().add_snapshots("--enable-distributed-snapshotting")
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


def take_and_restore(plane, size):
    plane.kubectl("apply", "-f-", input=manual.block("kind: VolumeSnapshot").replace("1G", size))
    slowly(lambda: plane.get("volumesnapshots", "monday").get("status", {}).get("readyToUse"))


def test_the_released_chart_comes_up_and_publishes_the_mirror_s_capacity(plane):
    slowly(lambda: sum(map(running, plane.list("pods", NAMESPACE))) == 4)
    slowly(lambda: available(plane) == [f"{TOTAL_MIB}Mi"])
    (driver,) = slowly(lambda: plane.get("csinodes", guest.NAME)["spec"]["drivers"])
    assert driver["topologyKeys"] == ["lvm.headroom.csi/node"]


def test_a_pod_writes_to_a_mirrored_volume(plane):
    plane.kubectl("apply", "-f-", input=manual.block("kind: Pod").replace("1G", "100Mi"))
    slowly(lambda: running(plane.get("pods", "notes")))
    assert inside(plane, "notes", "echo first >/notes/file; sync; cat /notes/file") == "first"
    assert in_driver(plane, "lvs", "--noheadings", "-o", "segtype,data_copies") == ["raid1", "2"]


def names_in_lvm(plane):
    names = in_driver(plane, "lvs", "--noheadings", "-o", "lv_name")
    return {name for name in names if name.startswith(("vol_", "snap_"))}


def test_an_upgrade_keeps_a_writing_pod_its_snapshot_and_a_create_that_is_under_way(plane, tmp_path):
    def version():
        return in_driver(plane, "headroom", "--version")[-1]

    assert version() != VERSION
    take_snapshot(plane, "older", "notes")
    old = driver_pod(plane)
    writer = "while date +%s >>/notes/log && sync /notes/log; do sleep 1; done; : >/broken"
    inside(plane, "notes", f"({writer}) >&- 2>&- &")
    (tmp_path / "charts").symlink_to(CHART.parent)
    (tmp_path / "values.yaml").write_text("{}")
    probe = {"metadata": {"name": "probe"}, "spec": plane.list("persistentvolumes")[0]["spec"]}
    # The old driver makes the volume, and its provisioner never gets to tell of it.
    with plane.refusing("persistentvolumes", "true", probe):
        plane.create("persistentvolumeclaims", workloads.restore("begun", "100Mi", "older"))
        plane.create("pods", workloads.pod("begun", ["begun"], STOCK))
        made = slowly(lambda: len(names := names_in_lvm(plane)) == 3 and names)
        run("sh", "-ec", manual.command("helm upgrade"), env=plane.environment, cwd=tmp_path)
    plane.start_snapshot_controller()
    slowly(lambda: driver_pod(plane) not in (old, None))
    slowly(lambda: [running(each) for each in plane.list("pods", NAMESPACE)] == [True] * 4)
    # The old pods lost their rights before they ended.
    plane.forget_requests()
    assert version() == VERSION
    times = [
        int(each) for each in inside(plane, "notes", "[ ! -e /broken ]; cat /notes/log; date +%s").split()
    ]
    pause = max(later - earlier for earlier, later in itertools.pairwise(times))
    print(f"{len(times) - 1} writes in {times[-1] - times[0]} s, at most {pause} s apart")
    # The node has one processor, which the upgrade keeps busy.
    assert pause < (times[-1] - times[0]) / 2
    assert plane.get("pods", "notes")["status"]["containerStatuses"][0]["restartCount"] == 0

    slowly(lambda: running(plane.get("pods", "begun")))
    assert inside(plane, "begun", "cat /begun/file") == "first"
    assert names_in_lvm(plane) == made
    plane.kubectl("delete", "--wait=false", "pod/begun", "pvc/begun", "volumesnapshot/older")
    slowly(lambda: available(plane) == [f"{TOTAL_MIB - 100}Mi"])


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
    grow(plane, "notes", "1Ti")
    slowly(lambda: "Lower the request to at most" in plane.kubectl("describe", "pvc/notes"))
    start(plane, "beside", "notes")
    plane.delete("pods", "beside")
    grow(plane, "notes", "200Mi")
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
    assert not plane.forbidden()


def later_values():
    """The manual's, for blank disks and for encryption. One install serves all the tests below."""
    text = manual.block("for blank disks").replace(
        "/dev/disk/by-id/nvme-SAMSUNG_MZQL2*", "/dev/mapper/blank*"
    )
    blank = YAML(typ="safe").load(text.replace("data", "fresh"))
    values = YAML(typ="safe").load(manual.block("values.yaml, with encryption").replace("safe", "locked"))
    values["classes"]["locked"]["share"] = "40%"
    values["classes"] |= blank["classes"] | {"default": {"share": "60%"}}
    values["storageClasses"]["held"] = values["storageClasses"]["per-claim"] | {
        "writeBPS": str(RECORD_BYTES),
        "rootMode": "0750",
    }
    scheduler = {"enabled": LATER_SCHEDULER != STOCK}
    return blank | values | {"volumeGroup": "data", "host": VALUES["host"], "scheduler": scheduler}


def test_an_uninstall_leaves_the_data_for_the_next_install(plane):
    plane.delete("pods", "notes", gracePeriodSeconds=1)
    slowly(lambda: not plane.list("pods"))
    plane.helm("uninstall", "headroom")
    slowly(lambda: not plane.list("pods", NAMESPACE))
    assert plane.get("persistentvolumeclaims", "notes")["status"]["phase"] == "Bound"
    plane.install(later_values())
    start(plane, "later", "notes", scheduler=STOCK)
    assert inside(plane, "later", "cat /notes/file") == "second"


def test_the_released_driver_s_volume_is_deleted(plane):
    plane.delete("pods", "later")
    plane.kubectl("delete", "volumesnapshots,persistentvolumeclaims", "--all")
    # The adopted one is retained.
    slowly(lambda: in_driver(plane, "lvs", "--noheadings", "-o", "lv_size", "data") == ["16.00m"])


def test_the_adopted_volume_is_deleted_once_its_policy_says_so(plane):
    names = [each["metadata"]["name"] for each in plane.list("persistentvolumes")]
    (name,) = [each for each in names if each.startswith("adopted-")]
    plane.patch("persistentvolumes", name, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}})
    slowly(lambda: not in_driver(plane, "lvs", "--noheadings", "-o", "lv_size", "data"))


def test_the_manual_s_claim_of_1g_is_snapshotted_and_restored(plane):
    plane.kubectl("apply", "-f-", input=manual.block("kind: Pod"))
    slowly(lambda: running(plane.get("pods", "notes")))
    inside(plane, "notes", "echo monday >/notes/file; sync")
    take_and_restore(plane, "1G")
    start(plane, "restored", "restored", scheduler=LATER_SCHEDULER)
    assert inside(plane, "restored", "cat /restored/file") == "monday"
    plane.delete("pods", gracePeriodSeconds=1)


def test_one_values_file_takes_blank_disks_to_three_storage_classes(plane):
    names = [f"headroom-{name}" for name in CLASSES]
    slowly(lambda: all(published(plane, name).get(guest.NAME, "0") != "0" for name in names))
    for name in names:
        plane.create("persistentvolumeclaims", workloads.claim(name, "20Mi", name))
    plane.create("pods", workloads.pod("three", names, scheduler=STOCK))
    slowly(lambda: running(plane.get("pods", "three")))
    script = "; ".join(f"echo {name} >/{name}/file; sync; cat /{name}/file" for name in names)
    assert inside(plane, "three", script).split() == names
    rows = json.loads("".join(in_driver(plane, "headroom", "capacity", "--json")))
    assert [row["total"] - row["available"] for row in rows if row["class"] in CLASSES] == [20 * MIB] * 3


def set_secret(plane, name, **keys):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": keys}
    plane.kubectl("apply", "-f-", input=json.dumps(secret))


def volume_of(plane, claim):
    """The name of its logical volume."""
    pv = plane.get("persistentvolumes", plane.get("persistentvolumeclaims", claim)["spec"]["volumeName"])
    return pv["spec"]["csi"]["volumeHandle"].partition(".")[0]


def test_an_encrypted_mirror_is_grown_snapshotted_restored_and_given_a_new_passphrase(plane):
    def holds(device, text):
        return in_driver(plane, "sh", "-c", f"grep -c {text} {device} || :") != ["0"]

    set_secret(plane, "vault", passphrase="the first")
    plane.create("persistentvolumeclaims", workloads.claim("vault", "16Mi", "per-claim"))
    start(plane, "vault", "vault", scheduler=STOCK)
    inside(plane, "vault", "echo for-nobody-else >/vault/file; sync")
    name = volume_of(plane, "vault")
    (opened,) = in_driver(plane, "sh", "-c", f"ls /dev/mapper/headroom.crypt-{name}")
    assert holds(opened, "for-nobody-else")
    assert not any(holds(f"/dev/mapper/data-{name}_rimage_{leg}", "for-nobody-else") for leg in (0, 1))

    grow(plane, "vault", "32Mi")
    slowly(lambda: int(inside(plane, "vault", "df -Pk /vault").split()[-5]) * 1024 > 20 * MIB)
    plane.create("volumesnapshots", workloads.snapshot("vault", "vault"))
    slowly(lambda: plane.get("volumesnapshots", "vault").get("status", {}).get("readyToUse"))
    set_secret(plane, "copy", passphrase="the second", previousPassphrase="the first")
    plane.create("persistentvolumeclaims", workloads.restore("copy", "32Mi", "vault", "per-claim"))
    start(plane, "copy", "copy", scheduler=STOCK)
    assert inside(plane, "copy", "cat /copy/file") == "for-nobody-else"

    set_secret(plane, "vault", passphrase="the third", previousPassphrase="the first")
    plane.delete("pods", "vault")
    slowly(lambda: name not in " ".join(in_driver(plane, "dmsetup", "ls", "--target=crypt")))
    start(plane, "after", "vault", scheduler=STOCK)
    assert inside(plane, "after", "cat /vault/file") == "for-nobody-else"
    opens = "echo the {} | cryptsetup open --test-passphrase /dev/data/" + name + " && echo yes || echo no"
    assert in_driver(plane, "sh", "-c", f"{opens.format('first')}; {opens.format('third')}") == ["no", "yes"]
    assert "the first" not in plane.kubectl("--namespace", NAMESPACE, "logs", driver_pod(plane))
    plane.delete("pods", "after")
    plane.delete("pods", "copy")


@pytest.fixture(scope="module")
def scribe(plane):
    """It writes to an encrypted mirror, whose ceiling is one record a second."""
    set_secret(plane, "scribe", passphrase="its own")
    plane.create("persistentvolumeclaims", workloads.claim("scribe", "128Mi", "held"))
    scribe = Scribe(plane, "scribe")
    slowly(lambda: running(plane.get("pods", "scribe")))
    return scribe


def assert_held(plane, scribe):
    device = f"/dev/mapper/headroom.crypt-{volume_of(plane, scribe.name)}"
    number, *rules = on_host(
        f"stat -Lc %Hr:%Lr {device}; cat /sys/fs/cgroup/kubepods.slice/io.max"
    ).splitlines()
    assert rules == [f"{number} rbps=max wbps={RECORD_BYTES} riops=max wiops=max"]
    # A busy machine can only make this longer.
    assert scribe.seconds_for(4) > 3


def legs_of(plane, claim):
    """As the kernel has them: `A` for each that is in sync, and `D` for one that has dropped out."""
    return on_host(f"dmsetup status data-{volume_of(plane, claim)}").split()[5]


def assert_nothing_is_assembled():
    """The kubelet has a loop device on each raw volume, and the driver has taken its size away."""
    slowly(lambda: on_host("cat /sys/block/loop*/loop/../size").split() == ["0"] * len(NESTED))
    assert on_host("vgs --noheadings --options=vg_name").split() == ["data", "fresh"]
    assert not on_host("ls -d /sys/block/md*/slaves/* /dev/mapper/in_* 2>/dev/null || :")


def test_a_pod_is_held_to_its_ceiling_and_its_neighbour_is_not(plane, scribe):
    assert inside(plane, "scribe", "stat -c %a /scribe") == "750"
    assert_held(plane, scribe)
    # At that ceiling this would take half an hour.
    same = "timeout 400 dd if=/dev/zero of=/headroom-scratch/large bs=64k count=200 oflag=direct"
    inside(plane, "three", "; ".join([same] * 10))


def test_the_host_assembles_nothing_that_a_tenant_keeps_in_a_raw_volume(plane):
    pod = workloads.pod("tenant", NESTED, scheduler=STOCK)
    (container,) = pod["spec"]["containers"]
    container["volumeDevices"] = [{"name": name, "devicePath": f"/dev/{name}"} for name in NESTED]
    del container["volumeMounts"]
    for name, of in zip(NESTED, ("headroom-scratch", "headroom-dev"), strict=True):
        plane.create("persistentvolumeclaims", workloads.claim(name, "4Mi", of, volumeMode="Block"))
    plane.create("pods", pod)
    on_host("tests/lab/nested.sh /run/nested")
    slowly(lambda: running(plane.get("pods", "tenant")))
    for name in NESTED:
        write = f"base64 -d | gunzip | dd of=/dev/{name} bs=64k conv=fsync"
        image = on_host(f"gzip </run/nested/{name} | base64")
        plane.kubectl("exec", "--stdin", "tenant", "--", "sh", "-ec", write, input=image)
    on_host("udevadm trigger --settle --action=add --subsystem-match=block")
    assert_nothing_is_assembled()


def test_the_pod_writes_on_while_a_disk_is_pulled_and_returns_under_another_name(plane, scribe):
    slowly(lambda: legs_of(plane, "scribe") == "AA")
    name = on_host("readlink /dev/disk/by-id/scsi-one")
    on_host("tests/lab/scsi.sh pull one")
    slowly(lambda: "D" in legs_of(plane, "scribe"))
    assert_held(plane, scribe)
    on_host("tests/lab/scsi.sh plug one")
    assert on_host("readlink /dev/disk/by-id/scsi-one") != name
    slowly(lambda: legs_of(plane, "scribe") == "AA")
    slowly(lambda: in_driver(plane, "sh", "-c", "headroom check >/dev/null; echo $?") == ["0"])
    assert_held(plane, scribe)


def test_systemd_leaves_the_ceiling_and_the_mounts_alone_when_it_reloads(plane, scribe):
    mounts = (
        f"findmnt --source /dev/mapper/headroom.crypt-{volume_of(plane, 'scribe')} --noheadings -o target"
    )
    before = on_host(mounts).splitlines()
    on_host("systemctl daemon-reload; udevadm trigger --settle --subsystem-match=block")
    assert_held(plane, scribe)
    assert on_host(mounts).splitlines() == before
    assert len(before) == 2
    assert scribe.restarts == 0
    scribe.check()


def test_after_a_reboot_nothing_is_lost_or_assembled_and_the_ceiling_holds(plane, scribe):
    """The guest's /etc begins anew, so the udev rule is gone until the driver's pod has run."""

    def is_back(name):
        pod = plane.get("pods", name)
        return running(pod) and pod["status"]["containerStatuses"][0]["restartCount"]

    contents = "md5sum /dev/array /dev/group"
    before, last = inside(plane, "tenant", contents), max(scribe.synced())
    guest.reboot(plane)
    slowly(lambda: all(map(is_back, ("scribe", "three", "tenant"))))
    assert_held(plane, scribe)
    assert min(scribe.synced()) > last
    scribe.check()
    assert inside(plane, "three", "cat /headroom-*/file").split() == [f"headroom-{name}" for name in CLASSES]
    assert inside(plane, "tenant", contents) == before
    assert_nothing_is_assembled()
    assert not re.findall(r".*(?:in_array|in_volume|md\d).*", on_host("journalctl --output=cat"))
    assert "lvm-activate-data.service" in on_host("journalctl --output=cat --identifier=systemd")
    slowly(lambda: legs_of(plane, "scribe") == "AA")

    # The disk that was away now stands alone.
    on_host("tests/lab/scsi.sh pull two")
    scribe.check()
