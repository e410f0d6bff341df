"""From a group's inventory to a class's ledger."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from csi_driver.capacity.choice import ANYWHERE, Choice
from csi_driver.capacity.extents import Pool, merged
from csi_driver.capacity.figures import Figures
from csi_driver.capacity.layouts import Layout, layout_of
from csi_driver.capacity.sharing import Sharing, share_out
from csi_driver.capacity.thick import ThickLedger
from csi_driver.capacity.thin import ThinPool, thin_figures
from csi_driver.config import StorageClass, Thin
from csi_driver.lvm.model import VolumeGroup
from csi_driver.volumes.state import records
from csi_driver.volumes.backends.class_disks import closed_disks, disks_of, how_to_open, pool_shortfall
from csi_driver.volumes.state.inventory import Inventory, Volume

# Upper bounds on LVM's metadata text, in bytes.
_LV_TEXT = 600
_SEGMENT_TEXT = 220
_STRIPE_TEXT = 40
_LATER_TAGS_TEXT = 64
# What a volume of Kubernetes takes.
_USUAL_LV_TEXT = 360
_USUAL_TAGS_TEXT = 400


@dataclass(frozen=True)
class ClassCapacity:
    figures: Figures
    # For a thick class that can be used.
    ledger: ThickLedger | None = None
    # A sharing-out that has been chosen and is not yet in the group's tags.
    unrecorded: Sharing | None = None
    # What the figures were worked out from, be the class usable or not.
    basis: ThickLedger | ThinPool | None = None
    choice: Choice = ANYWHERE

    def within(self, choice: Choice, pool_disks: frozenset[str], growing: bool = False) -> "ClassCapacity":
        """The capacity for a volume that has this choice of disks. A thin one may come to lie on any of its
        pool's, and so has no choice but the whole pool."""
        if self.ledger and choice.barred:
            room = self.ledger.room_within(choice, growing)
        else:
            room = self.figures.room if growing or choice.barred.isdisjoint(pool_disks) else 0
        return replace(self, figures=replace(self.figures, room=min(room, self.figures.room)), choice=choice)


def capacity_of(
    inventory: Inventory, name: str, settings: StorageClass, without: Set[str] = frozenset()
) -> ClassCapacity:
    """A class's capacity, as they would be `without` the volumes of these IDs."""
    key = (name, settings, frozenset(without))
    if key not in inventory.memo:
        inventory.memo[key] = _worked_out(inventory, name, settings, without)
    capacity: ClassCapacity = inventory.memo[key]
    return capacity


def _worked_out(inventory: Inventory, name: str, settings: StorageClass, without: Set[str]) -> ClassCapacity:
    vg, layout = inventory.vg, layout_of(settings.layout)
    own, neighbours, scratch, released = [], [], [], []
    for volume in inventory.volumes.values():
        record = volume.record
        if record.id in without:
            released.append(volume)
        elif record.serves:
            scratch.append(volume)
        elif record.class_name == name and record.layout == layout.name:
            own.append(volume)
        elif record.class_name == name and not record.deleted:
            reason = f"its layout is now {layout.name}, but it still has volumes of layout {record.layout}"
            return ClassCapacity(Figures().blocked(reason))
        else:
            neighbours.append(volume)
    if isinstance(settings.layout, Thin):
        capacity = _thin(inventory, settings, settings.layout, own, neighbours)
    else:
        disks = disks_of(vg, settings)
        free = [run for disk in disks for run in vg.disks[disk].free]
        pool = Pool(
            vg.extent_bytes,
            disks,
            merged([*free, *(run for volume in released for run in volume.lv.runs)]),
            tuple(volume.held for volume in own),
            tuple(run for volume in neighbours for run in volume.lv.runs),
            tuple(run for volume in scratch for run in volume.lv.runs),
        )
        recorded = records.read_sharing(name, vg.tags)
        sharing = share_out(pool, layout, recorded)
        ledger = ThickLedger(settings, pool, sharing.shares)
        unrecorded = sharing if layout.legs > 1 and sharing != recorded else None
        capacity = ClassCapacity(ledger.figures, ledger, unrecorded, basis=ledger)
    if not capacity.figures.total and capacity.figures.obstacle and (closed := closed_disks(vg, settings)):
        reason = f"{capacity.figures.obstacle}; {how_to_open(closed)}"
        capacity = replace(capacity, figures=capacity.figures.blocked(reason))
    if obstacle := _obstacle(inventory, layout):
        return ClassCapacity(capacity.figures.blocked(obstacle), basis=capacity.basis)
    if 0 < vg.max_volumes <= len(vg.volumes) - len(released):
        obstacle = f"group {vg.name} has reached its own limit of {vg.max_volumes} logical volumes"
        return replace(capacity, figures=replace(capacity.figures, obstacle=obstacle))
    return capacity


def pool_disks_of(vg: VolumeGroup, settings: StorageClass) -> frozenset[str]:
    """Empty unless the class has a thin pool."""
    pool = vg.volumes.get(settings.layout.pool) if isinstance(settings.layout, Thin) else None
    return vg.disks_under(pool) if pool else frozenset()


def rivals_of(vg: VolumeGroup, classes: Mapping[str, StorageClass], name: str) -> tuple[str, ...]:
    """The other classes of the group that draw on the same disks or pool. With none, the ledger is exact."""

    def stock(settings: StorageClass) -> set[str]:
        thin = settings.layout
        return {f"pool {thin.pool}"} if isinstance(thin, Thin) else set(disks_of(vg, settings))

    return tuple(other for other in classes if other != name and stock(classes[other]) & stock(classes[name]))


def _thin(
    inventory: Inventory, settings: StorageClass, thin: Thin, own: list[Volume], neighbours: list[Volume]
) -> ClassCapacity:
    vg = inventory.vg
    lv = vg.volumes.get(thin.pool)
    if lv is None or not lv.is_thin_pool:
        reason = f"group {vg.name} has no thin pool {thin.pool}"
        if lv:
            reason += f": that is the name of a {lv.segment_type} volume"
        elif shortfall := pool_shortfall(vg, settings):
            reason += f", nor room for one of {thin.size} bytes: {shortfall}"
        return ClassCapacity(Figures().blocked(reason))
    pool = ThinPool(
        vg.extent_bytes,
        lv.size_bytes,
        lv.data_percent or 0,
        lv.metadata_percent or 0,
        lv.zeroes_new_blocks,
        tuple(volume.size_bytes for volume in own),
        sum(volume.size_bytes for volume in neighbours if volume.lv.pool == thin.pool),
        sum(other.size_bytes for other in inventory.foreign() if other.pool == thin.pool),
    )
    figures = thin_figures(settings, thin, pool)
    if figures.obstacle is None and (lv.health or lv.data_percent is None):
        figures = figures.blocked(f"thin pool {thin.pool} is {lv.health or 'not active'}")
    return ClassCapacity(figures, basis=pool)


def _obstacle(inventory: Inventory, layout: Layout) -> str | None:
    """Why LVM could allocate nothing in this group, whatever is free."""
    vg = inventory.vg
    if vg.missing_disks:
        back = any(vg.disks[uuid].is_here for uuid in vg.missing_disks)
        restore = ", which is back and needs `vgextend --restoremissing`" * back
        return f"group {vg.name} is missing {vg.describe(vg.missing_disks)}{restore}"
    if not vg.writable:
        return f"group {vg.name} is read-only"
    if vg.metadata_free_bytes < metadata_reserve_bytes(inventory, layout):
        return f"the LVM metadata area of group {vg.name} is full"
    return None


def metadata_reserve_bytes(inventory: Inventory, layout: Layout) -> int:
    """Room for the wordiest next volume, spread over every free run, and for the tags that the volumes
    here may yet need. LVM also keeps the command line, and a copy of the tags on each leg's metadata."""
    parts = layout.metadata_extents * layout.legs
    runs = sum(len(disk.free) for disk in inventory.vg.disks.values())
    return (
        (2 + parts) * records.MAX_RECORD_BYTES
        + (2 + 2 * parts) * _LV_TEXT
        + runs * (_SEGMENT_TEXT + layout.legs * _STRIPE_TEXT)
        + len(inventory.volumes) * _LATER_TAGS_TEXT
    )


def volumes_in_metadata(inventory: Inventory, layout: Layout) -> int:
    """About how many more volumes LVM's metadata area holds, each of one segment with the usual tags."""
    parts = layout.metadata_extents * layout.legs
    each = (1 + parts) * _USUAL_TAGS_TEXT + (1 + 2 * parts) * _USUAL_LV_TEXT + _LATER_TAGS_TEXT
    spare = inventory.vg.metadata_free_bytes - metadata_reserve_bytes(inventory, layout)
    return max(0, spare // each + 1)
