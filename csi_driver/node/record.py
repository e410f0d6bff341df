"""What is kept of a group off its disks. It tells the group from another of its name, and a listed group that
is away from one that never was."""

import logging
import os
import threading
from collections.abc import Collection, Iterable, Set
from pathlib import Path

import msgspec

from csi_driver.errors import WrongState
from csi_driver.host import devices, files, kernel, mount_table, serials, state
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
    # By UUID, the extents that each disk had when it last filled its device.
    full: dict[str, int] = {}
    # The kernel's ID of the boot in which the group was last here.
    boot: str = ""
    # What this node was called in the group's `owner` tag.
    owner: str = ""
    # The UUIDs of the groups of this name that were given up.
    forgotten: tuple[str, ...] = ()
    # The other nodes that have made volumes which were imported.
    makers: tuple[str, ...] = ()

    @property
    def has_group(self) -> bool:
        return bool(self.uuid or self.disks or self.served)

    def without_group(self, uuids: Iterable[str]) -> "Known":
        forgotten = tuple(dict.fromkeys((*self.forgotten, *uuids)))[-MAX_LABELS:]
        return Known(labels=self.labels, former=self.former, forgotten=forgotten)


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
            noted, self._noted = (
                self._noted,
                (vg.uuid, {uuid: disk.extents for uuid, disk in vg.disks.items()}),
            )
            if noted == self._noted and not again:
                return
            old = self.read_if_sound()
            paths = {uuid: disk.path if disk.is_here else disk.last_path for uuid, disk in vg.disks.items()}
            new = msgspec.structs.replace(
                old,
                uuid=vg.uuid,
                disks={uuid: path or old.disks.get(uuid, "") for uuid, path in paths.items()},
                labels=tuple(uuid for uuid in old.labels if uuid not in vg.disks),
                serials={
                    uuid: found
                    for uuid, disk in vg.disks.items()
                    if (found := serials.of_device(disk.path) or old.serials.get(uuid))
                },
                full={
                    uuid: disk.extents if _fills_its_device(vg, uuid) else old.full.get(uuid, 0)
                    for uuid, disk in vg.disks.items()
                },
                boot=kernel.boot_id(),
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
        known = self.read_if_sound()
        return self._unwritten or known.served or (known.uuid,) * bool(known.uuid)

    def own_among(self, uuids: Collection[str]) -> str | None:
        """Of several groups of this name. A crash can keep one that was just made anew from its record."""
        if served := self.served():
            return next((uuid for uuid in served if uuid in uuids), None)
        others = set(uuids).difference(self.read_if_sound().forgotten)
        return others.pop() if len(others) == 1 else None

    def note_served(self, uuid: str, has_volumes: bool, owner: str) -> None:
        """An empty group displaces none, as it may be a stranger's that came up before ours did."""
        with self._lock:
            noted, self._noted_served = self._noted_served, (uuid, has_volumes, owner)
            if noted == self._noted_served:
                return
            old = self.read_if_sound()
            served = (uuid,) if has_volumes else tuple(dict.fromkeys((*self.served(), uuid)))
            try:
                if (served, owner) != (old.served, old.owner):
                    self._write(msgspec.structs.replace(old, served=served, owner=owner))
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

    def give_up(self, uuids: Iterable[str]) -> None:
        """From now on the group counts as one that has never been here."""
        with self._lock:
            self._write(self.read_if_sound().without_group(uuids))
            self._noted = self._noted_served = None

    def expect(self, uuid: str, makers: Iterable[str], owner: str) -> None:
        """Before the volumes that these nodes have made are imported, into or as the group of this UUID.
        `owner` is the tag that it is to get, if any."""
        with self._lock:
            old = self.read()
            self._write(
                msgspec.structs.replace(
                    old,
                    served=tuple(dict.fromkeys((uuid, *old.served))),
                    forgotten=tuple(each for each in old.forgotten if each != uuid),
                    owner=owner or old.owner,
                    makers=tuple(sorted({*old.makers, *makers})),
                )
            )

    @property
    def is_sound(self) -> bool:
        try:
            return bool(self.read())
        except WrongState:
            return False

    @property
    def is_given_up(self) -> bool:
        """And no group has taken its place yet."""
        known = self.read_if_sound()
        return bool(known.forgotten) and not known.uuid and not self.served()

    def path_of(self, uuid: str) -> str:
        return self.read_if_sound().disks.get(uuid, "")

    def serials_of(self, uuid: str) -> list[str]:
        return self.read_if_sound().serials.get(uuid, [])

    def read_if_sound(self) -> Known:
        try:
            return self.read()
        except WrongState:
            return Known()

    def are_former(self, uuids: Iterable[str]) -> bool:
        return set(uuids) <= set(self.read_if_sound().former)

    def begin(self, disks: dict[str, str]) -> None:
        """Before the group is made of these. From then on it may exist, unless they all show otherwise."""
        with self._lock:
            self._write(msgspec.structs.replace(self.read(), disks=disks, boot=kernel.boot_id()))

    def _write(self, known: Known) -> None:
        if cause := self.why_not_kept():
            raise WrongState(cause)
        try:
            files.replace_durably(self.path, msgspec.json.format(msgspec.json.encode(known)) + b"\n")
        except OSError as error:
            raise WrongState(f"its record cannot be kept in {self.path}: {error.strerror}") from error


def _fills_its_device(vg: VolumeGroup, uuid: str) -> bool:
    size_bytes = devices.size_of(vg.disks[uuid].path)
    return bool(size_bytes) and not vg.unused_bytes(uuid, size_bytes)


def in_container() -> bool:
    marks = (Path("/.dockerenv"), Path("/run/.containerenv"))
    return "KUBERNETES_SERVICE_HOST" in os.environ or any(mark.exists() for mark in marks)
