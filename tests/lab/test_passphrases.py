"""The passphrase of an encrypted volume: where it goes, and what a wrong or a new one does."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from csi_driver.host import luks
from tests.lab import cgroups
from tests.lab.disks import run
from tests.lab.driver import Code, refused
from tests.lab.rig import SECRETS, checksum, class_on, device_of, write
from tests.lab.shims import shim
from tests.lab.test_encryption import TEXT, is_open
from tests.pools import EXTENT, MIB

FIRST = SECRETS["passphrase"]
QUICK_KEY = ("--pbkdf=pbkdf2", "--pbkdf-force-iterations=1000")


def with_text(driver, name="v"):
    id_ = driver.create(name, EXTENT).volume_id
    write(driver.stage(id_) / "file", TEXT)
    return id_


def add_key(rig, device, passphrase, *how):
    (rig.directory / "key").write_text(passphrase)
    run("cryptsetup", "luksAddKey", *how, device, rig.directory / "key", input=f"{FIRST}\n")


def test_a_wrong_or_missing_one_changes_nothing(rig):
    group, driver = rig.serve(8, encrypted=True)
    id_, blank = with_text(driver), driver.create("blank", EXTENT).volume_id
    driver.secrets = {"passphrase": "another"}
    with refused(Code.INVALID_ARGUMENT, "wrong passphrase"):
        driver.stage(id_)
    assert (driver.staging(id_) / "file").read_bytes() == TEXT
    driver.unstage(id_)
    before = [checksum(device_of(group, each)) for each in (id_, blank)]
    for driver.secrets, volume, words in (
        ({"passphrase": "another"}, id_, "`passphrase` does not open"),
        ({"passphrase": "another", "previousPassphrase": "a third"}, id_, "neither"),
        ({"previousPassphrase": FIRST}, id_, "has no `passphrase`"),
        ({"password": FIRST}, blank, "has no `passphrase`"),
        ({"passphrase": "\n"}, blank, "has no `passphrase`"),
        ({"passphrase": "x" * 4097}, blank, "longer than 4096"),
        ({"passphrase": "a\0b\0"}, blank, "UTF-16"),
    ):
        with refused(Code.INVALID_ARGUMENT, words):
            driver.stage(volume)
        assert not is_open(volume)
    assert [checksum(device_of(group, each)) for each in (id_, blank)] == before


def test_it_is_changed_and_reaches_no_log_tag_file_or_command_line(rig):
    group, seen = rig.group(12), rig.directory / "seen"
    environment = shim(rig, cryptsetup=f'{{ echo "$@"; env; }} >>{seen}')
    driver = rig.driver({"main": class_on(group, encrypted=True)}, environment=environment)
    driver.secrets, second = SECRETS, "-$(second) 'one'\nof two lines"
    id_ = with_text(driver)
    snapshot = driver.snapshot("s", id_).snapshot_id
    add_key(rig, device_of(group, id_), "for recovery", *QUICK_KEY)

    # While it is staged, as after a restart of the kubelet.
    driver.secrets = {"passphrase": second, "previousPassphrase": FIRST}
    driver.stage(id_)
    driver.unstage(id_)
    copy = driver.create("copy", 0, source=snapshot).volume_id
    for driver.secrets, volume in ((SECRETS, id_), ({"passphrase": second}, copy)):
        with refused(Code.INVALID_ARGUMENT, "wrong passphrase"):
            driver.stage(volume)
    for driver.secrets, volume in (
        ({"passphrase": second, "previousPassphrase": second}, id_),
        ({"passphrase": "for recovery"}, id_),
        ({"passphrase": second, "previousPassphrase": FIRST}, copy),
    ):
        assert (driver.stage(volume) / "file").read_bytes() == TEXT
    assert len(luks.read_header(device_of(group, id_)).slots) == 2

    assert "luksAddKey" in seen.read_text()
    homes = (rig.directory, Path("/run/lock"), Path("/etc/lvm"), Path(os.environ["HEADROOM_STATE_DIR"]))
    files = [each for home in homes for each in home.rglob("*") if each.is_file()]
    for passphrase in (FIRST[:13].encode(), b"$(second)"):
        assert not [each for each in files if passphrase in each.read_bytes()]
        assert not group.disks[0].holds(passphrase)


def test_a_header_that_was_cut_off_before_its_key_is_written_again(rig):
    group, driver = rig.serve(8, encrypted=True)
    id_ = driver.create("v", EXTENT).volume_id
    luks.make(device_of(group, id_), b"unknown")
    luks.remove_slot(device_of(group, id_), 0)
    write(driver.stage(id_) / "file", TEXT)
    driver.unstage(id_)
    # Not so once it has been used.
    luks.remove_slot(device_of(group, id_), 0)
    with refused(Code.INVALID_ARGUMENT, "wrong passphrase"):
        driver.stage(id_)


def test_many_volumes_open_at_once_within_a_limit_on_memory(rig):
    group, driver = rig.serve(14, encrypted=True, maxVolumes=6)
    ids = [driver.create(str(number), EXTENT).volume_id for number in range(6)]
    driver.stage(ids[0])
    driver.unstage(ids[0])
    add_key(rig, device_of(group, ids[0]), "by hand", "--pbkdf-memory=200000", "--pbkdf-force-iterations=4")
    driver.stop()
    with cgroups.made("driver") as cgroup:
        (cgroup / "memory.max").write_text(str(256 * MIB))
        driver.launch(*cgroups.inside(cgroup))
        with ThreadPoolExecutor(len(ids)) as pool:
            list(pool.map(driver.stage, ids))
        driver.secrets = {"passphrase": "by hand"}
        with refused(Code.INVALID_ARGUMENT, "1 of its key slots need more memory"):
            driver.stage(ids[0])
        assert "oom_kill 0" in (cgroup / "memory.events").read_text()
    assert all(map(is_open, ids))
