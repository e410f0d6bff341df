"""Encrypted volumes: their ledger, their life, and their copies."""

import json
import os
from pathlib import Path

import pytest

from tests import manual
from tests.lab.commands import as_json, headroom
from tests.lab.contents import read
from tests.lab.disks import disk_of, dmsetup, lvs, mapped_devices, run, settle
from tests.lab.driver import Code, eventually, refused
from tests.lab.rig import SECRETS, checksum, class_on, device_of, fs_bytes, lv_of, noise, write
from tests.lab.setting import CACHE
from tests.pools import EXTENT, LINEAR, MIB, MIRROR, THIN, layout_id, striped

TEXT = b"a tenant's plain text, ".ljust(64, b".") * 64
RAID5, POOL = striped("raid5", 2), THIN | {"size": "96Mi"}
LEGS = [(LINEAR, 1), (MIRROR, 2), (RAID5, 3), (POOL, 1), (striped("striped", 3), 3)]
LEGS += [(striped("raid10", 2), 4), (striped("raid6", 3), 5)]


def size_of(device):
    with device.open("rb") as file:
        return file.seek(0, os.SEEK_END)


def is_open(id_):
    return any(name.startswith(f"headroom.crypt-{id_.partition('.')[0]}") for name in mapped_devices())


def is_on_a_disk(group):
    run("sync")
    return any(disk.holds(TEXT[:64]) for disk in group.disks)


@pytest.mark.parametrize(("layout", "legs"), [pytest.param(*each, id=layout_id(each[0])) for each in LEGS])
def test_an_encrypted_volume_s_life_on_every_layout(rig, layout, legs):
    group, driver = rig.serve(*[28] * legs, layout=layout, encrypted=True)
    total, step = driver.figures()[0], driver.capacity().minimum_volume_size.value
    id_ = driver.create("v", step).volume_id
    target = driver.attach(id_)
    write(target / "file", TEXT)
    before = fs_bytes(target)
    assert driver.expand(id_, 2 * step) == 2 * step
    assert fs_bytes(target) > before
    # It is not synced, and is in the snapshot all the same.
    (target / "late").write_bytes(TEXT)
    snapshot = driver.snapshot("s", id_)
    copy = driver.create("copy", 3 * step, source=snapshot.snapshot_id).volume_id
    assert (snapshot.size_bytes, driver.figures()) == (2 * step, (total, total - 7 * step))

    # The last slot takes all that is left.
    rest = driver.create("rest", total - 7 * step, "block").volume_id
    raw = driver.attach(rest, "block")
    assert size_of(raw) == total - 7 * step
    write(raw, TEXT, size_of(raw) - len(TEXT))
    assert not is_on_a_disk(group)

    rig.reboot(driver)
    assert driver.attach(rest, "block").read_bytes().endswith(TEXT)
    assert (driver.attach(id_) / "file").read_bytes() == TEXT
    assert (driver.attach(copy) / "late").read_bytes() == TEXT
    assert fs_bytes(driver.target(copy)) > fs_bytes(driver.target(id_))
    for each in (id_, copy, rest):
        driver.detach(each)
        assert not is_open(each)
    for each in (id_, copy, rest, snapshot.snapshot_id):
        driver.delete(each)
    driver.await_available(total)


@pytest.mark.parametrize(("kind", "size"), [("xfs", 300 * MIB), ("btrfs", 256 * MIB)])
def test_the_other_filesystems_are_cloned_beside_their_source(rig, kind, size):
    layout = THIN | {"size": "400Mi", "overprovision": 4}
    _, driver = rig.serve(110, layout=layout, encrypted=True)
    id_ = driver.create("v", size, kind).volume_id
    write(driver.attach(id_, kind) / "file", TEXT)
    copy = driver.create("copy", 2 * size, kind, source=id_).volume_id
    target = driver.attach(copy, kind)
    assert ((target / "file").read_bytes(), fs_bytes(target) > size) == (TEXT, True)


def test_a_raw_volume_grows_under_a_writer_and_a_reader(rig):
    _, driver = rig.serve(10, encrypted=True)
    id_ = driver.create("v", EXTENT, "block").volume_id
    writer = driver.attach(id_, "block")
    reader = driver.publish(id_, "block", pod="reader", readonly=True)
    driver.expand(id_, 3 * EXTENT)
    write(writer, TEXT, 3 * EXTENT - len(TEXT))
    assert (size_of(reader), reader.read_bytes().endswith(TEXT)) == (3 * EXTENT, True)
    with refused(Code.FAILED_PRECONDITION, "in use"):
        driver.delete(id_)
    driver.unpublish(id_, "reader")
    assert is_open(id_)
    with (
        Path(f"/dev/dm-{os.minor(writer.stat().st_rdev)}").open("rb"),
        refused(Code.FAILED_PRECONDITION, "is open"),
    ):
        driver.detach(id_)
    driver.unstage(id_)
    assert not is_open(id_)


def test_the_manual_opens_a_volume_with_no_driver(rig):
    group, driver = rig.serve(6, 6, 6, layout=RAID5, encrypted=True, maxVolumes=1)
    # As `kubectl create secret --from-file` takes it from a file that Notepad has saved.
    driver.secrets = {"passphrase": f"\ufeff{SECRETS['passphrase']}\r\n"}
    id_ = driver.create("v", 2 * EXTENT).volume_id
    write(driver.stage(id_) / "file", TEXT)
    rig.reboot(driver)
    driver.stop()
    variables = {"GROUP": group.name, "VOLUME": id_.partition(".")[0], "PLACE": str(rig.directory / "rescue")}
    typed = f"{SECRETS['passphrase']}\n"
    run("sh", "-ec", manual.block("cryptsetup open"), env=os.environ | variables, input=typed)
    assert (rig.directory / "rescue/file").read_bytes() == TEXT


def test_copies_stay_among_encrypted_classes_or_among_plain_ones(rig):
    one, wide, other = rig.group(12, 12, 12), rig.group(12), rig.group(12)
    classes = {"raid5": class_on(one, RAID5, encrypted=True), "linear": class_on(wide, encrypted=True)}
    driver = rig.driver(classes | {"plain": class_on(other)})
    driver.secrets = SECRETS
    # Its header is rounded up to two extents, and that of its copy to one.
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    write(driver.attach(id_, "block"), TEXT, 2 * EXTENT - len(TEXT))
    copy = driver.create("copy", 0, "block", of="linear", source=id_).volume_id
    assert checksum(driver.attach(copy, "block")) == checksum(driver.target(id_))
    with refused(Code.INVALID_ARGUMENT, "is encrypted, and class plain is not"):
        driver.create("bare", 0, "block", of="plain", source=id_)
    plain = driver.create("plain", EXTENT, of="plain").volume_id
    with refused(Code.INVALID_ARGUMENT, "is not encrypted, and class linear is"):
        driver.create("covered", 0, of="linear", source=plain)
    only_encrypted = {"class": "plain", "encrypted": "true"}
    with refused(Code.RESOURCE_EXHAUSTED, "not encrypted on this node"):
        driver.create("meant", EXTENT, parameters=only_encrypted)
    assert not driver.call("GetCapacity", parameters=only_encrypted).available_capacity
    assert len(driver.volumes()) == 3
    wide.add_foreign("old", 1)
    assert "is encrypted" in headroom(driver, "adopt", f"{wide.name}/old", "--node-id=n", status=1).stderr


@pytest.mark.parametrize("layout", [LINEAR, POOL], ids=layout_id)
def test_changing_the_class_leaves_its_volumes_as_they_are(rig, layout):
    group, driver = rig.serve(30, layout=layout, maxVolumes=5)
    driver.secrets, made = SECRETS, {}

    def add(name):
        made[name] = driver.create(name, EXTENT).volume_id
        write(driver.stage(made[name]) / "file", name.encode())
        total, available = driver.figures()
        assert available == total - len(made) * EXTENT

    add("plain")
    for encrypted, name in ((True, "encrypted"), (False, "plain again")):
        driver.configure({"main": class_on(group, layout, maxVolumes=5, encrypted=encrypted)})
        rig.reboot(driver)
        add(name)
    for name, id_ in made.items():
        assert (driver.stage(id_) / "file").read_bytes() == name.encode()
        assert is_open(id_) == (name == "encrypted")
    assert [row["name"] for row in as_json(driver, "volumes") if row["encrypted"]] == ["encrypted"]
    driver.snapshot("s", made["encrypted"])
    total, available = driver.figures()
    assert available == total - 4 * EXTENT
    driver.create("rest", available)
    explained = as_json(driver, "explain")
    assert (explained["parts"]["metadata"], explained["parts"]["used"]) == (5 * EXTENT, total)


def test_a_disk_is_replaced_under_an_open_volume(rig):
    group, driver = rig.serve(12, 12, layout=MIRROR, encrypted=True)
    id_ = driver.create("v", 2 * EXTENT, parameters={"infoFile": "true"}).volume_id
    target, figures = driver.attach(id_), driver.figures()
    assert json.loads((target / ".headroom.json").read_text())["encrypted"]
    eventually(lambda: driver.condition(id_).message == "healthy")
    first, second = group.disks
    first.fail()
    write(target / "file", TEXT)
    assert driver.stats(id_).volume_condition.abnormal
    group.disks = [disk_of(12), disk_of(12)]
    for old, new in zip((first, second), group.disks, strict=True):
        headroom(driver, "replace", old.path, new.path, "--apply")
    second.fail()
    rig.reboot(driver)
    assert (driver.attach(id_) / "file").read_bytes() == TEXT
    assert driver.figures() == figures
    assert not is_on_a_disk(group)


def test_the_filesystem_s_trouble_shows_and_the_host_reads_nothing(rig):
    _, driver = rig.serve(10, encrypted=True)
    id_ = driver.create("v", 2 * EXTENT, parameters={"mkfsOptions": "-L tenant"}).volume_id
    target = driver.attach(id_)
    run("udevadm", "trigger", "--action=change", "--subsystem-match=block")
    settle()
    assert not os.path.lexists("/dev/disk/by-label/tenant")
    run("xfs_io", "-x", "-c", "shutdown", target)
    assert driver.condition(id_).abnormal
    assert driver.call("ListVolumes").entries[0].status.volume_condition.abnormal


def test_trims_reach_the_pool(rig):
    group, driver = rig.serve(30, layout=POOL, encrypted=True, trimEvery="1s")
    target = driver.attach(driver.create("v", 64 * MIB).volume_id)

    def used():
        return float(lvs(f"{group.name}/pool", fields="data_percent")[0]["data_percent"])

    write(target / "file", bytes(40 * MIB))
    full = used()
    (target / "file").unlink()
    run("sync")
    eventually(lambda: used() < full - 30)


def test_trims_reach_the_disk_of_a_thick_class(rig):
    group, driver = rig.serve(20, encrypted=True)
    id_ = driver.create("v", 64 * MIB).volume_id
    root = driver.stage(id_)
    kept = write(root / "kept", noise(MIB))
    write(root / "file", bytes(32 * MIB))
    (root / "file").unlink()
    run("sync")

    def zeros():
        return read(device_of(group, id_)).count(bytes(MIB))

    before = zeros()
    driver.restart({"main": class_on(group, encrypted=True, trimEvery="1s")})
    eventually(lambda: "once it has been staged anew" in driver.log, 30)
    driver.unstage(id_)
    driver.stage(id_)
    eventually(lambda: zeros() > before + 24)
    assert read(root / "kept") == kept


def test_what_is_there_is_never_encrypted_over(rig):
    group, driver = rig.serve(12, encrypted=True)
    backup = rig.directory / "backup"
    id_, other = (driver.create(name, 2 * EXTENT).volume_id for name in "vw")
    run("lvm", "vgcfgbackup", "-f", backup, group.name)
    write(driver.stage(id_) / "file", TEXT)

    # Tags from before its first use.
    rig.reboot(driver, lambda: run("lvm", "vgcfgrestore", "--yes", "-f", backup, group.name))
    assert "content=blank" in lvs(lv_of(group, id_), fields="lv_tags")[0]["lv_tags"]
    assert (driver.stage(id_) / "file").read_bytes() == TEXT
    driver.unstage(id_)

    device = device_of(group, id_)
    write(device, bytes(32 << 10))
    before = checksum(device)
    with refused(Code.FAILED_PRECONDITION, "header", "will not be written anew"):
        driver.stage(id_)
    rig.reboot(driver, lambda: run("lvm", "vgcfgrestore", "--yes", "-f", backup, group.name))
    device = device_of(group, id_)
    with refused(Code.FAILED_PRECONDITION, "will not be encrypted", "header that is damaged"):
        driver.stage(id_)
    assert checksum(device) == before

    run("mkfs.ext4", "-q", device_of(group, other))
    with refused(Code.FAILED_PRECONDITION, "will not be encrypted", "ext4"):
        driver.stage(other)


def test_unwiped_extents_of_an_encrypted_volume_take_a_new_one(rig):
    _, driver = rig.serve(3, encrypted=True, wipe="none", maxVolumes=1)
    for driver.secrets in (SECRETS, {"passphrase": "another tenant's"}):
        id_ = driver.create("v", 2 * EXTENT).volume_id
        assert not (driver.stage(id_) / "file").exists()
        write(driver.staging(id_) / "file", TEXT)
        driver.unstage(id_)
        driver.delete(id_)


def test_lvm_is_kept_out_of_an_open_volume(rig):
    group, driver = rig.serve(8, encrypted=True)
    id_ = driver.create("v", EXTENT, "block").volume_id
    node = driver.attach(id_, "block")
    # As a crash in the middle of a snapshot leaves it. A read of the device above would wait for ever.
    driver.stop()
    dmsetup("suspend", lv_of(group, id_).replace("-", "--").replace("/", "-"))
    Path("/run/lvm/hints").unlink(missing_ok=True)
    driver.start()
    write(node, TEXT)
    assert driver.create("w", EXTENT).capacity_bytes == EXTENT


def test_a_volume_that_the_released_version_has_opened_grows_and_is_hidden_from_its_next_stage(rig):
    def uuid():
        return dmsetup("info", "--columns", "--noheadings", "--options=uuid", name)

    driver = rig.driver({"main": class_on(rig.group(8), encrypted=True)}, start=False)
    driver.secrets = SECRETS
    driver.environment = {"PYTHONPATH": str(CACHE / "source-01c1838")}
    driver.launch()
    id_ = driver.create("v", EXTENT, "block").volume_id
    name = f"headroom.crypt-{id_.partition('.')[0]}"
    write(driver.attach(id_, "block"), TEXT)
    driver.environment = {}
    driver.restart().expand(id_, 2 * EXTENT)
    write(driver.attach(id_, "block"), TEXT, EXTENT)
    assert uuid().startswith("CRYPT-")
    driver.detach(id_)
    data = driver.attach(id_, "block").read_bytes()
    assert data[: len(TEXT)] == data[EXTENT : EXTENT + len(TEXT)] == TEXT
    assert uuid().startswith("LVM-")


def test_a_device_that_a_crash_has_left_with_no_table_is_in_nobody_s_way(rig):
    _, driver = rig.serve(8, encrypted=True)
    staged, deleted = (driver.create(name, EXTENT).volume_id for name in "vw")
    for id_ in (staged, deleted):
        dmsetup("create", f"headroom.crypt-{id_.partition('.')[0]}", "--notable")
    write(driver.stage(staged) / "file", TEXT)
    driver.unstage(staged)
    driver.delete(deleted)
    assert "headroom.crypt" not in dmsetup("ls")


def test_a_copy_onto_larger_sectors_is_refused(rig):
    small, large = rig.group(8), rig.group(8, sector_bytes=4096)
    driver = rig.driver({"small": class_on(small, encrypted=True), "large": class_on(large, encrypted=True)})
    driver.secrets = SECRETS
    one, other = (driver.create(name, EXTENT, of=name).volume_id for name in ("small", "large"))
    for id_ in (one, other):
        write(driver.stage(id_) / "file", TEXT)
    with refused(Code.INVALID_ARGUMENT, "sectors of at most 512"):
        driver.create("copy", 0, of="large", source=one)
    copy = driver.create("copy", 0, of="small", source=other).volume_id
    assert (driver.stage(copy) / "file").read_bytes() == TEXT
