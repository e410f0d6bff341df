"""A node on a bad day: steps that a user or a fault takes, and what must hold after each.

Every step can be taken in every state. One that does not apply does nothing, and returns False. Volumes and
disks are chosen by any number, which is taken modulo how many there are.
"""

import itertools
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from tests.lab.commands import as_json, headroom
from tests.lab.contents import MARK, PAGE, PIECE, Volume, check_contents, read
from tests.lab.disks import disk_names, disk_of, mapped_devices, run
from tests.lab.driver import Code, eventually
from tests.lab.mishaps import make_mirrored_pool, raid_legs
from tests.lab.rig import class_on, write
from tests.lab.upkeep import assert_tidy
from tests.pools import MIB, MIRROR, THIN, striped

# With as many disks as legs, every volume has a leg on every disk.
LAYOUTS = {
    "raid1": (MIRROR, 2),
    "raid10": (striped("raid10", 2), 4),
    "raid5": (striped("raid5", 2), 3),
    "thin": (THIN | {"overprovision": 8}, 2),
    # Half of each disk is this class's, and half is a pool that the driver makes.
    "halves": (MIRROR, 2),
    "encrypted": (MIRROR, 2),
}
OWN_POOL = THIN | {"overprovision": 8, "backing": MIRROR}
MAX_VOLUMES, MAX_SNAPSHOTS = 3, 1
FIRST_BYTES, MAX_BYTES = 2 * MIB, 6 * MIB
POOL_MIB = 32
_DIRTY_DEGRADED = Path("/sys/module/md_mod/parameters/start_dirty_degraded")
_NO_SPACE_SECONDS = Path("/sys/module/dm_thin_pool/parameters/no_space_timeout")


class BadDay:
    def __init__(self, rig, layout):
        settings, legs = LAYOUTS[layout]
        self.rig = rig
        self.extents = 24 if layout in ("halves", "encrypted") else 12
        self.encrypted = layout == "encrypted"
        self.group = rig.group(*[self.extents] * legs, options=["--physicalextentsize=1m"])
        classes = {"main": class_on(self.group, settings, maxVolumes=10, encrypted=self.encrypted)}
        if layout == "thin":
            make_mirrored_pool(self.group, POOL_MIB)
        elif layout == "halves":
            classes["main"]["share"] = "50%"
            classes["pooled"] = class_on(self.group, OWN_POOL, maxVolumes=10, share="50%")
        self.thin = {name for name, each in classes.items() if each["layout"]["type"] == "thin"}
        self.driver = rig.driver(classes)
        self.driver.secrets = {"passphrase": "one", "previousPassphrase": "other"} if self.encrypted else {}
        if self.thin:
            eventually(lambda: all(self.driver.figures(name)[1] for name in classes))
            eventually(lambda: not any("a" in legs for legs in raid_legs().values()))
            pool = f"{self.group.name}/pool"
            size = run("lvm", "lvs", "--noheadings", "--units=b", "-o", "lv_size", pool).strip()
            run("lvm", "lvcreate", "-an", "-V", size, "-n", "hog", f"--thinpool={pool}")
            # A minute by default.
            _NO_SPACE_SECONDS.write_text("1")
        self.totals = {name: self.driver.figures(name)[0] for name in classes}
        # By ID. A copy is of its source's class.
        self.class_of = {}
        self.volumes, self.snapshots, self.serial = [], [], itertools.count(1)
        # The disk that has failed since the last repair, and whether it is away now.
        self.suspect, self.away = None, False
        self.pool_is_full, self.faults = False, 0

    def close(self):
        _DIRTY_DEGRADED.write_text("0")
        _NO_SPACE_SECONDS.write_text("60")

    # What users do. `fault` strikes so many seconds into the call, which is then repeated.

    def create(self, kind, fault=None):
        return self._create(kind, FIRST_BYTES, None, fault)

    def create_if_empty(self):
        """Faults find little on a node without a volume."""
        if self.volumes:
            return False
        self.repair()
        return self.create("block")

    def clone(self, which, fault=None):
        source = _pick(self.volumes + self.snapshots, which)
        return bool(source) and self._create(source.kind, source.size, source, fault)

    def _create(self, kind, size, source, fault):
        if len(self.volumes) >= MAX_VOLUMES:
            return False
        number = next(self.serial)
        origin = source and source.id
        of = self.class_of[origin] if source else self._emptiest_class()
        made = self._call(lambda: self.driver.create(str(number), size, kind, of, origin), fault, source)
        if made:
            self.class_of[made.volume_id] = of
            owners, pieces = (source.owners, dict(source.pieces)) if source else ((), {})
            self.volumes.append(Volume(made.volume_id, kind, size, (*owners, number), pieces))
            self._stage(self.volumes[-1])
            self.write(len(self.volumes) - 1, number)
        return True

    def write(self, which, where):
        volume = _pick([each for each in self.volumes if each.staged], which)
        if not volume:
            return False
        mark = b"<<%06d:%05d>>" % (volume.owners[-1], next(self.serial))
        data = mark * (PIECE // len(mark))
        if volume.kind == "block":
            self._write_raw(volume, where % (volume.size // PIECE) * PIECE, data)
        else:
            self._write_file(volume, str(where % 6), data)
        return True

    def _write_raw(self, volume, offset, data):
        try:
            write(self._node(volume), data, offset)
        except OSError:
            assert self.pool_is_full
            old, now = (
                volume.pieces.get(offset, bytes(PIECE)),
                read(self._node(volume))[offset : offset + PIECE],
            )
            pages = (slice(at, at + PAGE) for at in range(0, PIECE, PAGE))
            assert all(now[page] in (old[page], data[page]) for page in pages)
            data = now
        volume.pieces[offset] = data

    def _write_file(self, volume, name, data):
        volume.pieces.pop(name, None)
        try:
            write(self.driver.staging(volume.id) / name, data)
            directory = os.open(self.driver.staging(volume.id), os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)
        except OSError:
            assert self.pool_is_full
        else:
            volume.pieces[name] = data

    def snapshot(self, which, fault=None):
        source = _pick(self.volumes, which)
        if not source or len(self.snapshots) >= MAX_SNAPSHOTS:
            return False
        name, faults = str(next(self.serial)), self.faults
        self._call(lambda: self.driver.snapshot(name, source.id, wait=False), fault)
        # A call that ends in an error may still leave one, which has failed or holds this same moment.
        for id_ in self.driver.snapshots():
            pieces, self.class_of[id_] = dict(source.pieces), self.class_of[source.id]
            self.snapshots.append(Volume(id_, source.kind, source.size, source.owners, pieces, False, faults))
        return True

    def grow(self, which, fault=None):
        volume = _pick([each for each in self.volumes if each.staged and each.size < MAX_BYTES], which)
        if not volume:
            return False

        def call():
            self._stage(volume)
            return volume.staged and self.driver.expand(volume.id, volume.size + FIRST_BYTES)

        self._call(call, fault)
        size = self.driver.volumes()[volume.id].capacity_bytes
        assert size in (volume.size, volume.size + FIRST_BYTES)
        volume.size = size
        return True

    def toggle_staging(self, which):
        if not (volume := _pick(self.volumes, which)):
            return False
        if volume.staged:
            self._unstage(volume)
            # Each volume's next stage changes its passphrase.
            secrets = self.driver.secrets
            self.driver.secrets = dict(zip(secrets, reversed(secrets.values()), strict=True))
        else:
            self._stage(volume)
        return True

    def delete(self, which, fault=None):
        if not (volume := _pick(self.volumes + self.snapshots, which)):
            return False
        if volume.staged:
            self._unstage(volume)
        (self.volumes if volume in self.volumes else self.snapshots).remove(volume)
        self._call(lambda: self.driver.delete(volume.id), fault, must_succeed=True)
        return True

    # Faults.

    def fail_disk(self, which):
        """Another disk fails only once the first one's legs are whole again: no more is promised."""
        if self.away:
            return False
        if self.suspect is None:
            self.suspect = _pick(self.group.disks, which)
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
                assert _code_of(lambda volume=volume: self.driver.delete(volume.id)) == Code.UNAVAILABLE
            # With the driver stopped, as a disk that comes late is a fault of its own.
            self.driver.stop()
            for disk in working:
                disk.recover()
            self.driver.start()
        for volume in self.volumes:
            if volume.staged:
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
            eventually(lambda: all(set(legs) == {"A"} for legs in raid_legs().values()), 60)
            self.suspect = None
        if self.pool_is_full:
            run("blkdiscard", "--force", self._hog())
            pool = f"{self.group.name.replace('-', '--')}-pool-tpool"
            eventually(lambda: " rw " in run("dmsetup", "status", pool), 60)
            self.pool_is_full = False
            for volume in self.volumes:
                if volume.staged and volume.kind != "block":
                    self._unstage(volume)
                    self._stage(volume)
        return True

    def replace_disk(self, which, how, fault=None):
        """The disk that has failed, or else a healthy one. `how` is `replace`, `drain` or `forget`; the last
        two come to the same in two steps. `fault` strikes so many seconds into the work."""
        if self.pool_is_full or (self.suspect and not self.away and how == "forget"):
            self.repair()
        old, new = self.suspect or _pick(self.group.disks, which), disk_of(self.extents)
        command = ("replace", old.path, new.path)
        if how == "forget" and self.away:
            headroom(self.driver, "forget", old.path, "--apply")
            self.write(which, which)
        elif how == "drain" and not self.thin and not self.suspect:  # A pool would grow onto the new disk.
            run("lvm", "vgextend", self.group.name, new.path)
            command = ("drain", old.path)
        headroom(self.driver, *command, "--apply", "--no-wait")
        self.group.disks.append(new)
        self.write(which, which)
        if fault:
            what, seconds, *_ = fault
            time.sleep(4 * seconds)
            if what != "fail_disk":
                getattr(self, what)()
            elif self.away:
                self.return_disk(replugged=False)
            else:
                self.suspect = old
                self.fail_disk(which)
        headroom(self.driver, *command, "--apply")
        self.group.disks.remove(old)
        self.suspect, self.away = None, False
        assert_tidy(self.group)
        return True

    def scrub(self):
        if self.suspect or not self.volumes:
            return False
        # A write that is in flight may differ between legs, but none is, since each is synced.
        assert {each["state"] for each in as_json(self.driver, "scrub")} == {"equal"}
        return True

    # What must hold.

    def check(self):
        entries = self.driver.call("ListVolumes").entries
        conditions = {each.volume.volume_id: each.status.volume_condition for each in entries}
        assert conditions.keys() == {volume.id for volume in self.volumes}
        arrays = raid_legs()
        for volume in self.volumes:
            condition = conditions[volume.id]
            assert condition.abnormal or not self.away, condition
            assert "partial" not in condition.message, condition
            if condition.message == "healthy":
                name = "pool_t" if self.class_of[volume.id] in self.thin else volume.id.partition(".")[0]
                assert {letter for array in arrays if name in array for letter in arrays[array]} == {"A"}, (
                    arrays
                )
            if volume.staged:
                # A filesystem that a full pool has stopped can be read again once there is space.
                excused = self.pool_is_full and "filesystem" in condition.message
                check_contents(volume, self.driver.staging(volume.id), excused, self.encrypted)
        for name in self.totals:
            total, available = self.driver.figures(name)
            assert total == self.totals[name]
            assert available <= self._unused(name)
            if self.away and available:
                # While one of the driver's own changes runs, the figures are those from before it.
                self.driver.await_available(0, name)

    def finish(self):
        """The faults end. Everything must then be whole, and deleting it must leave nothing."""
        self.repair()
        self._await_the_ledgers()
        for volume in self.volumes:
            self._stage(volume)
        ids = [volume.id for volume in self.volumes]
        eventually(lambda: all(self.driver.condition(id_).message == "healthy" for id_ in ids), 60)
        self.check()
        assert not (self.encrypted and any(MARK.search(read(disk.path)) for disk in self.group.disks))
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
        assert self.thin or not any(MARK.search(read(disk.path)) for disk in self.group.disks)

    def _unused(self, name):
        own = (each for each in self.volumes + self.snapshots if self.class_of[each.id] == name)
        return self.totals[name] - sum(each.size for each in own)

    def _await_the_ledgers(self):
        for name in self.totals:
            self.driver.await_available(self._unused(name), name)

    def _emptiest_class(self):
        return min(self.totals, key=[self.class_of[each.id] for each in self.volumes].count)

    def _call(self, call, fault, source=None, must_succeed=False):
        """The answer, or None for a refusal that a fault explains."""
        faults_before = source.faults_before if source in self.snapshots else self.faults
        if fault:
            what, seconds, *arguments = fault
            with ThreadPoolExecutor(1) as pool:
                first = pool.submit(_code_of, call)
                time.sleep(seconds)
                if what == "reboot":
                    self.driver.stop()
                    first.result()
                getattr(self, what)(*arguments)
                first.result()
        for last in (False, True):
            try:
                return call()
            except grpc.RpcError as error:
                # A failed clone is reported once, and the next call starts anew.
                failed_copy = "the copy of" in error.details() and self.faults > faults_before
                if not last and (failed_copy or error.code() == Code.ABORTED):
                    continue
                if must_succeed or not (failed_copy or self._explains(error.details())):
                    raise
                break
        return None

    def _explains(self, refusal):
        return bool(self.suspect and re.search("missing the disk|lost leg", refusal)) or (
            self.pool_is_full and "pool" in refusal
        )

    def _stage(self, volume):
        volume.staged = False
        try:
            self.driver.stage(volume.id, volume.kind)
        except grpc.RpcError as error:
            if self.suspect and str(_DIRTY_DEGRADED) in error.details():
                _DIRTY_DEGRADED.write_text("1")
                self.driver.stage(volume.id, volume.kind)
                _DIRTY_DEGRADED.write_text("0")
            elif self.pool_is_full and "thin pool pool is out of space" in error.details():
                return
            else:
                raise
        volume.staged = True

    def _unstage(self, volume):
        self.driver.unstage(volume.id)
        volume.staged = False

    def _node(self, volume):
        return self.driver.staging(volume.id) / "headroom-device"

    def _hog(self):
        run("lvm", "lvchange", "-ay", "--activationmode=partial", f"{self.group.name}/hog")
        return f"/dev/{self.group.name}/hog"


def _pick(among, which):
    return among[which % len(among)] if among else None


def _code_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code()
    return Code.OK
