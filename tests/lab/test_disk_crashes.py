"""The crash harness for the disk commands.

Each command runs with no driver, and so takes every step itself. It is killed after one of the programs that
change something, or at one of their commits, or there the power is cut, or that program fails. It is then
repeated, or every other time a driver is started instead. A tenant writes to the mirror throughout.
Without HEADROOM_THOROUGH, a case tries one of its faults.
"""

import re

import pytest

from tests.lab.commands import headroom
from tests.lab.contents import read
from tests.lab.disks import lvs, mapped_devices, run, used_disk_of
from tests.lab.driver import Driver, eventually, patiently
from tests.lab.faults import READS, THOROUGH, Injector
from tests.lab.legs import check_when_healthy
from tests.lab.mishaps import SECRET, raid_legs
from tests.lab.rig import Rig, class_on, device_of, lv_of, write
from tests.lab.sample import one_of
from tests.lab.test_own_pools import thorough
from tests.lab.test_scrubs import damage
from tests.lab.upkeep import assert_tidy, await_no_order, group_tags, members
from tests.pools import EXTENT, MIB, MIRROR

LOST = b"a lost volume's."
# It lies behind what the tenant writes.
DATA = SECRET * ((EXTENT - MIB) // len(SECRET))
DISK_READS = (*READS, "lvm pvs", "lvm lvs", "wipefs", "modprobe")


class Command(Driver):
    """Forked like a driver, so that a fault can kill it."""

    arguments = ()

    def connect(self):
        eventually(lambda: not self.running)


class World:
    """A mirror on two disks. Each fault gets a new one."""

    def __init__(self, rig, fault, by_a_driver):
        self.rig, self.fault, self.by_a_driver = rig, fault, by_a_driver
        self.group = rig.group(6, 6, noisy=True)
        self.classes = {"mirror": class_on(self.group, MIRROR, maxVolumes=2), "plain": class_on(self.group)}
        self.driver = rig.driver(self.classes)
        self.id = patiently(lambda: self.driver.create("v", EXTENT, "block")).volume_id
        self.node = self.driver.stage(self.id, "block") / "headroom-device"
        write(self.node, DATA, MIB)
        self.tenant = rig.tenant(self.node, MIB)
        eventually(lambda: set(raid_legs().values()) == {"AA"})
        self.old, self.other = self.group.disks
        self.figures = self.driver.figures()

    def command(self, *words):
        self.driver.stop()
        injector = Injector(self.rig.directory / "faults")
        command = Command(self.rig.directory / "command", self.classes, environment=injector.environment)
        command.arguments = [*words, "--apply", "--config", str(command.config)]
        injector.arm(self.fault)
        command.start()
        injector.disarm()
        self.found, self.fired = injector.faults_in_trace(), injector.fired
        assert "Traceback" not in command.log, command.log
        if self.fired and self.fault.kind == "power-cut":
            self.rig.power_off()
        if self.by_a_driver and any("headroom.order" in tag for tag in group_tags(self.group)):
            self.driver.start()
            self._move_in()
            await_no_order(self.group)
        else:
            headroom(self.driver, *words, "--apply")
            self.driver.start()
            self._move_in()

    def _move_in(self):
        """After a boot. Otherwise the volume is staged, and the tenant at work."""
        if not self.rig.mounts():
            patiently(lambda: self.driver.stage(self.id, "block"))
            self.tenant.start()

    def check(self, *disks):
        """The mirror is whole on the first of these disks alone, and the ledger is where it was."""
        assert members(self.group) == {disk.path for disk in disks}
        assert_tidy(self.group)
        assert not [name for name in self.group.volumes() | mapped_devices() if "move" in name]
        self.tenant.check()
        if len(disks) > 1:
            assert set(raid_legs().values()) <= {"AA"}
            check_when_healthy(self.driver, self.id)
            eventually(lambda: self.driver.figures() == self.figures)
        self.rig.reboot(self.driver, lambda: [disk.fail() for disk in {self.old, self.other} - {disks[0]}])
        self._move_in()
        self.tenant.check()
        assert read(self.node)[MIB:] == DATA


def replace_a_missing_disk(world):
    new = used_disk_of(6)
    lost = patiently(lambda: world.driver.create("lost", 5 * EXTENT, "block", of="plain")).volume_id
    write(device_of(world.group, lost), LOST * (5 * EXTENT // len(LOST)))
    world.old.fail()
    world.command("replace", world.old.path, new.path, "--lose", lost)
    eventually(lambda: len(world.group.volumes()) == 1)
    assert not world.other.holds(LOST)
    world.check(new, world.other)


def drain(world):
    new = used_disk_of(6)
    run("lvm", "vgextend", world.group.name, new.path)
    world.command("drain", world.old.path)
    assert not world.old.holds(SECRET)
    world.check(new, world.other)


def replace_a_healthy_disk(world):
    new = used_disk_of(6)
    world.command("replace", world.old.path, new.path)
    assert not world.old.holds(SECRET)
    world.check(new, world.other)


def replace_a_disk_that_dropped_out(world):
    new = used_disk_of(6)
    # A driver would take the disk back by itself.
    world.driver.stop()
    world.old.fail()
    write(world.node, DATA, MIB)
    world.old.recover()
    world.command("replace", world.old.path, new.path)
    assert not world.old.holds(SECRET)
    world.check(new, world.other)


def forget(world):
    world.old.fail()
    world.command("forget", "missing")
    world.check(world.other)


def rejoin(world):
    # A driver would take the disk back by itself.
    world.driver.stop()
    world.old.fail()
    write(world.node, DATA, MIB)
    run("lvm", "lvchange", "--addtag=meanwhile", lv_of(world.group, world.id))
    world.old.recover()
    world.command("rejoin", world.old.path)
    world.check(world.old, world.other)


def scrub(world):
    damage(world.group, world.id.partition(".")[0])
    world.command("scrub", "--repair")
    (row,) = lvs(lv_of(world.group, world.id), fields="lv_tags")
    assert re.findall(r"headroom\.scrub[^,]*", row["lv_tags"])[0].endswith(":0")
    world.check(world.other, world.old)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["kill-after", "cut", "power-cut", pytest.param("fail", marks=thorough)])
@pytest.mark.parametrize(
    "scenario",
    [
        replace_a_missing_disk,
        drain,
        *(
            pytest.param(each, marks=thorough)
            for each in (replace_a_healthy_disk, replace_a_disk_that_dropped_out, forget, rejoin, scrub)
        ),
    ],
)
def test_a_disk_command_ends_as_if_nothing_had_happened(scenario, mode, record_count):
    def play(fault, by_a_driver):
        print(fault, by_a_driver)
        with Rig() as rig:
            world = World(rig, fault, by_a_driver)
            try:
                scenario(world)
            finally:
                print(world.driver.log[-3000:])
            return world

    faults = [
        each for each in play(None, False).found if each.kind == mode and each.command not in DISK_READS
    ]
    tried = list(enumerate(faults))
    tried = tried if THOROUGH else [one_of(tried)]
    fired = [play(fault, number % 2).fired for number, fault in tried]
    # How many commands a wipe takes can vary.
    assert fired.count(False) <= max(1, fired.count(True))
    record_count(f"faults, {scenario.__name__}, {mode}", fired.count(True))
