"""`capacity`, `volumes`, `explain` and `check`."""

import json
import re
from datetime import datetime

import pytest

from tests.lab.commands import as_json, headroom
from tests.lab.disks import run
from tests.lab.driver import eventually
from tests.lab.rig import class_on
from tests.lab.shims import Gate, shim
from tests.lab.test_self_description import CLAIM
from tests.pools import EXTENT, GIB, MIB, MIRROR, THIN, striped


def test_capacity_is_the_same_with_or_without_the_driver(rig):
    group, pooled = rig.group(30, 12, 20), rig.group(12)
    classes = {
        "safe": class_on(group, MIRROR),
        "thin": class_on(pooled, THIN | {"size": "20Mi"}),
        "absent": class_on(rig.group(1, create=False)),
    }
    driver = rig.driver(classes, start=False)
    sequences = group.sequence(), pooled.sequence()
    before = as_json(driver, "capacity")
    assert "yet to create" in before[1]["note"]
    assert (group.sequence(), pooled.sequence()) == sequences
    assert driver.start().figures("safe") == (before[0]["total"], before[0]["available"])
    for name in ("safe", "thin"):
        driver.create(name, EXTENT, of=name)

    def figures(*options):
        return [
            (r["class"], r["total"], r["available"], r["volumes"])
            for r in as_json(driver, "capacity", *options)
        ]

    expected = [(name, *driver.figures(name), int(name != "absent")) for name in classes]
    assert figures() == figures("--endpoint", driver.endpoint) == expected
    driver.stop()
    assert figures() == expected
    assert "absent: volume group" in headroom(driver, "capacity").stdout
    assert "no answer" in headroom(driver, "capacity", "--endpoint", driver.endpoint, status=1).stderr


def test_why_a_mirror_on_100_and_10_gib_offers_10(rig):
    group = rig.group(100 * GIB // EXTENT, 10 * GIB // EXTENT)
    driver = rig.driver({"safe": class_on(group, MIRROR)})
    drawing = run("headroom", "explain", "safe", "--add-disk", "100Gi", "--config", driver.config)
    assert re.search(r"- stranded +90.00 GiB", drawing)
    assert "the smallest sets the total" in drawing
    foreseen = as_json(driver, "explain", "--add-disk", 100 * GIB + MIB)
    assert foreseen["parts"]["stranded"] == 90 * GIB
    assert foreseen["total"] == driver.figures()[0]
    group.add_disk(100 * GIB // EXTENT)
    assert foreseen["withAddedDisks"]["total"] == driver.figures()[0] > 99 * GIB


def test_explain_accounts_for_every_byte(rig):
    group = rig.group(40, 30, 25, 20)
    group.add_foreign("theirs", 3)
    classes = {
        "safe": class_on(group, MIRROR, spare="8Mi", quota="120Mi"),
        "plain": class_on(group),
        "thin": class_on(group, THIN | {"size": "20Mi", "overprovision": 2.5}),
    }
    driver = rig.driver(classes)
    for name in classes:
        driver.create(name, 2 * EXTENT, of=name)
    for name in classes:
        said = as_json(driver, "explain", name)
        assert (said["total"], said["parts"]["available"]) == driver.figures(name)
        assert (sum(said["parts"].values()), said["parts"]["used"]) == (said["raw"], 2 * EXTENT)
        disks = [disk for leg in said["legs"] for disk in leg["disks"]]
        if name != "thin":
            assert said["raw"] == sum(disk.size_bytes for disk in group.disks)
            # The pool, its metadata and the spare for that count too.
            assert said["parts"]["foreign"] == sum(disk["foreign"] for disk in disks) == (3 + 5 + 2) * EXTENT
        assert "= available" in headroom(driver, "explain", name, "--add-disk", "1Gi").stdout
    assert "safe, plain, thin" in headroom(driver, "explain", "nothing", status=1).stderr
    assert "unit" in headroom(driver, "explain", "safe", "--add-disk", "100", status=1).stderr


def test_volumes_shows_orphans_progress_and_health(rig):
    group, gate = rig.group(30, 30), Gate(rig)
    environment = shim(rig, dmsetup=f'if [ "$1" = status ]; then {gate.script}; fi')
    driver = rig.driver({"main": class_on(group, MIRROR)}, environment=environment)
    bound = driver.create("bound", EXTENT, parameters=CLAIM).volume_id
    orphan = driver.create("orphan", EXTENT, parameters=dict.fromkeys(CLAIM, "[red]\x1b[2J")).volume_id
    gate.close()
    snapshot = driver.snapshot("s", bound, wait=False).snapshot_id
    eventually(gate.reached)
    source = {"driver": "lvm.headroom.csi", "volumeHandle": bound}
    pvs = json.dumps({"kind": "List", "items": [{"kind": "PersistentVolume", "spec": {"csi": source}}]})
    sequence = group.sequence()
    rows = {row["id"]: row for row in as_json(driver, "volumes", "--pvs", "-", stdin=pvs)}
    assert {id_: row["orphan"] for id_, row in rows.items()} == {bound: False, orphan: True, snapshot: None}
    assert (rows[bound]["claim"], rows[snapshot]["progress"]["of"]) == ("data-0", "copy")
    assert {disk["path"] for disk in rows[bound]["disks"]} == {disk.path for disk in group.disks}
    table = headroom(driver, "volumes", "--pvs", "-", stdin=pvs).stdout
    (line,) = (line for line in table.splitlines() if "ORPHAN" in line)
    assert (line.split()[0], line.split()[1]) == (orphan, "[red]\\x1b[2J/[red]\\x1b[2J")
    assert group.sequence() == sequence

    gate.open()
    driver.snapshot("s", bound)
    group.disks[0].fail()
    driver.delete(orphan)
    rows = {row["id"]: row for row in as_json(driver, "volumes")}
    assert (rows[bound]["abnormal"], rows[orphan]["progress"]) == (True, {"of": "wipe", "percent": 0})


def test_volumes_and_snapshots_are_shown_with_their_claims(rig):
    def facts(name):
        title, _, *lines = headroom(driver, "explain", name).stdout.splitlines()
        return title, dict(re.split("  +", line.strip(), maxsplit=1) for line in lines)

    group = rig.group(12, 12)
    driver = rig.driver({"main": class_on(group, MIRROR), "wide": class_on(group, striped("striped", 2))})
    ceilings = {"writeIOPS": "200", "readBPS": "10Mi"}
    mirror = driver.create("m", EXTENT, "block", parameters=CLAIM | ceilings).volume_id
    other = dict.fromkeys(CLAIM, "logs") | {"class": "wide"}
    lost = driver.create("s", 2 * EXTENT, "block", parameters=other).volume_id
    taken = driver.snapshot("monday", lost)
    snapshot = taken.snapshot_id

    table = headroom(driver, "volumes").stdout
    assert re.search(rf"^{snapshot} +monday +{lost} \(logs/logs\) +\d+[sm] +wide ", table, re.MULTILINE)
    assert "USED" not in table
    (row,) = (each for each in as_json(driver, "volumes") if each["id"] == snapshot)
    assert (row["source"], row["sourceClaim"], row["used"]) == (lost, "logs/logs", None)
    assert datetime.fromisoformat(row["taken"]).timestamp() == taken.creation_time.seconds
    title, said = facts(snapshot)
    assert (title, said["source"]) == (f"Snapshot {snapshot} (of logs/logs)", f"{lost} (logs/logs)")
    title, said = facts("data-0")
    assert title == f"Volume {mirror} (shop/data-0)"
    assert said["ceilings"] == "writeIOPS 200, readBPS 10.00 MiB"
    assert {said["leg 1"], said["leg 2"]} == {disk.path for disk in group.disks}

    group.disks[0].fail()
    _, said = facts(mirror)
    assert said["health"].startswith("degraded")
    assert "headroom replace missing" in said["what to do"]
    plan = headroom(driver, "forget", "missing", status=1).stdout
    assert f"{lost} (logs/logs): it has no copy left. To remove it, add --lose {lost}" in plan
    assert f"{snapshot} (of logs/logs): " in plan
    left = as_json(driver, "forget", "missing", status=1)["left"]
    assert {each["name"]: each["claim"] for each in left} == dict.fromkeys((lost, snapshot), "logs/logs")


@pytest.mark.everywhere
def test_check_says_what_to_do(rig):
    def problems(status):
        findings = as_json(driver, "check", status=status)
        assert all(each["advice"] for each in findings if each["level"] != "ok")
        return " | ".join("{level} {subject}: {message}".format(**f) for f in findings if f["level"] != "ok")

    group, small = rig.group(10, 10), rig.group(10)
    driver = rig.driver({"a": class_on(group, MIRROR)}, start=False)
    assert not problems(0)
    assert "its ledger is exact" in headroom(driver, "check", "--strict").stdout

    driver.configure({"a": class_on(group, MIRROR), "b": class_on(group, maxVolumes=2000)})
    said = problems(0)
    assert "warning class a: its ledger is not exact" in said
    assert "fewer than maxVolumes" in said
    headroom(driver, "check", "--strict", status=1)

    driver.configure({"a": class_on(small, MIRROR), "b": class_on(group)})
    group.disks[0].fail()
    said = problems(1)
    assert "error class a: its total is zero: raid1:2 needs 2 disks" in said
    assert f"error group {group.name}: the disk" in said

    driver.configure({"a": class_on(rig.group(1, create=False))})
    assert "no class has a group here" in problems(1)
    driver.configure({"a": class_on(group, maxVolume=1)})
    assert "the nearest is 'maxVolumes'" in problems(1)
