"""The node of a bad day, and what its users do. tests/lab/bad_day.py adds the faults and the checks."""

import contextlib
import dataclasses
import itertools
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import grpc

from csi_driver.host.kernel import CGROUP_ROOT as ROOT_CGROUP
from tests.lab import cgroups
from tests.lab.contents import PAGE, PIECE, Volume, read
from tests.lab.disks import disk_of, run
from tests.lab.driver import Code, eventually, patiently
from tests.lab.faults import Countdown
from tests.lab.mishaps import make_mirrored_pool, raid_legs
from tests.lab.rig import class_on, write
from tests.pools import LINEAR, MIB, MIRROR, THIN, striped


class Layout(NamedTuple):
    disks: int
    # Of each disk, in 4 MiB.
    size: int
    classes: dict
    # Whether the driver takes the disks as blank. Between their ends they hold noise all the same.
    is_blank: bool = False


RAID5, POOL = striped("raid5", 2), THIN | {"overprovision": 8}
# A pool that the driver makes starts with the first of these shares, and is given the others one by one.
POOL_SHARES = ("35%", "40%", "45%", "50%")


def _beside_a_pool(layout, **settings):
    return {
        "main": {"layout": layout, "share": "50%"} | settings,
        "pooled": {"layout": POOL | {"backing": layout}, "share": POOL_SHARES[0]},
    }


# With as many disks as legs, every RAID volume has a leg on every disk.
LAYOUTS = {
    "raid1": Layout(2, 14, {"main": {"layout": MIRROR}}),
    "raid10": Layout(4, 12, {"main": {"layout": striped("raid10", 2)}}),
    "raid5": Layout(3, 12, {"main": {"layout": RAID5}}),
    "thin": Layout(2, 12, {"main": {"layout": POOL}}),
    "halves": Layout(2, 28, _beside_a_pool(MIRROR)),
    "encrypted": Layout(2, 24, {"main": {"layout": MIRROR, "encrypted": True}}),
    "linear": Layout(2, 12, {"main": {"layout": LINEAR}}),
    "parity": Layout(3, 24, _beside_a_pool(RAID5, encrypted=True)),
    "blank-raid1": Layout(2, 30, _beside_a_pool(MIRROR), is_blank=True),
    "blank-raid5": Layout(3, 14, {"main": {"layout": RAID5}}, is_blank=True),
    "blank-raid10": Layout(4, 14, {"main": {"layout": striped("raid10", 2)}}, is_blank=True),
}
# Beside the volume of each class's tenant.
MAX_VOLUMES, MAX_SNAPSHOTS = 2, 1
FIRST_BYTES, MAX_BYTES = 2 * MIB, 6 * MIB
TENANT_BYTES = 3 * MIB // 2
POOL_MIB = 32
CEILINGS = {"writeIOPS": "30", "writeBPS": "8Mi"}
_DIRTY_DEGRADED = Path("/sys/module/md_mod/parameters/start_dirty_degraded")
_NO_SPACE_SECONDS = Path("/sys/module/dm_thin_pool/parameters/no_space_timeout")


class Users:
    def __init__(self, rig, layout):
        self.rig, self.layout, self._undo = rig, LAYOUTS[layout], contextlib.ExitStack()
        sizes = [self.layout.size] * self.layout.disks
        make = _taken_blank if self.layout.is_blank else _made_by_hand
        self.group = make(rig, sizes)
        self.classes = classes = {
            name: class_on(self.group, maxVolumes=10, **each) for name, each in self.layout.classes.items()
        }
        self.redundant = classes["main"]["layout"] != LINEAR
        self.thin = {name for name, each in classes.items() if each["layout"]["type"] == "thin"}
        self.encrypted = {name for name, each in classes.items() if each.get("encrypted")}
        if layout == "thin":
            make_mirrored_pool(self.group, POOL_MIB)
        self.countdown = Countdown(rig.directory)
        self.driver = rig.driver(classes, environment=self.countdown.environment)
        self.driver.secrets = {"passphrase": "one", "previousPassphrase": "other"} if self.encrypted else {}
        if self.thin:
            eventually(lambda: all(self.driver.figures(name)[1] for name in classes))
            eventually(lambda: not any("a" in legs for legs in raid_legs().values()))
            # It is as large as the pool can become.
            size = f"{POOL_MIB if layout == 'thin' else 2 * self.layout.size * (self.layout.disks - 1)}m"
            run("lvm", "lvcreate", "-an", "-V", size, "-n", "hog", f"--thinpool={self.group.name}/pool")
            # A minute by default.
            _NO_SPACE_SECONDS.write_text("1")
        self.totals = {name: self.driver.figures(name)[0] for name in classes}
        # By ID. A copy is of its source's class.
        self.class_of = {}
        self.volumes, self.snapshots, self.serial = [], [], itertools.count(1)
        # The disk that has failed since the last repair, and whether it is away now.
        self.suspect, self.away = None, False
        self.pool_is_full, self.faults = False, 0

    def open(self):
        """Each class gets a tenant, whose volume stays staged all day. The first has ceilings."""
        # This process stands for all pods.
        pods = self._undo.enter_context(cgroups.made("kubepods"))
        (pods / "cgroup.procs").write_text("0")
        self._undo.callback((ROOT_CGROUP / "cgroup.procs").write_text, "0")
        for of in self.classes:
            self._create("block", FIRST_BYTES, None, None, held=of == "main", with_tenant=True)

    def close(self):
        _DIRTY_DEGRADED.write_text("0")
        _NO_SPACE_SECONDS.write_text("60")
        self._undo.close()

    # `fault` strikes during the call, which is then repeated.

    def create(self, kind, held=False, fault=None):
        """With `held`, it has ceilings. A filesystem does not outlive an error of its only disk."""
        return self._create(kind if self.redundant else "block", FIRST_BYTES, None, fault, held)

    def clone(self, which, fault=None):
        source = pick(self.volumes + self.snapshots, which)
        return bool(source) and self._create(source.kind, source.size, source, fault)

    def _create(self, kind, size, source, fault, held=False, with_tenant=False):
        if len(self.volumes) >= MAX_VOLUMES + len(self.classes):
            return False
        number, copy_of = next(self.serial), self._copier(source)
        origin = source and source.id
        of = self.class_of[origin] if source else self._emptiest_class()
        parameters = {"class": of} | (CEILINGS if held else {})
        made = self._call(
            lambda: self.driver.create(str(number), size, kind, of, origin, parameters=parameters),
            fault,
            source,
        )
        if made:
            self.class_of[made.volume_id] = of
            volume = copy_of(made.volume_id) if source else Volume(made.volume_id, kind, size, ())
            volume.owners += (number,)
            self.volumes.append(volume)
            self._stage(volume)
            if with_tenant:
                volume.tenant = self.rig.tenant(self._node(volume), TENANT_BYTES, number)
            self.write(len(self.volumes) - 1, number)
        return True

    def _copier(self, source):
        """Call it before a copy is asked for, and its result afterwards, for what that copy must hold."""
        earliest, faults = source and source.is_in_use and source.tenant.moment, self.faults

        def copy_of(id_):
            between = (earliest, source.tenant.moment) if earliest else source.copied_between
            changes = {"pieces": dict(source.pieces), "staged": False, "faults_before": faults}
            return dataclasses.replace(source, id=id_, copied_between=between, **changes)

        return copy_of

    def write(self, which, where):
        volume = pick([each for each in self.volumes if each.staged], which)
        if not volume:
            return False
        mark = b"<<%06d:%05d>>" % (volume.owners[-1], next(self.serial))
        data = mark * (PIECE // len(mark))
        if volume.kind == "block":
            self._write_raw(volume, pick(range(volume.first_piece, volume.size, PIECE), where), data)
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
        source = pick(self.volumes, which)
        if not source or len(self.snapshots) >= MAX_SNAPSHOTS:
            return False
        name, copy_of = str(next(self.serial)), self._copier(source)
        self._call(lambda: self.driver.snapshot(name, source.id, wait=False), fault)
        # A call that ends in an error may still leave one, which has failed or holds this same moment.
        for id_ in self.driver.snapshots():
            self.class_of[id_] = self.class_of[source.id]
            self.snapshots.append(copy_of(id_))
        return True

    def grow(self, which, fault=None):
        volume = pick([each for each in self.volumes if each.staged and each.size < MAX_BYTES], which)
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
        if not (volume := pick([each for each in self.volumes if not each.is_in_use], which)):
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
        volume = pick([each for each in self.volumes + self.snapshots if not each.is_in_use], which)
        if not volume:
            return False
        if volume.staged:
            self._unstage(volume)
        (self.volumes if volume in self.volumes else self.snapshots).remove(volume)
        self._call(lambda: self.driver.delete(volume.id), fault, must_succeed=True)
        return True

    def _emptiest_class(self):
        return min(self.totals, key=[self.class_of[each.id] for each in self.volumes].count)

    def _call(self, call, fault, source=None, must_succeed=False):
        """The answer, or None for a refusal that a fault explains."""
        faults_before = source.faults_before if source in self.snapshots else self.faults
        if fault:
            with ThreadPoolExecutor(1) as pool:
                self._strike(fault, lambda: pool.submit(code_of, call).result)
        for last in (False, True):
            try:
                return patiently(call)
            except grpc.RpcError as error:
                # A failed clone is reported once, and the next call starts anew.
                failed_copy = "the copy of" in error.details() and self.faults > faults_before
                if not last and failed_copy:
                    continue
                if must_succeed or not (failed_copy or self._explains(error.details())):
                    raise
                break
        return None

    def _strike(self, fault, begin, patience=1):
        """`begin` starts the work, and gives a function that waits for it. A `cut` kills the driver and its
        lvm at the Nth commit, or `patience` seconds after the work. Others strike after so many seconds."""
        what, when, *arguments = fault
        if what == "cut":
            self.countdown.start(when, self.driver.pid)
            begin()()
            self.countdown.end(patience)
            what = arguments.pop()
            getattr(self, what)()
            return
        wait = begin()
        time.sleep(when)
        if what == "reboot":
            self.driver.stop()
            wait()
        getattr(self, what)(*arguments)
        wait()

    def _explains(self, refusal):
        return bool(self.suspect and re.search("missing the disk|lost leg", refusal)) or (
            self.pool_is_full and "pool" in refusal
        )

    def _stage(self, volume):
        volume.staged = False
        try:
            patiently(lambda: self.driver.stage(volume.id, volume.kind))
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
        if volume.is_in_use:
            volume.tenant.start()

    def _unstage(self, volume):
        self.driver.unstage(volume.id)
        volume.staged = False

    def _node(self, volume):
        return self.driver.staging(volume.id) / "headroom-device"


def _made_by_hand(rig, sizes):
    return rig.group(*sizes, options=["--physicalextentsize=1m"], noisy=True)


def _taken_blank(rig, sizes):
    """A group of the driver's own would have larger extents, so it extends one whose first disk then goes.
    It is stopped long before it has read the disks."""
    group = rig.blank_group(*sizes)
    for disk in group.disks:
        disk.fill_with_noise(blank_ends=True)
    first = disk_of(1)
    run("lvm", "vgcreate", "--physicalextentsize=1m", group.name, first.path)
    slow = {group.name: group.listed[group.name] | {"backgroundRate": "1Mi"}}
    driver = rig.driver({"main": class_on(group, maxVolumes=10)}, groups=slow)
    eventually(lambda: "extended volume group" in driver.log)
    driver.stop()
    run("lvm", "vgreduce", group.name, first.path)
    return group


def pick(among, which):
    return among[which % len(among)] if among else None


def code_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code()
    return Code.OK
