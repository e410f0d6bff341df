"""What is kept of a group off its disks. It tells the group from another of its name, and a listed group that
is away from one that never was."""

import logging
import os
import threading
from collections.abc import Iterable, Set
from pathlib import Path

import msgspec

from csi_driver.errors import WrongState
from csi_driver.host import files, mount_table, serials, state
from csi_driver.lvm import VolumeGroup

log = logging.getLogger(__name__)

# A label that was never written, or whose disk never returned, would otherwise stay listed for ever.
MAX_LABELS = 2048


class Known(msgspec.Struct, frozen=True, kw_only=True):
    """The file's contents. Keys are only ever added."""

    # Empty until the driver has seen the group listed.
    uuid: str = ""
    # A path for the UUID of each disk that the group has, or that it was about to be made of.
    disks: dict[str, str] = {}
    # The UUIDs that the driver has chosen for disks that are not yet in the group.
    labels: tuple[str, ...] = ()
    # By the UUID of each disk that has any. The kernel cannot tell them once the disk has failed.
    serials: dict[str, list[str]] = {}
    # The UUIDs of the disks that the group has given up.
    former: tuple[str, ...] = ()
    # The UUID of the last group of this name that was served with volumes, and of any empty ones since.
    served: tuple[str, ...] = ()


class GroupRecord:
    def __init__(self, name: str) -> None:
        self.path = state.directory() / "groups" / f"{name}.json"
        # Why the group, which is here, is not on record. It gets no new volume meanwhile.
        self.failure: str | None = None
        self._lock = threading.Lock()
        self._noted: object = None
        self._noted_served: object = None
        # What `served` would be, where the file cannot be written.
        self._unwritten: tuple[str, ...] = ()

    def read(self) -> Known:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=Known)
        except FileNotFoundError:
            return Known()
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise WrongState(f"its record {self.path} cannot be read: {error}") from error

    def why_not_kept(self) -> str | None:
        """As far as shows without writing."""
        directory = self.path.parent.resolve()
        above = (mount for mount in reversed(mount_table.table()) if directory.is_relative_to(mount.point))
        mount = max(above, key=lambda each: len(each.point.parts), default=None)
        if mount and mount.fs_type in ("tmpfs", "ramfs", "devtmpfs", "rootfs"):
            cause = "is in memory, and would not outlive a reboot"
        elif mount and mount.point == Path("/") and (mount.fs_type == "overlay" or in_container()):
            cause = "is not mounted from the host, and would not outlive this container"
        elif mount and (mount.read_only or "ro" in mount.fs_options):
            cause = "is read-only"
        else:
            return None
        return f"its record cannot be kept, as {self.path.parent.parent} {cause}"

    def note(self, vg: VolumeGroup, again: bool = False) -> None:
        """The group is here. Unless `again`, the file is looked at only if the group has other disks now."""
        with self._lock:
            noted, self._noted = self._noted, (vg.uuid, set(vg.disks))
            if noted == self._noted and not again:
                return
            old = self._read_if_sound()
            paths = {uuid: disk.path if disk.is_here else disk.last_path for uuid, disk in vg.disks.items()}
            new = Known(
                uuid=vg.uuid,
                disks={uuid: path or old.disks.get(uuid, "") for uuid, path in paths.items()},
                labels=tuple(uuid for uuid in old.labels if uuid not in vg.disks),
                serials={
                    uuid: found
                    for uuid, disk in vg.disks.items()
                    if (found := serials.of_device(disk.path) or old.serials.get(uuid))
                },
                former=old.former,
                served=old.served,
            )
            try:
                if new != old or self.failure:
                    self._write(new)
                self.failure = None
            except WrongState as error:
                # An older list of disks still says that the group exists.
                if old.uuid and not self.failure:
                    log.warning("volume group %s: %s", vg.name, error)
                else:
                    self.failure = str(error)

    def served(self) -> tuple[str, ...]:
        """The UUIDs by which the group is known, the likeliest first."""
        known = self._read_if_sound()
        return self._unwritten or known.served or (known.uuid,) * bool(known.uuid)

    def note_served(self, uuid: str, has_volumes: bool) -> None:
        """An empty group displaces none, as it may be a stranger's that came up before ours did."""
        with self._lock:
            noted, self._noted_served = self._noted_served, (uuid, has_volumes)
            if noted == self._noted_served:
                return
            old = self._read_if_sound()
            served = (uuid,) if has_volumes else tuple(dict.fromkeys((*self.served(), uuid)))
            try:
                if served != old.served:
                    self._write(msgspec.structs.replace(old, served=served))
                self._unwritten = ()
            except WrongState:  # A node need not have a place for records.
                self._unwritten = served

    def add_label(self, uuid: str) -> None:
        """Before it is written to a disk."""
        with self._lock:
            old = self.read()
            self._write(msgspec.structs.replace(old, labels=(*old.labels, uuid)[-MAX_LABELS:]))

    def set_former(self, add: Set[str], members: Set[str]) -> None:
        """`members` are the group's disks now, which an administrator may have added again."""
        with self._lock:
            old = self.read()
            former = tuple(uuid for uuid in dict.fromkeys((*old.former, *add)) if uuid not in members)
            if former != old.former:
                self._write(msgspec.structs.replace(old, former=former[-MAX_LABELS:]))

    def path_of(self, uuid: str) -> str:
        return self._read_if_sound().disks.get(uuid, "")

    def serials_of(self, uuid: str) -> list[str]:
        return self._read_if_sound().serials.get(uuid, [])

    def _read_if_sound(self) -> Known:
        try:
            return self.read()
        except WrongState:
            return Known()

    def are_former(self, uuids: Iterable[str]) -> bool:
        return set(uuids) <= set(self._read_if_sound().former)

    def begin(self, disks: dict[str, str]) -> None:
        """Before the group is made of these. From then on it may exist, unless they all show otherwise."""
        with self._lock:
            self._write(msgspec.structs.replace(self.read(), disks=disks))

    def _write(self, known: Known) -> None:
        if cause := self.why_not_kept():
            raise WrongState(cause)
        try:
            files.replace_durably(self.path, msgspec.json.format(msgspec.json.encode(known)) + b"\n")
        except OSError as error:
            raise WrongState(f"its record cannot be kept in {self.path}: {error.strerror}") from error


def in_container() -> bool:
    marks = (Path("/.dockerenv"), Path("/run/.containerenv"))
    return "KUBERNETES_SERVICE_HOST" in os.environ or any(mark.exists() for mark in marks)
