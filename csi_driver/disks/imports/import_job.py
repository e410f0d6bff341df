"""The job that carries an import out. Each attempt begins with what the disks show, and so may be cut off."""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from csi_driver.disks.imports import merge as merges
from csi_driver.disks.imports import source, take, validate
from csi_driver.disks.imports.merge import Merge
from csi_driver.engine import Context, Job, Writer
from csi_driver.errors import Busy, HeadroomError, Unavailable, WrongState
from csi_driver.host import blocks, locks, targets
from csi_driver.lvm import Disk, LogicalVolume, VolumeGroup
from csi_driver.lvm.cache.ondisk import Unreadable
from csi_driver.lvm.group_text import GroupText
from csi_driver.node import Group, Pending, import_orders
from csi_driver.node.import_orders import ImportOrder
from csi_driver.node.pace import Pace, Urgency

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0
STOP_SECONDS = 60.0
# The rest of an overprovisioned pool, and of any pool's metadata, is left to the volumes in use.
_FULL_PERCENT = 95


def due(group: Group) -> Iterator[Job]:
    """Also for copies that an import has left, as when it was cancelled while the group was away."""
    last = None if group.cache.is_gone else group.cache.last
    if import_orders.read(group.name) or (last and merges.staged_in(last.vg)):
        yield Import(f"disks into group {group.name}")


class Import(Job):
    kind = "import"

    def run(self, context: Context) -> None:
        group = context.group
        if _is_wanted(group) or (lock := locks.try_lock(f"import.{group.name}")) is None:
            raise Pending("a command is at work on the import")
        with lock:
            if (order := import_orders.read(group.name)) is None:
                _remove_copies(context.writer, group, keep=())
                return
            try:
                import_orders.write(group.name, order := replace(order, trouble=""))
                _carry_out(context, order)
            except take.Taken as error:
                log.warning("the import into group %s is given up: %s", group.name, error)
                _abandon(context.writer, group, order)
            except Pending:
                raise
            except (HeadroomError, OSError, Unreadable) as error:
                context.stop.check()
                trouble = str(error) or "the disks cannot be read"
                import_orders.write(group.name, replace(order, trouble=trouble))
                raise Unavailable(trouble) from error
            import_orders.remove(group.name)
            group.cache.read(report=True)


@contextmanager
def interrupting(group: Group) -> Iterator[ImportOrder | None]:
    """For a command: the order, with the job stopped."""
    with locks.shared(f"import-wanted.{group.name}"):
        if (lock := locks.lock_within(f"import.{group.name}", STOP_SECONDS)) is None:
            raise Busy("the import is at a step that cannot be stopped")
        with lock:
            yield import_orders.read(group.name)


def _is_wanted(group: Group) -> bool:
    return locks.is_held(f"import-wanted.{group.name}")


def cancel(writer: Writer, group: Group) -> None:
    """The disks keep all of their volumes, and can be imported again on any node."""
    with interrupting(group) as order:
        if order and order.uuid in source.owners_on(source.disks_of(order.disks)):
            with suppress(Unavailable, take.Taken):  # The rename may have reached only some of the disks.
                take.take(writer, order, take.disks_of(order))
        ours = group.cache.read(report=True) if order and order.into else None
        if order is None or (ours and order.disks.keys() <= ours.vg.disks.keys()):
            raise WrongState(f"it is too late: the disks are in group {group.name}")
        _abandon(writer, group, order)


def _abandon(writer: Writer, group: Group, order: ImportOrder) -> None:
    if order.into:
        writer.remove_devices(order.uuid)
        _remove_copies(writer, group, keep=())
    import_orders.remove(group.name)


def _remove_copies(writer: Writer, group: Group, keep: Collection[str]) -> None:
    with group.lock.held():
        for lv in merges.staged_in(ours.vg) if (ours := group.cache.read()) else ():
            if lv.name not in keep:
                writer.remove_loose_part(group.cache.require().vg, lv)


def _carry_out(context: Context, order: ImportOrder) -> None:
    writer, group, disks = context.writer, context.group, take.disks_of(order)
    # First, since LVM may read neither group while only some of the disks have been renamed.
    take.take(writer, order, disks)
    if not order.into:
        return
    with group.lock.held():
        vg = _ours(group, order)
        if order.disks.keys() <= vg.disks.keys():  # The merge may have reached only some of the disks.
            writer.merge_groups(vg, disks, lambda text: text)
            return
    theirs = take.group_on(disks)
    with group.lock.held():
        merge = _checked(group, order, theirs)
        _make_copies(context, merge)
    remaining = sum(lv.size_bytes for lv in merge.uncopied)
    noted, pace = 0.0, Pace({group: set(merge.ours.disks)}, context.stop)
    for lv in merge.uncopied:
        for done in _fill(context, merge, lv):
            remaining -= len(done)
            pace.after(len(done), lambda: Urgency.URGENT)
            if time.monotonic() - noted > PROGRESS_SECONDS:
                if _is_wanted(group):
                    raise Pending("a command wants to end the import")
                noted = time.monotonic()
                import_orders.write(group.name, replace(order, remaining_bytes=remaining))
    writer.remove_devices(order.uuid)
    with group.lock.held():
        _merge(context, order, disks)
    log.info("imported %s into volume group %s", ", ".join(order.disks.values()), group.name)


def _ours(group: Group, order: ImportOrder) -> VolumeGroup:
    vg = (group.cache.read(report=True) or group.cache.require()).vg
    if vg.uuid != order.into:
        raise take.Taken(f"group {group.name} has been made anew since the import began")
    return vg


def _checked(group: Group, order: ImportOrder, theirs: VolumeGroup) -> Merge:
    merge = Merge(_ours(group, order), theirs, order.uuid)
    if reasons := [*merge.obstacles(), *validate.hidden_disks(theirs)]:
        raise WrongState("; ".join(reasons))
    return merge


def _make_copies(context: Context, merge: Merge) -> None:
    """All at once and with the group locked, so that no new volume gets their room. One that was not finished
    is made again, since its pool may never have made it."""
    writer, group = context.writer, context.group
    _remove_copies(writer, group, keep={merge.staged_name(lv, is_whole=True) for lv in merge.to_copy})
    if reasons := list(validate.lack_of_room(group, context.inventory, merge.uncopied)):
        raise WrongState("; ".join(reasons))
    for lv in merge.uncopied:
        writer.create_thin_like(context.vg, lv, merge.staged_name(lv, is_whole=False))


def _fill(context: Context, merge: Merge, lv: LogicalVolume) -> blocks.Progress:
    """Only what is not zeros is written, and so takes room in the pool."""
    writer, name, vg = context.writer, merge.staged_name(lv, is_whole=False), context.vg
    original, target = writer.open_lv(merge.theirs, lv), writer.open_lv(vg, vg.volumes[name])
    pool = vg.volumes[lv.pool]
    can_fill = sum(each.size_bytes for each in merges.volumes_in(vg, pool.name)) > pool.size_bytes
    for done in blocks.copy(original.path, target.path, [range(lv.size_bytes)], pool.zeroes_new_blocks):
        status = targets.thin_pool(pool.device_name)
        if status is None or max(status.data_percent * can_fill, status.metadata_percent) >= _FULL_PERCENT:
            raise WrongState(f"thin pool {pool.name} is too full for the volumes that are copied into it")
        yield done
    with context.group.lock.held():
        writer.deactivate(copy := context.vg.volumes[name])
        writer.rename(copy, merge.staged_name(lv, is_whole=True))


def _merge(context: Context, order: ImportOrder, disks: Sequence[Disk]) -> None:
    """With the group locked, so that nothing is put into a pool, and no pool is made again."""
    writer, group, theirs = context.writer, context.group, take.group_on(disks)
    if (merge := _checked(group, order, theirs)).uncopied:
        raise Pending("a pool that was empty has been given a volume")
    for pool in merge.pools_to_remove:
        writer.remove_lost(context.vg, pool, has_dependents=False)
    merge = Merge(_ours(group, order), theirs, order.uuid)
    for lv in merges.staged_in(merge.ours):
        writer.deactivate(lv)
    if (their_text := GroupText.newest_on(disks, order.uuid)) is None:
        raise take.Taken("its disks now hold another group")
    writer.merge_groups(merge.ours, disks, lambda text: merge.text(text, their_text))
