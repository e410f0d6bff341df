"""A node on a bad day: steps that a fault or an administrator takes, and what must hold after each step.

Every step can be taken in every state. One that does not apply does nothing, and returns False. Volumes and
disks are chosen by any number, which is taken modulo how many there are.
"""

import re
import subprocess
import time

import grpc

from tests.lab.commands import as_json, headroom
from tests.lab.contents import MARK, check_contents, read
from tests.lab.day_users import POOL_SHARES, Users, code_of, pick
from tests.lab.disks import disk_names, mapped_devices, run, used_disk_of
from tests.lab.driver import Code, eventually
from tests.lab.legs import check_if_healthy
from tests.lab.mishaps import await_healthy, raid_legs
from tests.lab.rig import device_of, noise, write
from tests.lab.upkeep import assert_tidy, group_tags
from tests.pools import MIB


class BadDay(Users):
    # Faults.

    def fail_disk(self, which):
        """Another disk fails only once the first one's legs are whole again: no more is promised."""
        if self.away or not self.redundant:
            return False
        if self.suspect is None:
            self.suspect = pick(self.group.disks, which)
        self.suspect.fail()
        self.away, self.faults = True, self.faults + 1
        return True

    def return_disk(self, replugged):
        if not self.away:
            return False
        if replugged:
            self.suspect.replug()
        else:
            self.suspect.recover()
        self.away = False
        return True

    def blip(self, which, replugged):
        """A disk is away for just one write."""
        if not self.fail_disk(which):
            return False
        self.write(which, which)
        return self.return_disk(replugged)

    def kill(self):
        self.driver.restart()
        return True

    def reboot(self, without_disks=False):
        working = [disk for disk in self.group.disks if not (self.away and disk is self.suspect)]
        self.rig.reboot(self.driver, lambda: [disk.fail() for disk in working if without_disks])
        if without_disks:
            for volume in self.volumes:
                assert code_of(lambda volume=volume: self.driver.delete(volume.id)) == Code.UNAVAILABLE
            # With the driver stopped, as a disk that comes late is a fault of its own.
            self.driver.stop()
            for disk in working:
                disk.recover()
            self.driver.start()
        for volume in self.volumes:
            if volume.staged:
                self._stage(volume)
        return True

    def boot_without(self, which):
        """The node comes up with every disk but one, and that one follows later. If another has been away,
        volumes may be refused meanwhile. Those that are served must be right."""
        if not self.redundant or self.pool_is_full:
            return False
        if not self.suspect:
            self._await_the_legs()
        late, staged = pick(self.group.disks, which), [each for each in self.volumes if each.staged]
        self.rig.power_off()
        self.return_disk(replugged=False)
        late.fail()
        self.faults += 1
        self.driver.start()
        for volume in staged:
            try:
                self._stage(volume)
            except grpc.RpcError as error:
                is_stale = error.code() == Code.UNAVAILABLE and "is stale" in error.details()
                if self.suspect in (None, late) or not (is_stale or error.code() == Code.FAILED_PRECONDITION):
                    raise
        self._check_the_data()
        late.recover()
        headroom(self.driver, "rejoin", late.path, "--apply")
        self.suspect = self.suspect or late
        self.repair()
        for volume in staged:
            self._stage(volume)
        return True

    def fill_pool(self):
        if not self.thin or self.pool_is_full:
            return False
        self.pool_is_full = True
        hog = f"of={self._hog()}"
        run("sh", "-c", f"dd if=/dev/zero {hog} bs=1M oflag=direct || true")
        return True

    # What an administrator does.

    def repair(self):
        if not (self.suspect or self.pool_is_full):
            return False
        self.return_disk(replugged=False)
        if self.suspect:
            headroom(self.driver, "rejoin", self.suspect.path, "--apply")
            self._await_the_legs()
            self.suspect = None
        if self.pool_is_full:
            run("blkdiscard", "--force", self._hog())
            pool = f"{self.group.name.replace('-', '--')}-pool-tpool"
            eventually(lambda: " rw " in run("dmsetup", "status", pool), 60)
            self.pool_is_full = False
            for volume in self.volumes:
                if volume.is_in_use and self.class_of[volume.id] in self.thin:
                    volume.tenant.forgive()
                    self._stage(volume)
                elif volume.staged and volume.kind != "block":
                    self._unstage(volume)
                    self._stage(volume)
        return True

    def replace_disk(self, which, how, meanwhile=None):
        """The disk that has failed, or else a healthy one. `how` is `replace`, `drain` or `forget`; the last
        two come to the same in two steps. `meanwhile` is a fault, or a user's step."""
        if self.pool_is_full or (self.suspect and not self.away and how == "forget"):
            self.repair()
        old, new = self.suspect or pick(self.group.disks, which), used_disk_of(self.layout.size)
        command = ("replace", old.path, new.path)
        if how == "forget" and self.away:
            headroom(self.driver, "forget", old.path, "--apply")
            self.write(which, which)
        elif how == "drain" and not self.thin and not self.suspect:  # A pool would grow onto the new disk.
            run("lvm", "vgextend", self.group.name, new.path)
            command = ("drain", old.path)
        headroom(self.driver, *command, "--apply", "--no-wait")
        # Its label is written by now.
        before = new.counts().written
        self.group.disks.append(new)
        match meanwhile:
            case ("cut", *_):
                self._strike(meanwhile, _begun, patience=10)
            case ("kill" | "reboot" as what, mib):
                self._await_data(new, before + mib * MIB)
                getattr(self, what)()
            case ("fail_disk" | "flicker" as what, mib):
                self._await_data(new, before + mib * MIB)
                self._upset(old, briefly=what == "flicker" or not self.redundant)
            case (what, argument) if command[0] == "replace" and not self.suspect:
                getattr(self, what)(argument)
        # Without redundancy, a volume may give errors from its disk's failure to the end of the work.
        is_shaken = self.suspect and not self.redundant
        if not is_shaken:
            self.write(which, which)
        headroom(self.driver, *command, "--apply")
        for tenant in self.rig.tenants if is_shaken else ():
            tenant.forgive()
        self.group.disks.remove(old)
        self.suspect, self.away = None, False
        assert_tidy(self.group)
        return True

    def _await_data(self, disk, written):
        """Until so much has been written to it, or the work has ended."""
        for look in range(12_000):
            if disk.counts().written >= written:
                return
            if look % 200 == 199 and "headroom.order" not in "".join(group_tags(self.group)):
                return
            time.sleep(0.01)

    def _upset(self, old, briefly):
        if self.away:
            self.return_disk(replugged=False)
            return
        old.fail()
        self.suspect, self.away, self.faults = old, True, self.faults + 1
        if briefly:
            time.sleep(1)
            self.return_disk(replugged=False)

    def visit(self, percent, unseen):
        """A volume of someone else's takes so much of the free space, fills it with noise, and goes. If it
        is `unseen`, no driver runs meanwhile. Otherwise one restarts, and must leave its bytes alone."""
        free = int(run("lvm", "vgs", "--noheadings", "-o", "vg_free_count", self.group.name))
        if self.suspect or not free:
            return False
        if unseen:
            self.driver.stop()
        name, extents = f"{self.group.name}/visitor", f"--extents={percent}%FREE"
        made = subprocess.run(
            ["lvm", "lvcreate", "-y", "-Zn", "-Wn", extents, "-n", name], capture_output=True
        )
        if not made.returncode:  # The driver may have been first.
            device = device_of(self.group, "visitor")
            data = write(device, noise(len(read(device)), next(self.serial)))
            if not unseen:
                self.driver.restart()
                time.sleep(1)
            assert read(device) == data
            run("lvm", "lvremove", "-y", name)
        if unseen:
            self.driver.start()
        return True

    def scrub(self):
        if self.suspect or not self.redundant:
            return False
        assert {each["state"] for each in as_json(self.driver, "scrub")} == {"equal"}
        return True

    def grow_pool(self, fault=None):
        """Its share is raised."""
        settings = self.classes.get("pooled")
        if not settings or settings["share"] == POOL_SHARES[-1]:
            return False
        self.repair()
        settings["share"] = POOL_SHARES[POOL_SHARES.index(settings["share"]) + 1]
        self.driver.restart(self.classes)
        if fault and fault[0] != "fail_disk":  # A pool does not grow while a disk is missing.
            self._strike(fault, _begun, patience=3)

        def has_grown():
            _, pooled = as_json(self.driver, "capacity")
            return pooled["total"] > self.totals["pooled"] and "yet to" not in (pooled["note"] or "")

        eventually(has_grown)
        self.totals["pooled"] = self.driver.figures("pooled")[0]
        await_healthy(self.driver, *(each.id for each in self.volumes if self._is_live_in_the_pool(each)))
        return True

    # What must hold.

    def check(self, legs=True):
        entries = self.driver.call("ListVolumes").entries
        conditions = {each.volume.volume_id: each.status.volume_condition for each in entries}
        assert conditions.keys() == {volume.id for volume in self.volumes}
        for condition in conditions.values():
            assert condition.abnormal or not self.away, condition
            assert "partial" not in condition.message, condition
        self._check_the_data({id_ for id_, each in conditions.items() if "filesystem" in each.message})
        if legs:
            self._check_the_legs([id_ for id_, each in conditions.items() if each.message == "healthy"])
            self._check_a_neighbour()
        for name in self.totals:
            total, available = self.driver.figures(name)
            assert total == self.totals[name]
            assert available <= self._unused(name)
            if self.away and available:
                # While one of the driver's own changes runs, the figures are those from before it.
                self.driver.await_available(0, name)

    def _check_the_data(self, stopped=()):
        for volume in (each for each in self.volumes if each.staged):
            of = self.class_of[volume.id]
            if volume.is_in_use:
                volume.tenant.check(excused=self.pool_is_full and of in self.thin)
            # A filesystem that a full pool has stopped can be read again once there is space.
            excused = self.pool_is_full and volume.id in stopped
            check_contents(volume, self.driver.staging(volume.id), excused, of in self.encrypted)

    def _check_the_legs(self, healthy):
        pooled = [id_ for id_ in healthy if self.class_of[id_] in self.thin]
        for id_ in healthy if self.redundant else ():
            if id_ not in pooled[1:]:
                check_if_healthy(self.driver, id_, thin=id_ in pooled)

    def _check_a_neighbour(self):
        """Whatever has happened to the others, a further pod can use the first tenant's volume."""
        volume = pick(self.volumes, 0)
        if volume and volume.is_in_use and volume.staged and not self.pool_is_full:
            self.driver.publish(volume.id, volume.kind)
            assert self.driver.stats(volume.id).usage[0].total == volume.size
            self.driver.unpublish(volume.id)

    def finish(self, which=0):
        """The faults end. Everything must then be whole, also without this disk, and deleting it must leave
        nothing."""
        self.repair()
        self._await_the_ledgers()
        for volume in self.volumes:
            self._stage(volume)
        await_healthy(self.driver, *(volume.id for volume in self.volumes))
        self.check()
        self._await_the_legs()
        if self.fail_disk(which):
            self.check(legs=False)
            self.repair()
        if self.encrypted:
            hidden = {each.owners[-1] for each in self.volumes if self.class_of[each.id] in self.encrypted}
            assert hidden.isdisjoint(self._owners_on_the_disks())
        for volume in self.volumes:
            if volume.is_in_use:
                volume.tenant.stop()
                volume.tenant.check()
                volume.tenant = None
        while self.volumes:
            self.delete(0)
        if self.snapshots:
            self.clone(0)
            self.check()
        while self.delete(0):
            pass
        eventually(lambda: self.group.volumes() <= {"pool", "hog"})
        self._await_the_ledgers()
        assert not [name for name in mapped_devices() - disk_names() if not re.search("-(pool|hog)", name)]
        assert not self.rig.mounts()
        assert self.thin or not self._owners_on_the_disks()

    def _owners_on_the_disks(self):
        return {int(owner) for disk in self.group.disks for owner in set(MARK.findall(read(disk.path)))}

    def _is_live_in_the_pool(self, volume):
        return volume.is_in_use and volume.staged and self.class_of[volume.id] in self.thin

    def _await_the_legs(self):
        eventually(lambda: all(set(legs) == {"A"} for legs in raid_legs().values()))

    def _unused(self, name):
        own = (each for each in self.volumes + self.snapshots if self.class_of[each.id] == name)
        return self.totals[name] - sum(each.size for each in own)

    def _await_the_ledgers(self):
        for name in self.totals:
            self.driver.await_available(self._unused(name), name)

    def _hog(self):
        run("lvm", "lvchange", "-ay", "--activationmode=partial", f"{self.group.name}/hog")
        return f"/dev/{self.group.name}/hog"


def _begun():
    """For work that the driver does by itself, with no call to wait for."""
    return lambda: None
