"""Several classes on one group, each with its share."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.commands import as_json, headroom
from tests.lab.driver import Code, refused
from tests.lab.mishaps import copy_gate, has_data, with_data
from tests.lab.rig import class_on
from tests.pools import EXTENT, MIRROR, WORKED_SHARES


def in_extents(driver, name):
    return tuple(each // EXTENT for each in driver.figures(name))


@pytest.mark.parametrize(("disks", "chosen", "totals"), WORKED_SHARES, ids=["two", "one", "unequal"])
def test_each_class_is_filled_to_its_total_at_the_same_moment(rig, disks, chosen, totals):
    group, totals = rig.group(*disks), dict(zip("ab", totals, strict=True))
    driver = rig.driver({name: class_on(group, **each) for name, each in zip("ab", chosen, strict=True)})
    assert {name: in_extents(driver, name) for name in totals} == {n: (t, t) for n, t in totals.items()}

    def create(name, extents):
        driver.create(f"{name} {extents}", extents * EXTENT, "block", of=name)

    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(create, n, size) for n, total in totals.items() for size in (2, 12, total - 14)]
    for call in calls:
        call.result()
    for name, total in totals.items():
        assert in_extents(driver, name) == (total, 0)
        with refused(Code.RESOURCE_EXHAUSTED):
            driver.create("more", 1, "block", of=name)
    group.check_legs_apart()


def test_a_share_is_given_to_a_class_that_has_volumes(rig):
    group = rig.group(20, 20)
    classes = {"safe": class_on(group, MIRROR), "plain": class_on(group)}
    driver = rig.driver(classes)
    id_ = with_data(driver, "large", 13 * EXTENT, of="safe")
    assert "`share`" in headroom(driver, "check").stdout
    driver.restart({name: each | {"share": "50%"} for name, each in classes.items()})
    assert (in_extents(driver, "safe"), in_extents(driver, "plain")) == ((6, 0), (20, 12))
    assert "its share has room for" in headroom(driver, "check").stdout
    said = as_json(driver, "explain", "safe")
    assert [(each["classes"], each["percent"], each["free"]) for each in said["shares"]] == [
        (["safe"], 50, 0),
        (["plain"], 50, 12 * EXTENT),
        ([], None, 0),
    ]
    assert (sum(said["parts"].values()), said["parts"]["outside"]) == (said["raw"], 20 * EXTENT)
    (disk,) = said["legs"][0]["disks"]
    assert [disk[use] // EXTENT for use in ("foreign", "outside", "ours", "free")] == [0, 6, 14, 0]
    driver.create("all", 12 * EXTENT, "block", of="plain")
    assert has_data(driver, id_)
    driver.unstage(id_)
    driver.delete(id_)
    driver.await_available(6 * EXTENT, "safe")
    assert in_extents(driver, "plain") == (20, 8)


def test_a_copy_borrows_from_its_own_share_alone(rig):
    group, gate = rig.group(24), copy_gate(rig)
    classes = {name: class_on(group, share="50%") for name in ("main", "other")}
    driver = rig.driver(classes, environment=gate.environment)
    id_ = driver.create("source", 5 * EXTENT, "block").volume_id
    driver.snapshot("copy", id_, wait=False)
    assert (in_extents(driver, "main"), in_extents(driver, "other")) == ((12, 0), (12, 12))
    driver.create("all", 12 * EXTENT, "block", of="other")
    gate.open()
    driver.await_available(2 * EXTENT)
