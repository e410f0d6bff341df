"""Taking down processes, mounts and mapped devices, in whatever state a test left them. LVM is not asked."""

import contextlib
import fcntl
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.lab.disks import dmsetup, mapped_devices, run, settle

_FITHAW = 0xC0045878
_DEADLINE_SECONDS = 120
_NOT_GROUPS = {"mapper", "block", "char", "disk", "fd"}


class Process(NamedTuple):
    name: str
    parent: int


def processes():
    """By ID, those that have not ended."""
    found = {}
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit():
            with contextlib.suppress(OSError):
                head, _, tail = (entry / "stat").read_text().rpartition(") ")
                state, parent, *_ = tail.split()
                if state != "Z" or len(list((entry / "task").iterdir())) > 1:
                    found[int(entry.name)] = Process(head.partition("(")[2], int(parent))
    return found


def end_processes(drivers, older, mounts):
    """Kill the drivers, what they started, and what earlier drivers left running.

    A process that waits for a device dies only once the device answers, so each is made to.
    """
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while True:
        now = processes()
        orphans = {pid for pid, each in now.items() if each.parent == 1 and not _is_the_hosts(pid, each)}
        doomed = (drivers & now.keys()) | (orphans - older)
        while children := {pid for pid, each in now.items() if each.parent in doomed} - doomed:
            doomed |= children
        for pid in doomed:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if doomed:
            time.sleep(0.05)
        _resume_devices()
        _fail_volumes_of_full_pools()
        _cut_moves_off()
        for point in mounts():
            _thaw(point)
        if not doomed:
            return
        assert time.monotonic() < deadline, f"these do not die: {[now[pid] for pid in doomed]}"


def _is_the_hosts(pid, process):
    """udev, or another of systemd's services than the one that runs the tests."""
    with contextlib.suppress(OSError):
        cgroup = Path(f"/proc/{pid}/cgroup").read_text()
        return process.name == "systemd-udevd" or ("/system.slice/" in cgroup and "lab.service" not in cgroup)
    return False


def _top_down():
    """Each mapped device's name and its directory in /sys, before those of the devices under it."""

    def depth(device):
        return 1 + max((depth(holder.resolve()) for holder in (device / "holders").iterdir()), default=0)

    while True:
        # A program that is about to die may still remove one.
        with contextlib.suppress(OSError):
            devices = sorted(Path("/sys/block").glob("dm-*"), key=depth)
            return {(device / "dm/name").read_text().strip(): device for device in devices}


def _resume_devices():
    for name, device in reversed(_top_down().items()):
        with contextlib.suppress(OSError):
            if (device / "dm/suspended").read_text().strip() == "1":
                # A table that was loaded and never used would not outlive a reboot.
                _try_dmsetup("clear", name)
                _try_dmsetup("resume", name)


def _try_dmsetup(*arguments):
    """For a step that is tried again, or whose failure a later step reports."""
    with contextlib.suppress(AssertionError):
        return dmsetup("--noudevsync", *arguments)
    return ""


def _fail_volumes_of_full_pools():
    """Their writes would wait a minute for space."""
    devices = _top_down()
    for name, device in devices.items():
        if name.endswith("-tpool") and "out_of_data_space" in _try_dmsetup("status", "--noflush", name):
            for holder in (device / "holders").iterdir():
                volume = (holder / "dm/name").read_text().strip()
                _try_dmsetup("wipe_table", "--force", "--noflush", "--nolockfs", volume)


def _cut_moves_off():
    """The mirror of a move holds a write that a failed disk has missed, until a driver decides."""
    for name in (each for each in _top_down() if each.startswith("headroom.move-")):
        # The unmount that follows may be the first to write.
        if "mirror" in _try_dmsetup("status", "--noflush", name).split():
            _try_dmsetup("wipe_table", "--force", "--noflush", "--nolockfs", name)


def _thaw(point):
    # It is an error if the filesystem is not frozen, or if this is a raw volume.
    with contextlib.suppress(OSError):
        descriptor = os.open(point, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.ioctl(descriptor, _FITHAW)
        finally:
            os.close(descriptor)


def unmount(points):
    if points:
        run("umount", "--no-canonicalize", *reversed(points))


def _release_frozen_filesystem(device):
    """One that was unmounted while frozen keeps its device open, and must be mounted to be thawed."""
    with tempfile.TemporaryDirectory() as point:
        if subprocess.run(["mount", f"/dev/{device.name}", point], capture_output=True).returncode == 0:
            _thaw(point)
            unmount([point])


def detach_loops():
    if any(Path("/sys/block").glob("loop*/loop")):
        run("losetup", "--detach-all")


def remove_mappings(keep):
    for attempt in range(8):
        # udev may have a device open, or be activating a group.
        settle()
        devices = {name: device for name, device in _top_down().items() if name not in keep}
        if not devices:
            break
        if attempt == 4:
            for device in devices.values():
                if not any((device / "holders").iterdir()):
                    _release_frozen_filesystem(device)
        time.sleep(0.1 * attempt)
        _try_dmsetup("remove", *devices)
    assert mapped_devices() <= keep, dmsetup("info", "--columns")
    _remove_stale_nodes()
    # LVM's notes of which disks and groups it has seen since the boot.
    for note in (*Path("/run/lvm").glob("*_online/*"), *Path("/run/lvm").glob("pvs_lookup/*")):
        note.unlink(missing_ok=True)


def _remove_stale_nodes():
    """/dev starts empty at a boot."""
    present = {"control", *mapped_devices()}
    for node in Path("/dev/mapper").iterdir():
        if node.name not in present:
            node.unlink(missing_ok=True)
    for directory in Path("/dev").iterdir():
        if directory.name not in _NOT_GROUPS and directory.is_dir():
            stale = [link for link in directory.iterdir() if not link.exists()]
            for link in stale:
                link.unlink(missing_ok=True)
            if stale and not any(directory.iterdir()):
                directory.rmdir()
