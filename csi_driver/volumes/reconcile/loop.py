"""Starting the work that the tags call for. After a crash, this is all the recovery there is."""

import logging
import threading
from concurrent.futures import Future, wait
from functools import partial

from csi_driver.errors import HeadroomError
from csi_driver.lvm import activation
from csi_driver.volumes.jobs import copying
from csi_driver.volumes.backends import space
from csi_driver.volumes.jobs import wiping
from csi_driver.volumes.state.group import Group, OtherDriver
from csi_driver.volumes.state.ids import Kind
from csi_driver.volumes.state.inventory import Inventory, Volume
from csi_driver.volumes.state.records import State
from csi_driver.volumes.reconcile.changes import read_settled
from csi_driver.volumes.state.store import Gone, Store

log = logging.getLogger(__name__)

START_SECONDS = 15.0
BUSY_SECONDS = 2.0
# A look at an idle group finds one that has appeared, and warns of a thin pool that fills.
IDLE_SECONDS = 30.0


def start(store: Store) -> None:
    """Tend each group in a thread, as any may hang. Return once those that answer have been read."""
    first_reads: list[Future[None]] = [Future() for _ in store.groups]
    started = threading.Event()
    for group, first_read in zip(store.groups.values(), first_reads, strict=True):
        threading.Thread(target=_tend, args=(store, group, first_read, started), daemon=True).start()
    for first_read in wait(first_reads, START_SECONDS).done:
        if isinstance(error := first_read.exception(), OtherDriver):
            raise error
    started.set()


def _tend(store: Store, group: Group, first_read: Future[None], started: threading.Event) -> None:
    try:
        group.cache.read()
        first_read.set_result(None)
    except Exception as error:
        first_read.set_exception(error)
    # No wipe may start before every group has had its chance to show a copy that reads the volume.
    started.wait()
    _resume(group)
    complaint, pause = "", BUSY_SECONDS
    disks_seen: object = None
    while not store.jobs.stopping:
        announced = store.jobs.watch()
        try:
            inventory = read_settled(store, group)
            disks = inventory and inventory.vg.missing_disks
            if disks != disks_seen:
                disks_seen = disks
                store.jobs.retry_now()
            pause = BUSY_SECONDS if _sweep(store, group, inventory) else IDLE_SECONDS
            complaint = ""
        except Exception as error:
            if str(error) != complaint:
                expected = isinstance(error, HeadroomError)
                log.warning("cannot tend volume group %s: %s", group.name, error, exc_info=not expected)
            pause = min(2 * pause, IDLE_SECONDS) if complaint else BUSY_SECONDS
            complaint = str(error)
        announced(pause)


def _resume(group: Group) -> None:
    """LVM suspends a volume while it grows or snapshots it. If it died with the last driver, the volume's
    users still wait. Later on, a suspended volume is taken for an administrator's doing."""
    for volume in group.cache.last.volumes.values() if group.cache.last else ():
        if volume.lv.is_suspended:
            log.warning("resuming %s, which was left suspended", volume.id)
            try:
                activation.refresh(volume.vg, volume.lv)
            except HeadroomError as error:
                log.error("cannot resume %s: %s", volume.id, error)


def _sweep(store: Store, group: Group, inventory: Inventory | None) -> bool:
    """Start what can be started. True if something is left waiting, with no job whose end would say so."""
    for name in group.classes:
        space.figures_in(group, inventory, name)
    if inventory is None:
        return False
    jobs = store.jobs
    copies = inventory.where(State.COPYING, State.COPIED)
    for volume in copies:
        jobs.start(volume.id, "copy", partial(copying.finish, store, group, volume.id))
    for scratch in inventory.temporary():
        if _is_abandoned(store, scratch):
            # Under its copy's ID, so that the two never run together.
            jobs.start(scratch.record.serves, "clean-up", partial(wiping.wipe, store, group, scratch.id))
    deleted = [v for v in inventory.where(State.DELETED, State.WIPING) if v.record.kind is not Kind.TEMPORARY]
    erasing = any(volume.id in jobs for volume in deleted)
    # One at a time to spare the disks, and the smallest first to give space back soonest.
    for volume in sorted(deleted, key=lambda volume: volume.size_bytes - volume.record.wiped_bytes):
        if not erasing and not wiping.is_read(store, volume.id):
            erasing = jobs.start(volume.id, "wipe", partial(wiping.wipe, store, group, volume.id))
    waiting = [v.id for v in copies] + [v.record.serves for v in inventory.temporary()]
    return any(id_ not in jobs for id_ in waiting) or bool(deleted and not erasing)


def _is_abandoned(store: Store, scratch: Volume) -> bool:
    serves = scratch.record.serves
    if serves in store.operations.building or serves in store.jobs:
        return False
    try:
        copy = store.lookup.find(serves)
    except Gone:  # The source must not wait for another group. Should that return, its copy fails.
        return True
    except HeadroomError:  # Another group does not answer. That is no reason to stop this one's work.
        return False
    return copy is None or copy.record.state not in (State.COPYING, State.COPIED)
