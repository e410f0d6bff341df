"""The writer: the one door to tags and to live volumes. It applies the guards, so that no feature has to.

- Each change holds its group's lock, and the cache has it before the lock is let go.
- A volume's tags change only as the table of states allows, and never from a stale read.
- Nothing is removed or wiped while a copy reads it, or while someone else's snapshot rests on it.
- An array that grows is marked for a scrub unless its legs are known to agree. Only then is its sync skipped.
- Free extents are zeroed only if nobody has had them since they were ours to zero.
- Extents that a move leaves are listed as unwiped before they are freed, and no such list goes with a volume.

`lvm/changes` guards each command that suspends a volume: it lifts the ceilings, minds a frozen filesystem,
and leaves nothing suspended.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar, Unpack

import msgspec

from csi_driver.capacity import Layout, Leg, Placement, Run, layout_of, within
from csi_driver.config import Thin
from csi_driver.engine import Changes, Legs, MustStay, Site, Stale
from csi_driver.errors import WrongState
from csi_driver.host import blocks, mapper
from csi_driver.lvm import LogicalVolume, Pvmove, VolumeGroup, redundancy, stale_metadata, usage
from csi_driver.lvm.cache.ondisk import label_on
from csi_driver.lvm.changes import (
    activation,
    arrival,
    commands,
    disks,
    extent_move,
    free_space,
    repair,
    syncs,
)
from csi_driver.lvm.changes import pvmove as pvmoves
from csi_driver.metadata import (
    Event,
    GroupTags,
    Kind,
    Record,
    State,
    group_tags,
    ids,
    scrub_tags,
    states,
    volume_tags,
)
from csi_driver.metadata.scrub_tags import Scrub
from csi_driver.node import Group, Node, Volume
from csi_driver.node.rate_limit import RateLimit

_P = ParamSpec("_P")
_Subject = TypeVar("_Subject", VolumeGroup, LogicalVolume)


def _committing(
    command: Callable[Concatenate[_Subject, _P], None],
) -> Callable[Concatenate["LvmWriter", _Subject, _P], None]:
    def method(self: "LvmWriter", subject: _Subject, /, *more: _P.args, **named: _P.kwargs) -> None:
        with self._changing(subject.name if isinstance(subject, VolumeGroup) else subject.group):
            command(subject, *more, **named)

    return method


class LvmWriter:
    """`engine.writer.Writer` is its interface."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @contextmanager
    def _changing(self, name: str, catch_up: bool = True) -> Iterator[Group]:
        """Other threads go by the group's last read: for what copies read, and while the lock is held. A read
        also puts the commit on record as one that the missing disks lack, before any caller learns of it."""
        group = self._node.groups[name]
        with group.lock.held():
            yield group
            if catch_up:
                group.cache.read()

    @contextmanager
    def _changing_volume(self, volume: Volume, event: Event | None) -> Iterator[None]:
        with self._changing(volume.vg.name, catch_up=False) as group:
            now, record = group.cache.reread(volume.id), volume.record
            if now.record != record:
                raise Stale(f"{volume.id} was changed meanwhile")
            if event in (Event.DELETE, Event.START_WIPE, Event.RELEASE, Event.REMOVE):
                group.cache.require().refuse_foreign_snapshots(now)
            if event in (Event.START_WIPE, Event.REMOVE) and record.state is not State.BUILDING:
                self._refuse_needed(now)
            yield
            # A read adds half to a delete's time, and no other thread depends on a plain volume's tags.
            if record.source or event is Event.START_COPY or now.vg.missing_disks:
                group.cache.read()

    def _refuse_needed(self, volume: Volume) -> None:
        if volume.record.serves:  # If it waited, it would keep a replacement from giving its pool up.
            return
        if volume.id in self._node.being_read():
            raise MustStay("a copy reads it")
        if usage.awaits_pool(volume.vg, volume.lv):
            raise MustStay(f"its thin pool {volume.lv.pool} has failed, or lacks a disk")

    def update(self, volume: Volume, event: Event | None = None, **changes: Unpack[Changes]) -> Volume:
        """Apply the event and the changes, all in one commit."""
        old = volume.record
        state = states.after(event, old.kind, old.state) if event else old.state
        new = msgspec.structs.replace(old, state=state, **changes)
        if new != old:
            with self._changing_volume(volume, event):
                # `lvcreate` cannot turn autoactivation off for a RAID or thin volume, or a snapshot.
                commands.retag(volume.lv, old.tags(), new.tags(), not_at_boot=volume.lv.autoactivates)
        return Volume(new, volume.lv, volume.vg)

    def update_group(self, vg: VolumeGroup, tags: GroupTags) -> None:
        """It writes only what differs from the read that `tags` came from."""
        if (new := tags.to_store()) != tags.stored:
            with self._changing(vg.name):
                commands.retag_group(vg, tags.stored, new)

    def update_scrub(self, lv: LogicalVolume, scrub: Scrub, agreed_bytes: int = 0) -> None:
        old, new = scrub_tags.tags_in(lv.tags), scrub.tags()
        if agreed_bytes:
            old, new = old | scrub_tags.agreed_tags(lv.tags), new | {scrub_tags.agreed_tag(agreed_bytes)}
        with self._changing(lv.group):
            commands.retag(lv, old, new)

    def move_unwiped_to_group(self, lv: LogicalVolume) -> None:
        if listed := set(starmap(group_tags.unwiped_tag, group_tags.read_unwiped(lv.tags).items())):
            with self._changing(lv.group) as group:
                commands.retag_group(group.cache.require().vg, set(), listed)
                commands.retag(lv, listed, set())

    def adopt(self, volume: Volume) -> None:
        """A volume is ours only while its name matches its ID tag. So the tags go on first and come off last,
        and one rename decides."""
        record, lv, vg = volume
        with self._changing(vg.name):
            commands.retag(lv, volume_tags.own_tags(lv.tags), _first_tags(record, Event.CREATE_WHOLE))
            commands.rename(lv, ids.lv_name_of(record.id))

    def disown(self, lv: LogicalVolume, former: str) -> None:
        with self._changing(lv.group):
            self.move_unwiped_to_group(lv)
            if lv.name != former:
                commands.rename(lv, former)
            if not lv.autoactivates:
                commands.set_autoactivation(replace(lv, name=former), True)
            commands.retag(replace(lv, name=former), volume_tags.own_tags(lv.tags), set())

    def create_thick(self, vg: VolumeGroup, record: Record, event: Event, site: Site, active: bool) -> Volume:
        with self._changing(vg.name) as group:
            self._note_pacing(group, site)
            name, tags = ids.lv_name_of(record.id), _first_tags(record, event)
            _build(vg, name, tags, site, active, group.rate_limit, not_at_boot=True)
            volume = group.cache.reread(record.id)
        if site.legs is Legs.PROBABLY_AGREE:
            group.passes.wake()
        return volume

    def _note_pacing(self, group: Group, site: Site) -> None:
        """Before an array is given a rate, so that it loses that if `backgroundRate` is removed."""
        if group.rate_limit.ceiling and site.layout.metadata_extents:
            inventory = group.cache.require()
            self.update_group(inventory.vg, replace(inventory.tags, paced=True))

    def create_thin(self, vg: VolumeGroup, record: Record, layout: Layout, size_bytes: int) -> Volume:
        with self._changing(vg.name) as group:
            tags = _first_tags(record, Event.CREATE)
            commands.create_thin(vg, ids.lv_name_of(record.id), tags, layout, size_bytes)
            return group.cache.reread(record.id)

    def reserve(self, vg: VolumeGroup, runs: Leg, class_name: str, growing: str = "") -> str:
        """Have these free extents wiped, by way of a temporary volume, whose ID is returned. With `growing`
        they are zeroed for the volume of this ID, or the pool of this name."""
        id_ = ids.new_id(Kind.TEMPORARY, self._node.node_label, vg.name)
        record = Record(id_, State.WIPING, class_name, "linear", "zero", source=growing, serves=id_)
        with self._changing(vg.name):
            commands.create_on(vg, ids.lv_name_of(id_), _first_tags(record, Event.RESERVE_UNWIPED), runs)
        self._node.jobs.announce()
        return id_

    def snapshot(self, source: Volume, record: Record, runs: list[Run]) -> Volume:
        """A classic snapshot takes these extents, and a thin one none."""
        name = ids.lv_name_of(record.id)
        tags = _first_tags(record, Event.CREATE_WHOLE if record.serves else Event.CREATE)
        with self._changing(source.vg.name) as group:
            # If staging activated it during the command, LVM could miss that, and not suspend it.
            if source.record.kind is Kind.VOLUME and source.lv.active is not None:
                self.open_device(source)
            if source.lv.is_thin:
                commands.snapshot_thin(source.lv, name, tags)
            else:
                commands.snapshot_thick(source.vg, source.lv, name, tags, runs)
            return group.cache.reread(record.id)

    def extend(
        self, vg: VolumeGroup, lv: LogicalVolume, part: str, layout: Layout, where: Placement, zeros: bool
    ) -> None:
        """Grow a volume or a pool, or the pool's metadata if `part` names that. The legs of an array agree if
        they have grown onto `zeros`. Otherwise they are checked once the kernel's sync has ended."""
        tags, agreed = scrub_tags.agreed_tags(lv.tags), scrub_tags.agreed_bytes(lv)
        with self._changing(vg.name) as group:
            if not zeros:
                commands.retag(lv, tags, {scrub_tags.agreed_tag(agreed)})
            for marked in (each for each in lv.parts if each.skips_sync):
                syncs.unmark(vg, marked.name)
            if lv.segment_type == "raid10" and redundancy.examine(vg, lv).needs_refresh:  # Linux would panic.
                raise WrongState(f"{lv.full_name} can grow once its lost leg has been rebuilt")
            array = f"{part}_tdata" if lv.is_thin_pool and part == lv.name else part
            in_sync = array if zeros and _is_in_sync(vg, lv, array) else ""
            commands.extend_thick(vg, part, layout, where.steps(), in_sync)
            if part == lv.name:
                activation.guard_raid10(lv)
            if part == lv.name and zeros and tags and agreed >= lv.size_bytes:
                size = lv.size_bytes + where.leg_extents * layout.data_legs * vg.extent_bytes
                commands.retag(lv, tags, {scrub_tags.agreed_tag(size)})
        group.passes.wake()

    # For a growth that may have been cut off after its commit.
    finish_growth = _committing(activation.guard_raid10)
    extend_thin = _committing(commands.extend_thin)
    extend_snapshot = _committing(commands.extend_snapshot)
    split_snapshot = _committing(commands.split_snapshot)

    def remove(self, volume: Volume) -> None:
        """Free the volume's extents as they are."""
        states.after(Event.REMOVE, volume.record.kind, volume.record.state)
        with self._changing_volume(volume, Event.REMOVE):
            self.move_unwiped_to_group(volume.lv)
            if volume.record.zeroes_for:
                commands.remove_without_discards(volume.lv)
            else:
                activation.remove(volume.vg, volume.lv)

    def remove_lost(self, vg: VolumeGroup, lv: LogicalVolume, has_dependents: bool) -> None:
        """Remove what an order gives up, whoever's it is and whatever its state."""
        with self._changing(vg.name):
            self.move_unwiped_to_group(lv)
            if has_dependents or lv.is_thin_pool:
                commands.remove_with_dependents(lv)
            else:
                activation.remove(vg, lv)

    def create_part(self, vg: VolumeGroup, pool: str, name: str, site: Site) -> None:
        """The data of a thin pool, which has the pool's name, or its metadata."""
        with self._changing(vg.name) as group:
            self._note_pacing(group, site)
            # The rate of the metadata could never be raised.
            limit = group.rate_limit if name == pool else RateLimit(None)
            _build(vg, name, {volume_tags.pool_tag(pool)}, site, False, limit, not_at_boot=False)

    def join_pool(self, vg: VolumeGroup, data: str, metadata: str, chunk: int, spare: Leg, /) -> None:
        with self._changing(vg.name) as group:
            commands.join_thin_pool(vg, data, metadata, chunk, spare)
            # LVM 2.03.16 leaves the data's tags on the hidden part.
            pool = group.cache.require().vg.volumes[data]
            commands.retag(pool, pool.tags, pool.tags | vg.volumes[data].tags)

    create_pool = _committing(commands.create_thin_pool)
    remove_loose_part = _committing(activation.remove)

    def open_device(self, volume: Volume, for_sole_use: bool = False) -> mapper.Mapping:
        opening = activation.open_for_sole_use if for_sole_use else activation.open_device
        return opening(volume.vg, volume.lv)

    open_lv = staticmethod(activation.open_device)
    activate = staticmethod(activation.activate)
    deactivate = staticmethod(commands.deactivate)
    refresh = staticmethod(activation.refresh)
    deactivate_strays = staticmethod(repair.deactivate_strays)
    remove_error_devices = staticmethod(repair.remove_error_devices)
    start_scrub = staticmethod(commands.start_scrub)
    pause_scrub = staticmethod(syncs.pause_scrub)
    resume_scrub = staticmethod(syncs.resume_scrub)
    resume_pvmove = staticmethod(pvmoves.resume_devices)

    set_autoactivation = _committing(commands.set_autoactivation)
    set_sync_rate = _committing(commands.set_sync_rate)
    reload_array = _committing(commands.reload_array)
    rebuild = _committing(repair.rebuild)
    complete_rebuild = _committing(repair.complete_rebuild)
    drop_missing_legs = _committing(repair.drop_missing_legs)

    def move(self, vg: VolumeGroup, part: str | None, source: Run, target: Run) -> None:
        """One piece of a leg. With no part, there is nothing to copy."""
        with self._changing(vg.name):
            try:
                extent_move.move(vg, part, source, target)
            finally:
                self.end_move(vg)

    def end_move(self, vg: VolumeGroup) -> None:
        """However the piece has ended. It counts if and only if it was committed."""
        with self._changing(vg.name) as group:
            vg = group.cache.require().vg
            if extent_move.is_copying(vg) and (reported := group.cache.read(report=True)):
                vg = reported.vg
            extent_move.remove_detour(vg)
            if placeholder := vg.placeholder:
                tags = group_tags.of(vg)
                freed = (run for run in placeholder.runs if run.disk not in tags.leaving)
                self.update_group(vg, tags.with_unwiped(freed))
                commands.remove(placeholder)

    def end_pvmove(self, vg: VolumeGroup, pvmove: Pvmove) -> None:
        """After a reboot nothing tells whether the copy had errors, so it is finished only if that was
        decided before."""
        with self._changing(vg.name):
            if pvmove.has_chosen:
                pvmoves.finish(vg, pvmove)
                return
            self.update_group(vg, group_tags.of(vg).with_unwiped(pvmove.target))
            pvmoves.abort(vg, pvmove)
            for lv in vg.volumes.values():
                if within(pvmove.source, lv.inner_runs):
                    repair.deactivate_strays(vg, lv)
            repair.remove_error_devices(vg)

    remove_pvmove_remnants = _committing(pvmoves.remove_remnants)

    def label_disk(self, device: Path, uuid: str, head_bytes: int) -> None:
        disks.label(device, uuid, head_bytes)
        blocks.flush(device)

    def add_disks(self, group: str, devices: Sequence[Path], is_new: bool = False) -> None:
        """Extend the group with disks that have their labels, or make it of them."""
        with self._changing(group, catch_up=False) as changed:
            if is_new:
                disks.create_group(group, devices, {group_tags.owner_tag(self._node.node_label)})
            else:
                disks.extend_group(group, devices)
            # The record that the read writes must not outlive a power cut that the group does not.
            for device in devices:
                blocks.flush(device)
            if inventory := changed.cache.read(report=True):
                labels = set(map(label_on, devices))
                added = (disk for disk in inventory.vg.disks.values() if disk.uuid.replace("-", "") in labels)
                changed.zeros.add(inventory.vg, unread=[run for disk in added for run in disk.free])

    def enlarge_disk(self, vg: VolumeGroup, disk: str) -> None:
        with self._changing(vg.name, catch_up=False) as changed:
            disks.enlarge(vg, disk)
            if inventory := changed.cache.read(report=True):
                before, now = vg.disks[disk].extents, inventory.vg.disks[disk]
                changed.zeros.add(
                    inventory.vg, doubted=within(now.free, [Run(disk, before, now.extents - before)])
                )

    def zero_free(self, group: str, runs: Sequence[Run]) -> tuple[Run, ...]:
        """Returns those of these extents that it has zeroed."""
        with self._changing(group, catch_up=False) as changed:
            vg = changed.cache.require().vg
            free = (run for disk in vg.disks.values() for run in disk.free)
            ours = within(within(runs, changed.zeros.now(vg).unread), free)
            if not ours or vg.missing_disks or not vg.writable:
                return ()
            free_space.zero(vg, ours)
            return ours

    tag_disk = _committing(disks.tag)
    change_disk = _committing(repair.change_disk)
    restore_disks = _committing(repair.restore_disks)
    remove_disk = _committing(repair.remove_disk)
    remove_partial_spare = _committing(repair.remove_partial_spare)
    remove_missing_disks = _committing(repair.remove_missing_disks)

    def overrule_absent_disks(self, vg: VolumeGroup) -> None:
        """On an operator's word: commit the group as it is, until its number is above the absent disks'."""
        if later := stale_metadata.missed(vg):
            with self._changing(vg.name):
                for _ in range(vg.sequence, later.sequence + 1):
                    commands.commit_unchanged(vg)

    remove_devices = staticmethod(arrival.remove_devices)
    write_roll_call = staticmethod(arrival.write_roll_call)
    answer_roll_call = staticmethod(arrival.answer_roll_call)
    take_group = staticmethod(arrival.take)
    merge_groups = _committing(arrival.merge)
    rename = _committing(commands.rename)

    def create_thin_like(self, vg: VolumeGroup, original: LogicalVolume, name: str) -> None:
        """In the pool of the same name. Under another name, its tags do not make it ours."""
        layout = layout_of(Thin(original.pool))
        with self._changing(vg.name):
            commands.create_thin(vg, name, original.tags, layout, original.size_bytes)


def _first_tags(record: Record, event: Event) -> frozenset[str]:
    """For the command that makes a logical volume ours."""
    return msgspec.structs.replace(record, state=states.after(event, record.kind, None)).tags()


def _build(
    vg: VolumeGroup, name: str, tags: Set[str], site: Site, active: bool, limit: RateLimit, not_at_boot: bool
) -> None:
    """Parity counts only as far as a tag vouches for it, and a first sync makes all of it right. A raid10
    has that tag too: if an administrator grows it, the kernel syncs only a part of what is new."""
    layout, where, legs = site
    in_sync = legs is not Legs.UNKNOWN
    if legs is Legs.PROBABLY_AGREE or layout.has_parity or layout.kind == "raid10":
        size = where.leg_extents * layout.data_legs * vg.extent_bytes
        tags = {*tags, scrub_tags.agreed_tag(0 if legs is Legs.PROBABLY_AGREE else size)}
    rate = (limit.ceiling or 0) if in_sync else limit.trickle
    commands.create_thick(vg, name, tags, layout, where, active, rate, in_sync, not_at_boot)


def _is_in_sync(vg: VolumeGroup, lv: LogicalVolume, part: str) -> bool:
    """Whether that is an active array that has all its legs, and whose legs are known to agree."""
    state = redundancy.examine(vg, lv)
    arrays = (each.array for each in state.parts if each.part.name == part and not each.lost)
    is_whole = any(array and not array.syncing for array in arrays) and not state.needs_refresh
    return is_whole and not scrub_tags.is_unconfirmed(lv)
