"""Each piece of advice about a thin pool is followed. It has to help, and to harm no other class."""

import contextlib
import itertools
import re

import pytest
from ruamel.yaml import YAML

from csi_driver.host import mapper
from tests.lab.commands import as_json, headroom
from tests.lab.disks import dmsetup, run
from tests.lab.driver import eventually
from tests.lab.mishaps import disks_of
from tests.lab.rig import class_on, noise, write
from tests.lab.test_conditions import agreed, driver_on
from tests.lab.test_disk_metrics import scrape
from tests.lab.test_own_pools import mapped
from tests.lab.test_self_description import CLAIM
from tests.manual import ROOT
from tests.pools import EXTENT, MIB, MIRROR, THIN

ROOMY = THIN | {"overprovision": 8}
BY_SHARE = "Raise the class's share if the others leave room, or add a disk. Never extend it by hand."


def follow(advice, size="", tag=""):
    commands = [each for each in re.findall("`(.*?)`", advice) if not each.startswith("headroom")]
    assert commands
    for command in commands:
        run("sh", "-c", f"{command.replace('SIZE', size)} {tag}")


def alerts_advice(driver, part):
    """What someone reads who does as the alerts for this part of the pool say."""
    (group,) = YAML(typ="safe").load(ROOT / "charts/headroom/files/alerts.yaml")["groups"]
    texts = [each["annotations"]["description"] for each in group["rules"] if f"{part}_ratio" in each["expr"]]
    assert "lvextend" not in str(texts)
    (command,) = {re.search("`headroom (.*?)`", text)[1] for text in texts}
    said = headroom(driver, *command.replace("{{ $labels.class }}", "main").split()).stdout
    return re.search(f"Its {part} is .* full. If it needs room: (.*)", said)[1]


def attached(driver, name, size, **fields):
    id_ = driver.create(name, size, "block", **fields).volume_id
    return id_, driver.attach(id_, "block")


def fill(group, driver, id_, device, size):
    run("lvm", "lvchange", "--errorwhenfull=y", f"{group.name}/pool")
    with pytest.raises(OSError, match=r"No space|Input/output"):
        write(device, noise(size))
    return advice_for(driver, id_, "data", "thin pool pool is out of space")


def fill_metadata(group, driver, id_):
    # Each thin device takes a block of the metadata, and this is far quicker than filling it with writes.
    with contextlib.suppress(OSError):
        for number in itertools.count(100):
            mapper.message(mapped(group, "pool-tpool"), f"create_thin {number}")
    return advice_for(driver, id_, "metadata", "thin pool pool is read-only: its metadata is full")


def advice_for(driver, id_, part, message):
    finding = agreed(driver, id_, "error")
    assert finding["message"] == message
    assert alerts_advice(driver, part) == finding["advice"]
    return finding["advice"]


def assert_mended(driver, id_, device, size):
    eventually(lambda: driver.condition(id_).message == "healthy")
    write(device, noise(size))
    assert driver.condition(id_).message == "healthy"
    assert driver.figures()[1] > 0


def test_a_pool_with_no_share_runs_out_of_space(rig):
    group = rig.group(5, 20, 8)
    tagged = [group.disks[0], group.disks[2]]
    run("lvm", "pvchange", "--addtag=ssd", *(disk.path for disk in tagged))
    driver = driver_on(rig, group, ROOMY | {"size": "8Mi"}, diskTag="ssd")
    id_, device = attached(driver, "v", 4 * EXTENT)
    advice = fill(group, driver, id_, device, 3 * EXTENT)
    assert "followed by @TAG" in advice
    follow(advice, "16m", "@ssd")
    assert_mended(driver, id_, device, 3 * EXTENT)
    assert set(disks_of(group, "pool_tdata")) <= set(tagged)


@pytest.mark.parametrize("way", ["raise the share", "add a disk", "delete a volume"])
def test_a_pool_with_a_share_runs_out_of_space(rig, way):
    def classes(share):
        return {"main": class_on(group, ROOMY, share=share), "plain": class_on(group, share="25%")}

    group = rig.group(16)
    driver = driver_on(rig, group, ROOMY, share="50%").restart(classes("50%"))
    pool, neighbour = driver.figures()[0] // 8, driver.figures("plain")[1]
    hog, hog_device = attached(driver, "hog", pool, parameters=CLAIM)
    id_, device = attached(driver, "v", pool)
    write(hog_device, noise(pool - MIB))
    advice = fill(group, driver, id_, device, 2 * MIB)
    assert advice.startswith(BY_SHARE)

    assert {row["id"]: row["used"] for row in as_json(driver, "volumes")} == {hog: pool - MIB, id_: MIB}
    assert scrape()("thin_volume_used_bytes", claim="data-0") == pool - MIB
    assert re.search(rf"{id_} .* MiB +1.00 MiB ", headroom(driver, "volumes").stdout)
    if way == "raise the share":
        driver.restart(classes("75%"))
    elif way == "add a disk":
        group.add_disk(16)
    else:
        driver.detach(hog)
        driver.delete(hog)
    assert driver.figures("plain")[1] >= neighbour
    assert_mended(driver, id_, device, 2 * MIB)
    assert driver.figures("plain")[1] >= neighbour


def test_a_pool_with_no_share_runs_out_of_metadata(rig):
    group = rig.group(30, options=["--physicalextentsize=1m"])
    run("lvm", "lvcreate", "--type=thin-pool", "-n", "pool", "-L8m", "--poolmetadatasize=2m", group.name)
    driver = driver_on(rig, group, THIN)
    id_, device = attached(driver, "v", EXTENT)
    follow(fill_metadata(group, driver, id_), "8m")
    assert_mended(driver, id_, device, MIB)


def test_a_pool_with_a_share_runs_out_of_metadata(rig):
    group = rig.group(40)
    driver = driver_on(rig, group, THIN, share="50%")
    id_, device = attached(driver, "v", EXTENT)
    assert fill_metadata(group, driver, id_) == BY_SHARE
    driver.restart({"main": class_on(group, THIN, share="100%")})
    assert_mended(driver, id_, device, MIB)


def test_a_pool_that_has_lost_a_leg_is_not_to_be_extended(rig):
    group = rig.group(10, 10)
    driver = driver_on(rig, group, THIN | {"size": 3 * EXTENT, "backing": MIRROR})
    _, device = attached(driver, "v", EXTENT)
    assert "lvextend" in alerts_advice(driver, "data")
    group.disks[0].fail()
    write(device, noise(MIB))
    assert alerts_advice(driver, "data").startswith("Mend its lost leg first")


@pytest.mark.parametrize("settings", [{}, {"share": "100%"}], ids=["no share", "a share"])
def test_a_pool_that_has_failed_is_checked(rig, settings):
    group = rig.group(12)
    driver = driver_on(rig, group, THIN if settings else THIN | {"size": "16Mi"}, **settings)
    id_, device = attached(driver, "v", 2 * EXTENT)
    data = write(device, noise(MIB))
    metadata = mapped(group, "pool_tmeta")
    table = dmsetup("table", metadata)
    for each in (f"0 {table.split()[1]} error", table):
        dmsetup("reload", metadata, "--table", each)
        dmsetup("resume", metadata)
        with contextlib.suppress(OSError):
            write(device, b"x", EXTENT)
    advice = agreed(driver, id_, "error")["advice"]
    driver.detach(id_)
    follow(advice)
    device = driver.attach(id_, "block")
    assert device.read_bytes().startswith(data)
    assert_mended(driver, id_, device, EXTENT)
