"""Classes whose volumes have extents of their own: linear, striped and RAID."""

from collections.abc import Sequence

from csi_driver.capacity import layout_of
from csi_driver.capacity.extents import Leg, Pool, Run, merged, per_disk
from csi_driver.capacity.sharing import share_out
from csi_driver.capacity.thick import ThickLedger
from csi_driver.classes import sectors, zeros
from csi_driver.classes.backend import Backend, ClassCapacity, Members
from csi_driver.classes.disks import closed_disks, disks_of, extra_partitions, how_to_open, why_left_out
from csi_driver.config import LayoutSettings, StorageClass
from csi_driver.engine import Context, Legs
from csi_driver.errors import HeadroomError, WrongState
from csi_driver.host import filesystems, luks
from csi_driver.lvm import settings as lvm_settings
from csi_driver.lvm.model import LogicalVolume, VolumeGroup, snapshot_bytes_for
from csi_driver.metadata import BLANK, FORMATTING, Event, Record, State, ids
from csi_driver.node import Group, Inventory, Pending, Volume

# A temporary snapshot is wiped afterwards, so it starts small: enough for the writes between two looks.
FIRST_LOAN_BYTES = 512 << 20
MIN_LOAN_BYTES = 256 << 10


class Thick(Backend):
    copies_feature = "thick-copies"
    needs_discards = False

    def extent_layout(self, settings: StorageClass) -> LayoutSettings:
        return settings.layout

    def draws_on(self, vg: VolumeGroup, settings: StorageClass) -> set[str]:
        return set() if settings.share else set(disks_of(vg, settings))

    def capacity(
        self, inventory: Inventory, name: str, settings: StorageClass, members: Members
    ) -> ClassCapacity:
        vg, layout = inventory.vg, layout_of(settings.layout)
        disks = disks_of(vg, settings)
        free = [run for disk in disks for run in vg.disks[disk].free]
        pool = Pool(
            vg.extent_bytes,
            disks,
            merged([*free, *_runs_of(members.released)]),
            tuple(volume.held for volume in members.own),
            _runs_of(members.neighbours),
            _runs_of(members.temporary),
            members.budget,
            members.headers,
        )
        recorded = inventory.tags.sharing.get(name)
        sharing = share_out(pool, layout, recorded)
        ledger = ThickLedger(settings, pool, sharing.shares)
        unrecorded = sharing if layout.legs > 1 and sharing != recorded else None
        return ClassCapacity(ledger.figures, ledger, unrecorded, ledger, lendable_bytes=ledger.lendable_bytes)

    def allocate(self, context: Context, capacity: ClassCapacity, record: Record, size: int) -> Volume:
        assert capacity.ledger
        writer, group, vg, layout = context.writer, context.group, context.vg, capacity.ledger.layout
        placement = capacity.ledger.place(size + record.header_bytes, capacity.choice)
        is_used = record.kind is ids.Kind.VOLUME and lvm_settings.current().activation
        is_new_and_raw = is_used and not record.source and zeros.is_needed(group, record)
        must_know = is_new_and_raw or zeros.can_skip_sync(layout)
        unknown = zeros.not_zeros(context, placement, reads=must_know)
        site = zeros.site_of(context, layout, placement, unknown)
        active, to_zero = is_used or site.legs is not Legs.UNKNOWN, is_new_and_raw and bool(unknown)
        # Stale signatures go now, so that any found before the first format are someone's data.
        clear = to_zero or (is_used and bool(unknown) and not zeros.has_blank_ends(vg, placement))
        # LVM commits an array in several steps, and a crash between them leaves one that cannot be used.
        one_command = not clear and not layout.metadata_extents and len(placement.steps()) == 1
        event = Event.CREATE_WHOLE if one_command and record.state is State.READY else Event.CREATE
        volume = writer.create_thick(vg, record, event, site, active)
        try:
            _checked(volume, size, placement.legs)
            device = writer.open_device(volume) if active else None
        except HeadroomError:
            if event is Event.CREATE_WHOLE:  # No caller has its ID, and a retry would be given it.
                writer.remove(volume)
            raise
        if record.source and not unknown:
            zeros.made_on_zeros(group).add(record.id)
        if to_zero:  # As a copy of nothing.
            return writer.update(volume, Event.START_COPY)
        if device and clear:
            filesystems.clear_signatures(device.path)
            if record.is_encrypted:
                luks.clear_data(device.path, size)
        return volume

    def grow(self, context: Context, capacity: ClassCapacity, volume: Volume, size: int) -> Volume:
        assert capacity.ledger
        writer, group, inventory = context.writer, context.group, context.inventory
        layout = capacity.ledger.layout
        waiting = Pending(f"{volume.id} can grow once its new extents have been zeroed")
        if inventory.zeroes_for(volume.id):
            raise waiting
        held = group.projected(inventory).volumes[volume.id].held
        placement = capacity.ledger.extend(held, size - volume.size_bytes, capacity.choice)
        sectors.refuse_growth_onto(writer, volume, {run.disk for leg in placement.legs for run in leg})
        # The parity of zeros is right even if the kernel skips its sync.
        needs_zeros = layout.has_parity or zeros.is_needed(group, volume.record)
        # An old signature at its new end would pass for data, and keep it from being formatted.
        needs_zeros |= volume.record.content in (BLANK, FORMATTING)
        matters = volume.lv.active is not None and (needs_zeros or layout.metadata_extents)
        unknown = zeros.not_zeros(context, placement) if matters else ()
        if unknown and needs_zeros:
            zeros.begin(writer, inventory.vg, unknown, volume.record.class_name, volume.id)
            raise waiting
        writer.extend(volume.vg, volume.lv, volume.lv.name, layout, placement, zeros=not unknown)
        legs = [old + new for old, new in zip(volume.lv.legs, placement.legs, strict=True)]
        return _checked(group.cache.reread(volume.id), size, legs)

    def loan(self, capacity: ClassCapacity, source: Volume) -> list[Run] | None:
        wanted = min(FIRST_LOAN_BYTES, snapshot_bytes_for(source.lv.size_bytes))
        runs = capacity.lend(wanted)
        lent = per_disk(runs).total() * source.vg.extent_bytes
        return runs if lent >= min(wanted, MIN_LOAN_BYTES) else None

    def describe_loan(self, source: Volume) -> str:
        return "the temporary snapshot of a copy"

    def needs_zeroing(self, group: Group, record: Record) -> bool:
        return zeros.is_needed(group, record)

    def mismatch(self, vg: VolumeGroup, lv: LogicalVolume, settings: StorageClass) -> str | None:
        layout = layout_of(settings.layout)
        if len(lv.legs) != layout.legs:
            return f"it has {len(lv.legs)} legs, and the class has {layout.legs}"
        extents = lv.size_bytes / vg.extent_bytes / layout.data_legs + layout.metadata_extents
        if any(per_disk(leg).total() != extents for leg in lv.legs):
            return "its legs are not all of the size that the layout gives them"
        disks = [disk for leg in lv.held.shape for disk in leg]
        if len(set(disks)) < len(disks):
            return "two of its legs share a disk"
        if outside := sorted(vg.disks[disk].name for disk in set(disks) - set(disks_of(vg, settings))):
            why = f"it takes only disks tagged {settings.disk_tag}"
            if set(outside) <= set(closed_disks(vg, settings)):
                why = how_to_open(outside)
            elif extra := [disk.name for disk in extra_partitions(vg, settings) if disk.name in outside]:
                why = why_left_out(extra)
            return f"it lies on {', '.join(outside)}, which the class may not use: {why}"
        return None


def _runs_of(volumes: list[Volume]) -> tuple[Run, ...]:
    return tuple(run for volume in volumes for run in volume.lv.runs)


def _checked(volume: Volume, size_bytes: int, legs: Sequence[Leg]) -> Volume:
    built, planned = (sorted(map(merged, each)) for each in (volume.lv.legs, legs))
    if built != planned or volume.size_bytes != size_bytes:
        raise WrongState(f"LVM did not lay out {volume.lv.full_name} as it was told: {built} for {planned}")
    return volume
