"""The patterns that keep LVM from devices. No device is looked at."""

import re

from hypothesis import given
from hypothesis import strategies as st

from csi_driver.host.tenants import Census
from csi_driver.lvm.screen import Screen


def rejects(screen, path):
    return any(re.search(pattern, path) for pattern in re.findall('"r%(.*?)%"', screen.patterns()))


@given(st.sets(st.integers(0, 120)))
def test_only_the_host_s_own_loop_devices_pass(numbers):
    screen = Screen(Census(frozenset(f"loop{number}" for number in numbers), frozenset()), {})
    for ending in ("", "p1"):
        assert {
            n for n in (*range(130), 1000, 1200) if not rejects(screen, f"/dev/loop{n}{ending}")
        } == numbers


def test_a_hidden_disk_takes_no_other_with_it():
    names = ("sdb", "sdc1", "nvme0n1", "dm-1", "md1p1")
    screen = Screen(Census(frozenset({"dm-1", "dm-10", "md1"}), frozenset()), {name: name for name in names})
    others = ("sda", "sdba", "sdc", "sdc10", "nvme0n10", "dm-10", "md1", "md1p10")
    assert [name for name in (*names, *others) if rejects(screen, f"/dev/{name}")] == list(names)


def test_a_hidden_disk_leaves_the_devices_file():
    ours, other = (b"IDTYPE=sys_wwid IDNAME=naa.%d DEVNAME=/dev/sdb PVID=ab%d\n" % (n, n) for n in (1, 2))
    screen = Screen(Census(frozenset(), frozenset()), {"a-b2": "sdb"})
    assert screen.devices_file(b"VERSION=1.1.1\n" + other + ours) == b"VERSION=1.1.1\n" + ours
