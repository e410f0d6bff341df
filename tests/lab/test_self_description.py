"""What the driver says about itself: the info document, the manifest, metrics and the log."""

import json
import urllib.request

import jsonschema
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.commands import as_json
from tests.lab.disks import run
from tests.lab.driver import Code, eventually, refused
from tests.lab.machine import ROOT
from tests.lab.rig import class_on, device_of, noise, write
from tests.lab.test_host import settings_of
from tests.pools import EXTENT, MIRROR, THIN

CLAIM = {"csi.storage.k8s.io/pvc/name": "data-0", "csi.storage.k8s.io/pvc/namespace": "shop"}


def test_the_info_document_and_its_file(rig):
    group, driver = rig.serve(10, 10, layout=MIRROR)
    volume = driver.create("v", EXTENT, parameters={"infoFile": "true", "hints": "group=db"} | CLAIM)
    id_, info = volume.volume_id, json.loads(volume.volume_context["info"])
    jsonschema.validate(info, json.loads((ROOT / "docs/schemas/info.json").read_text()))
    paths = sorted(disk.path for disk in group.disks)
    assert (info["disks"], sorted(info["layout"]["legs"])) == (paths, [[path] for path in paths])
    assert (info["claim"], info["hints"]) == ({"namespace": "shop", "name": "data-0"}, ["group=db"])

    file = driver.attach(id_) / ".headroom.json"
    assert json.loads(file.read_text()) == info == as_json(driver, "explain", "shop/data-0")
    # A tenant may put anything there.
    victim = rig.directory / "victim"
    victim.write_text("the host's")
    file.unlink()
    for name in (file.name, f"{file.name}.new"):
        file.with_name(name).symlink_to(victim)
    driver.expand(id_, 2 * EXTENT)
    assert json.loads(file.read_text())["volume"]["sizeBytes"] == 2 * EXTENT
    assert victim.read_text() == "the host's"
    file.unlink()
    file.mkdir()
    write(file / "theirs", b"kept")
    driver.detach(id_)
    assert (driver.attach(id_) / file.name / "theirs").read_bytes() == b"kept"

    assert not (driver.attach(driver.create("plain", EXTENT).volume_id) / file.name).exists()
    with refused(Code.INVALID_ARGUMENT, "infoFile"):
        driver.create("w", EXTENT, parameters={"infoFile": "yes"})


def test_the_manifest_is_true_of_the_node(rig):
    def manifest(environment):
        driver = rig.driver({"main": class_on(rig.group(2))}, environment=environment)
        said = driver.call("GetPluginInfo").manifest
        return set(said["layouts"].split()), set(said["features"].split())

    layouts, features = manifest({})
    assert layouts == {"linear", "striped", "raid1", "raid10", "raid5", "raid6", "thin"}
    assert features >= {"total-capacity", "hints", "ext4", "xfs", "btrfs", "thick-copies"}

    tools = rig.directory / "tools"
    run("cp", "-as", "/usr/sbin", tools)
    for name in ("mkfs.xfs", "thin_check"):
        (tools / name).unlink()
    assert manifest({"PATH": f"{tools}:/usr/bin"}) == (layouts - {"thin"}, features - {"xfs", "thin-copies"})
    assert manifest(settings_of(rig, "global { activation=0 }")) == (
        {"linear", "striped"},
        {"total-capacity", "hints"},
    )


def test_metrics_and_a_log_in_json(rig):
    run("ip", "link", "set", "lo", "up")
    group, pooled = rig.group(20, 20), rig.group(9)
    classes = {"main": class_on(group, MIRROR), "thin": class_on(pooled, THIN | {"size": "16Mi"})}
    driver = rig.driver(classes, options=["--metrics-address", "127.0.0.1:9808", "--log-format", "json"])

    def value(name, **labels):
        with urllib.request.urlopen("http://127.0.0.1:9808/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = (sample for family in families for sample in family.samples)
        (found,) = (
            s.value for s in samples if s.name == f"headroom_{name}" and labels.items() <= s.labels.items()
        )
        return found

    id_ = driver.create('a "name"\nof two lines', 2 * EXTENT, parameters=CLAIM).volume_id
    write(device_of(pooled, driver.create("t", EXTENT, "block", of="thin").volume_id), noise(EXTENT))
    with refused(Code.RESOURCE_EXHAUSTED):
        driver.create("large", 99 * EXTENT)
    main = {"class": "main"}
    assert (value("class_total_bytes", **main), value("class_available_bytes", **main)) == driver.figures()
    assert (value("class_volumes", **main), value("class_max_volumes", **main)) == (1, 4)
    assert value("thin_pool_data_ratio") == 0.25
    assert value("calls_total", method="CreateVolume", code="OK") == 2
    assert value("call_seconds_count", method="CreateVolume") == 3
    assert value("volume_abnormal", volume=id_, claim="data-0") == 0

    eventually(lambda: driver.condition(id_).message == "healthy")
    group.disks[0].fail()
    assert (value("volume_abnormal", volume=id_), value("class_available_bytes", **main)) == (1, 0)
    # Its wipe waits for the disk.
    driver.delete(id_)
    assert (value("jobs", kind="wipe"), value("job_remaining_bytes", kind="wipe")) == (1, 2 * EXTENT)

    lines = [json.loads(line) for line in driver.log.splitlines()]
    codes = [line["code"] for line in lines if line.get("method") == "CreateVolume"]
    assert codes == ["OK", "OK", "RESOURCE_EXHAUSTED"]
