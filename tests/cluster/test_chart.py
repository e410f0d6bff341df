"""What Helm makes of the values, with no cluster. The manual's examples are among them."""

import json
import re
import shlex
import subprocess

import pytest
from ruamel.yaml import YAML

from csi_driver import VERSION, config
from tests import manual
from tests.cluster.plane import CHART, run
from tests.pools import MIRROR, THIN

LINEAR = {"volumeGroup": "data", "layout": {"type": "linear"}}
SNAPSHOT_API = "--api-versions=snapshot.storage.k8s.io/v1"


def template(values, *options):
    command = ["helm", "template", "headroom", CHART, "--namespace=storage", "--values=-", *options]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values, *options):
    done = template(values, *options)
    assert done.returncode == 0, done.stderr
    documents = filter(None, YAML(typ="safe").load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def node_pod(objects):
    return objects["DaemonSet", "headroom-node"]["spec"]["template"]


def config_of(objects, directory):
    file = directory / "config"
    file.write_text(objects["ConfigMap", "headroom"]["data"]["headroom.json"])
    return config.load(file)


def test_the_chart_is_clean_and_of_this_version():
    run("helm", "lint", "--strict", CHART)
    run("helm", "lint", "--strict", CHART, "--set=volumeGroup=data,scheduler.enabled=true")
    chart = YAML(typ="safe").load(CHART / "Chart.yaml")
    assert chart["version"] == chart["appVersion"] == VERSION


def test_a_volume_group_s_name_is_enough(tmp_path):
    objects = render({"volumeGroup": "data"})
    assert config_of(objects, tmp_path).classes == {"default": config.StorageClass("data", config.Linear())}
    assert objects["StorageClass", "headroom"]["volumeBindingMode"] == "WaitForFirstConsumer"
    assert not re.search(
        "CustomResource|Webhook|Snapshot|scheduler|Monitor|Rule|dashboard", str(list(objects))
    )
    assert "metrics" not in str(node_pod(objects))


@pytest.mark.parametrize(
    ("enabled", "options", "expected"),
    [("auto", [], False), ("auto", [SNAPSHOT_API], True), (False, [SNAPSHOT_API], False), (True, [], True)],
)
def test_snapshots_follow_the_crds(enabled, options, expected):
    objects = render({"volumeGroup": "data", "snapshots": {"enabled": enabled}}, *options)
    assert (("VolumeSnapshotClass", "headroom") in objects) == expected
    assert ("snapshotter" in [each["name"] for each in node_pod(objects)["spec"]["containers"]]) == expected


def test_every_setting_of_a_class_reaches_the_driver(tmp_path):
    schema = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    assert set(schema["class"]["properties"]) == set(config.StorageClass.__struct_encode_fields__)
    in_chart = {
        each["if"]["properties"]["type"]["const"]: set(each["then"]["properties"]) - {"type"}
        for each in schema["layout"]["allOf"]
    }
    assert in_chart == {
        name: set(kind.__struct_encode_fields__) for name, kind in config.LAYOUT_TYPES.items()
    }
    # Helm holds numbers as floats.
    given = LINEAR | {"maxVolumes": 1_000_000, "quota": 1 << 50, "spare": "1.5Gi"}
    found = config_of(render({"classes": {"big": given}}), tmp_path).classes["big"]
    assert (found.max_volumes, found.quota, found.spare) == (1_000_000, 1 << 50, 3 << 29)


def test_the_readme_s_command_makes_a_group_and_keeps_its_record(tmp_path):
    words = shlex.split(manual.command("helm install", "volumeGroups").replace("\\\n", ""))
    objects = render({}, *words[words.index("--set") :])
    assert config_of(objects, tmp_path).volume_groups["data"].disks == ("/dev/sdb", "/dev/sdc")
    assert "/var/lib/headroom" in str(node_pod(objects)["spec"]["volumes"])
    assert "/var/lib/headroom" not in str(render({"volumeGroup": "data"}))


def test_shares_that_come_to_exactly_all_are_accepted(tmp_path):
    classes = {
        name: LINEAR | {"share": share}
        for name, share in zip("abc", ("33.3%", "33.4 %", "33.3%"), strict=True)
    }
    assert len(config_of(render({"classes": classes}), tmp_path).classes) == 3


def test_storage_classes_can_be_changed_added_and_left_out():
    hints = '+diskTag=a:b#c "{{ x }}'
    objects = render(
        {
            "classes": {"Fast_1": LINEAR, "slow": LINEAR},
            "storageClasses": {
                "headroom-fast-1": {"default": True, "reclaimPolicy": "Retain"},
                "headroom-slow": {"enabled": False},
                "db": {"class": "slow", "fsType": "xfs", "hints": hints, "infoFile": True},
            },
        }
    )
    classes = {name: each for (kind, name), each in objects.items() if kind == "StorageClass"}
    assert set(classes) == {"headroom-fast-1", "db"}
    assert classes["headroom-fast-1"]["reclaimPolicy"] == "Retain"
    assert "is-default-class" in str(classes["headroom-fast-1"]["metadata"]["annotations"])
    parameters = {"class": "slow", "csi.storage.k8s.io/fstype": "xfs", "hints": hints, "infoFile": "true"}
    assert classes["db"]["parameters"] == parameters


def test_the_kubelet_s_directory_is_changed_everywhere():
    text = str(render({"volumeGroup": "data", "host": {"kubeletDir": "/srv/k0s/"}}))
    assert "/var/lib/kubelet" not in text
    assert "/srv/k0s/plugins/lvm.headroom.csi/csi.sock" in text


def test_numbers_and_sizes_as_people_type_them(tmp_path):
    given = LINEAR | {"maxVolumes": "64", "spare": "10 GiB", "layout": {"type": "raid1", "copies": "2"}}
    found = config_of(render({"classes": {"a": given}}), tmp_path).classes["a"]
    assert (found.max_volumes, found.spare, found.layout.copies) == (64, 10 << 30, 2)


def test_the_udev_rule_is_installed_only_if_asked_for():
    assert "udev-rule" not in str(render({"volumeGroup": "data"}))
    pod = node_pod(render({"volumeGroup": "data", "host": {"udevRulesDir": "/etc/udev/rules.d"}}))["spec"]
    (installer,) = pod["initContainers"]
    paths = {each["name"]: each.get("hostPath", {}).get("path") for each in pod["volumes"]}
    mounts = {each["mountPath"]: paths[each["name"]] for each in installer["volumeMounts"]}
    assert installer["args"] == ["udev-rule", "--install=/rules"]
    assert mounts == {"/rules": "/etc/udev/rules.d", "/run/udev": "/run/udev"}


def test_every_container_has_requests_and_only_the_driver_has_privileges():
    objects = render({"volumeGroup": "data", "scheduler": {"enabled": True}}, SNAPSHOT_API)
    pods = [
        each["spec"]["template"] for (kind, _), each in objects.items() if kind in ("DaemonSet", "Deployment")
    ]
    containers = [container for pod in pods for container in pod["spec"]["containers"]]
    assert len(containers) == 9
    assert all(set(each["resources"]["requests"]) == {"cpu", "memory"} for each in containers)
    assert [each["name"] for each in containers if each["securityContext"].get("privileged")] == ["driver"]
    assert not re.search(r"hostNetwork|hostPort|hostPID|secrets|'\*'", str(objects))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, "--set volumeGroup=NAME"),
        ({"volumegroup": "data"}, "volumegroup"),
        ({"volumeGroup": "two words"}, "volumeGroup"),
        ({"classes": {"a": {"volumeGroup": "data"}}}, "classes.a needs a volumeGroup and a layout"),
        ({"classes": {"a": LINEAR | {"maxVolume": 3}}}, "maxVolume"),
        ({"classes": {"a": LINEAR | {"spare": "10GB"}}}, "spare"),
        ({"classes": {"a": LINEAR | {"layout": {"type": "raid1"}}}}, "copies"),
        ({"classes": {"a": LINEAR | {"layout": {"type": "linear", "stripes": 2}}}}, "stripes"),
        ({"classes": {"a_b": LINEAR, "a-b": LINEAR}}, "would both have the StorageClass headroom-a-b"),
        ({"classes": {"a": LINEAR | {"share": 50}}}, "share"),
        ({"classes": {"a": LINEAR | {"share": "0%"}}}, "classes.a.share must be above 0%"),
        ({"classes": {"a": LINEAR | {"share": "60%"}, "b": LINEAR | {"share": "40.5%"}}}, "add up to 100.5%"),
        (
            {"classes": {"a": LINEAR | {"share": "9%", "layout": THIN | {"size": "1Gi"}}}},
            "exclude each other",
        ),
        ({"classes": {"a": LINEAR | {"layout": THIN | {"backing": MIRROR}}}}, "needs a share or a size"),
        ({"classes": {"a": LINEAR | {"share": "9%", "layout": THIN | {"backing": THIN}}}}, "backing"),
        (
            {"classes": {"a": LINEAR | {"share": "9%", "layout": THIN}, "b": LINEAR | {"layout": THIN}}},
            "classes.b.layout.pool is made of the share of class a",
        ),
        ({"classes": {"a": LINEAR | {"trimEvery": "weekly"}}}, "trimEvery"),
        ({"volumeGroup": "data", "volumeGroups": {"data": {"disks": ["sdb"]}}}, "disks"),
        ({"volumeGroup": "data", "volumeGroups": {"date": {}}}, "volumeGroups.date: no class has it"),
        ({"volumeGroup": "data", "defaultClass": "other"}, "there is no class"),
        (
            {"volumeGroup": "data", "storageClasses": {"db": {}}},
            "storageClasses.db.class must be one of default",
        ),
        ({"volumeGroup": "data", "host": {"kubeletDir": "kubelet"}}, "kubeletDir"),
        ({"volumeGroup": "data", "scheduler": {"strategy": "tight"}}, "pack"),
        ({"volumeGroup": "data", "node": {"location": "rack 7"}}, "location"),
        ({"volumeGroup": "data", "metrics": {"alerts": {"enabled": True}}}, "need metrics.enabled"),
    ],
)
def test_bad_values_are_refused_by_name(values, words):
    done = template(values)
    assert done.returncode != 0
    assert words in done.stderr


def test_the_manual_s_values_work(tmp_path):
    examples = manual.blocks("yaml\n# values.yaml")
    assert examples
    for example in examples:
        assert config_of(render(YAML(typ="safe").load(example)), tmp_path).classes
