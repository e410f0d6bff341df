"""What Helm makes of the values, with no cluster. The manual's examples are among them."""

import json
import re
import shlex

import pytest
from ruamel.yaml import YAML

from csi_driver import VERSION, config
from csi_driver.host import locks, state, udev
from tests import manual
from tests.cluster.charts import LINEAR, SNAPSHOT_API, config_of, node_pod, render, template
from tests.cluster.plane import CHART, run
from tests.pools import MIRROR, THIN


def on_group(**settings):
    return {"volumeGroup": "data", "volumeGroups": {"data": settings}}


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
    containers = objects["Deployment", "headroom-controller"]["spec"]["template"]["spec"]["containers"]
    assert ("snapshotter" in [each["name"] for each in containers]) == expected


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


def test_the_readme_s_command_makes_a_group(tmp_path):
    words = shlex.split(manual.command("helm install", "volumeGroups").replace("\\\n", ""))
    objects = render({}, *words[words.index("--set") :])
    assert config_of(objects, tmp_path).volume_groups["data"].disks == ("/dev/sdb", "/dev/sdc")


def test_every_setting_of_a_group_reaches_the_driver(tmp_path):
    schema = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    assert set(schema["group"]["properties"]) == set(config.GroupSettings.__struct_encode_fields__)
    values = on_group(standby=["/dev/sd[x-z]"], repairAfter="10m", scrubEvery="0.5d", backgroundRate="100Mi")
    assert config_of(render(values), tmp_path).volume_groups == {
        "data": config.GroupSettings(
            standby=("/dev/sd[x-z]",), repair_after=600, scrub_every=43200, background_rate=100 << 20
        )
    }


def test_a_disk_command_in_the_driver_s_pod_needs_no_option():
    pod = node_pod(render({"volumeGroup": "data", "host": {"stateDir": "/srv/state"}}))["spec"]
    driver = pod["containers"][0]
    mounts = host_paths(pod, driver)
    assert mounts["/host/init"] == "/proc/1"
    assert mounts[state.DEFAULT_DIRECTORY] == "/srv/state"
    assert mounts[str(locks.DIRECTORY)] == str(locks.DIRECTORY)
    assert mounts["/lib/modules"] == "/lib/modules"
    assert {"name": "HEADROOM_CONFIG", "value": "/config/headroom.json"} in driver["env"]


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


def test_an_encrypted_class_has_a_secret_and_any_class_its_parameters():
    tuned = {"readIOPS": 5_000_000, "writeBPS": "50Mi", "readBPS": 100_000_000, "mkfsOptions": '-L "a: b"'}
    values = {
        "classes": {"safe": LINEAR | {"encrypted": True}, "plain": LINEAR},
        "storageClasses": {
            "own": {"class": "safe", "secret": {"name": "${pvc.name}", "namespace": "${pvc.namespace}"}},
            "headroom-plain": tuned | {"rootMode": "0770"},
        },
    }
    objects = render(values)
    names = ("headroom-safe", "own", "headroom-plain")
    shared, own, plain = (objects["StorageClass", name]["parameters"] for name in names)
    keys = [f"csi.storage.k8s.io/node-stage-secret-{each}" for each in ("name", "namespace")]
    assert [shared[key] for key in keys] == ["headroom-safe", "storage"]
    assert [own[key] for key in keys] == ["${pvc.name}", "${pvc.namespace}"]
    assert plain == {"class": "plain", "rootMode": "0770"} | {key: str(each) for key, each in tuned.items()}


def test_the_kubelet_s_directory_is_changed_everywhere():
    text = str(render({"volumeGroup": "data", "host": {"kubeletDir": "/srv/k0s/"}}))
    assert "/var/lib/kubelet" not in text
    assert "/srv/k0s/plugins/lvm.headroom.csi/csi.sock" in text


def test_numbers_and_sizes_as_people_type_them(tmp_path):
    given = LINEAR | {"maxVolumes": "64", "spare": "10 GiB", "layout": {"type": "raid1", "copies": "2"}}
    found = config_of(render({"classes": {"a": given}}), tmp_path).classes["a"]
    assert (found.max_volumes, found.spare, found.layout.copies) == (64, 10 << 30, 2)


def host_paths(pod, container):
    paths = {each["name"]: each.get("hostPath", {}).get("path") for each in pod["volumes"]}
    return {each["mountPath"]: paths[each["name"]] for each in container["volumeMounts"]}


def test_the_udev_rule_is_installed_unless_that_is_turned_off():
    def installer(**host):
        pod = node_pod(render({"volumeGroup": "data", "host": host}))["spec"]
        (container,) = pod["initContainers"]
        return container["args"], host_paths(pod, container)

    assert installer() == (
        ["udev-rule", "--install=/rules", "--also=/host/etc/udev/rules.d"],
        {"/rules": "/run/udev/rules.d", "/sys": "/sys", "/host/etc": "/etc", "/run/udev": "/run/udev"},
    )
    assert installer(udevRulesDir="/etc/udev/rules.d") == (
        ["udev-rule", "--install=/rules"],
        {"/rules": "/etc/udev/rules.d", "/sys": "/sys", "/run/udev": "/run/udev"},
    )
    assert "udev-rule" not in str(render({"volumeGroup": "data", "host": {"udevRule": False}}))


@pytest.mark.parametrize(("bind", "kept"), [("--bind", True), ("--ro-bind", False)])
def test_the_udev_rule_is_installed_whether_or_not_etc_can_be_written(bind, kept, tmp_path):
    etc, rules = tmp_path / "etc", tmp_path / "rules"
    (etc / "udev").mkdir(parents=True)
    rules.mkdir()
    # This machine's own devices get no event.
    sandbox = ("bwrap", "--dev-bind", "/", "/", "--tmpfs", "/sys", bind, etc, etc)
    run(*sandbox, "headroom", "udev-rule", f"--install={rules}", f"--also={etc}/udev/rules.d")
    assert (rules / udev.RULE_NAME).read_bytes() == udev.rule()
    assert (etc / "udev/rules.d" / udev.RULE_NAME).exists() == kept


def test_every_container_has_requests_and_only_the_driver_has_privileges():
    objects = render({"volumeGroup": "data", "scheduler": {"enabled": True}}, SNAPSHOT_API)
    pods = [
        each["spec"]["template"] for (kind, _), each in objects.items() if kind in ("DaemonSet", "Deployment")
    ]
    containers = [container for pod in pods for container in pod["spec"]["containers"]]
    assert len(containers) == 10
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
        (on_group(disks=["sdb"]), "disks"),
        (on_group(disks=[{"match": "/dev/sdb"}]), "tag"),
        (on_group(ephemeral=True), "volumeGroups.data.ephemeral needs disks"),
        (on_group(standby=[{"match": "/dev/sdb", "tag": "a"}]), "standby"),
        (on_group(standby=["sdb"]), "standby"),
        (on_group(standby="/dev/sdb"), "standby"),
        (on_group(scrubEvery="0d"), "volumeGroups.data.scrubEvery is less than a second"),
        (on_group(backgroundRate=100), "volumeGroups.data.backgroundRate is in bytes a second"),
        ({"volumeGroup": "data", "volumeGroups": {"date": {}}}, "volumeGroups.date: no class has it"),
        ({"volumeGroup": "data", "storageClasses": {"headroom": {"secret": {"name": "a"}}}}, "not encrypted"),
        # YAML reads 0770 as a number.
        ({"volumeGroup": "data", "storageClasses": {"headroom": {"rootMode": 504}}}, "rootMode"),
        ({"volumeGroup": "data", "storageClasses": {"headroom": {"writeBPS": 100}}}, "writeBPS"),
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
