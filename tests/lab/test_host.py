"""Sharing the node with an administrator's settings and commands, and with what tenants write."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab.disks import Disk, run
from tests.lab.driver import eventually
from tests.lab.rig import checksum, class_on, lv_of, noise, write
from tests.pools import EXTENT, MIB, MIRROR, THIN

UNUSUAL = """
report {
    output_format="json" compact_output=1 compact_output_cols="origin" list_item_separator=";"
    separator="|" buffered=0 columns_as_rows=1 prefixes=1 headings=0 mark_hidden_devices=1
    binary_values_as_numeric=1 lvs_sort_full="-lv_size" segs_sort_full="-seg_start"
}
log { report_command_log=1 command_log_selection="all" verbose=1 command_names=1 prefix="-> " silent=1
      indent=0 level=7 command_log_cols="log_message" command_log_sort="-log_seq_num" }
global { units="h" suffix=0 mirror_segtype_default="mirror" sparse_segtype_default="snapshot" }
allocation { cling_tag_list=["@*"] maximise_cling=0 raid_stripe_all_devices=1 thin_pool_zero=0 }
activation { activation_mode="complete" raid_region_size=65536 auto_set_activation_skip=1 }
"""


def settings_of(rig, text, directory=None):
    directory = directory or rig.directory
    shutil.copy("/etc/lvm/lvm.conf", directory)
    (directory / "lvmlocal.conf").write_text(text)
    return {"LVM_SYSTEM_DIR": str(directory)}


@pytest.mark.everywhere
def test_unusual_lvm_settings(rig):
    group = rig.group(15, 15, 10, 10, 10, options=("--alloc", "anywhere"))
    run("lvm", "pvchange", "--addtag", "shelf", *(disk.path for disk in group.disks))
    classes = {
        "main": class_on(group, MIRROR, maxVolumes=2),
        "thin": class_on(rig.group(9), THIN | {"size": "20Mi"}),
    }
    driver = rig.driver(classes, environment=settings_of(rig, UNUSUAL))
    for name, total in (("main", 26 * EXTENT), ("thin", 5 * EXTENT)):
        assert driver.figures(name) == (total, total)
        id_ = driver.create(name, EXTENT, of=name).volume_id
        write(driver.attach(id_) / "file", b"data")
        clone = driver.create(f"clone of {name}", 0, of=name, source=id_).volume_id
        assert (driver.attach(clone) / "file").read_bytes() == b"data"
        assert driver.expand(id_, total - EXTENT) == total - EXTENT
    group.check_legs_apart()


@pytest.mark.parametrize("file", ["lvm.conf", "lvm_tagged.conf"])
def test_output_settings_in_the_first_and_the_last_file(rig, file):
    group = rig.group(10, 10)
    # A host that has tags activates only what it lists.
    environment = settings_of(rig, f'tags {{ tagged {{}} }} activation {{ volume_list=["{group.name}"] }}')
    with (rig.directory / file).open("a") as settings:
        settings.write(UNUSUAL)
    environment |= {"LVM_COMMAND_PROFILE": "absent"}
    driver = rig.driver({"main": class_on(group)}, options=["--command-timeout=20"], environment=environment)
    id_ = driver.create("v", EXTENT).volume_id
    assert (list(driver.volumes()), driver.figures()) == ([id_], (20 * EXTENT, 19 * EXTENT))
    assert "thick-copies" in driver.call("GetPluginInfo").manifest["features"]


def test_the_hosts_filter_applies_at_once(rig):
    group = rig.group(10, 10)
    driver = rig.driver({"main": class_on(group)}, environment=settings_of(rig, ""))
    assert driver.figures() == (20 * EXTENT, 20 * EXTENT)
    settings_of(rig, f'devices {{ filter=["r|{group.disks[1].name}$|"] }}')
    assert driver.figures() == (20 * EXTENT, 0)


def test_without_device_mapper(rig):
    group = rig.group(10, 10)
    environment = settings_of(rig, "global { activation=0 }")
    driver = rig.driver({"main": class_on(group, wipe="none")}, environment=environment)
    id_ = driver.create("v", 15 * EXTENT).volume_id
    assert not Path("/dev", group.name).exists()
    driver.delete(id_)
    assert driver.figures() == (20 * EXTENT, 20 * EXTENT)


def test_a_disk_whose_path_has_colons(rig):
    group = rig.group(10, 10)
    Path("/dev/disk/by-path").mkdir(parents=True, exist_ok=True)
    links = [Path(f"/dev/disk/by-path/pci-0000:00:1f.2-ata@{index}") for index in range(2)]
    for link, disk in zip(links, group.disks, strict=True):
        link.symlink_to(disk.path)
    try:
        environment = settings_of(rig, 'devices { preferred_names=["^/dev/disk/by-path/"] }')
        driver = rig.driver({"main": class_on(group, MIRROR)}, environment=environment)
        assert driver.create("v", 6 * EXTENT).capacity_bytes == 6 * EXTENT
    finally:
        shutil.rmtree("/dev/disk")


def test_an_administrator_at_work_beside_the_driver(rig):
    """Both go for the same free extents. A create that loses the race chooses again."""
    group, driver = rig.serve(40, maxVolumes=16)

    def administer():
        for index in range(12):
            group.add_foreign(f"theirs{index}", 1)

    with ThreadPoolExecutor() as pool:
        work = pool.submit(administer)
        for index in range(8):
            driver.create(f"ours{index}", EXTENT)
        work.result()
    assert driver.figures() == (28 * EXTENT, 20 * EXTENT)
    assert len(group.volumes()) == 20


def test_a_leg_that_was_moved_by_hand(rig):
    group, driver = rig.serve(20, 20, 20, layout=MIRROR)
    id_ = driver.create("v", 4 * EXTENT, "block").volume_id
    write(driver.attach(id_, "block"), noise(4 * EXTENT))
    before = checksum(driver.target(id_))
    eventually(lambda: driver.condition(id_).message == "healthy")
    for disk in group.disks:
        if disk.path in run("lvm", "lvs", "-a", "-o", "devices", group.name):
            run("lvm", "lvconvert", "-y", "--replace", disk.path, lv_of(group, id_))
            eventually(lambda: driver.condition(id_).message == "healthy")
            assert driver.figures() == (16 * EXTENT, 12 * EXTENT)
    driver.expand(id_, 16 * EXTENT)
    assert checksum(driver.target(id_), 4 * EXTENT) == before
    group.check_legs_apart()


def test_a_tenant_that_forges_our_group_inside_its_volume(rig):
    group, driver = rig.serve(10)
    id_ = driver.create("v", 2 * EXTENT, "block").volume_id
    device = driver.attach(id_, "block")
    driver.publish(id_, "block", pod="reader", readonly=True)
    with Path(group.disks[0].path).open("rb") as disk:
        write(device, disk.read(MIB))
    Disk(MIB)  # A new device makes LVM forget which ones it need not scan.
    assert driver.restart().figures() == (10 * EXTENT, 8 * EXTENT)
    assert len({id_, driver.create("w", EXTENT).volume_id} & set(driver.volumes())) == 2
