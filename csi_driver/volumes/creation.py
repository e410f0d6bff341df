"""Creating volumes: empty, restored from a snapshot, or cloned."""

from dataclasses import dataclass, field

import msgspec

from csi_driver.capacity.figures import SizeRange
from csi_driver.capacity.hints import NO_HINTS, Hints
from csi_driver.capacity.layouts import layout_of
from csi_driver.errors import Conflict, Exhausted, InvalidRequest, NotFound
from csi_driver.volumes import access, copying, ids, placing, removal, space
from csi_driver.volumes.access import Access
from csi_driver.volumes.books import books_of
from csi_driver.volumes.building import allocate, under_construction
from csi_driver.volumes.ids import Kind
from csi_driver.volumes.inventory import Volume
from csi_driver.volumes.records import BLANK, Record, State
from csi_driver.volumes.settling import settled
from csi_driver.volumes.store import Store
from csi_driver.volumes.waiting import Pending


@dataclass(frozen=True)
class Order:
    name: str
    class_name: str
    sizes: SizeRange = field(default_factory=SizeRange)
    accesses: tuple[Access, ...] = ()
    # The ID of a snapshot or a volume to copy.
    source: str = ""
    claim: str = ""
    namespace: str = ""
    hints: Hints = NO_HINTS
    info_file: bool = False

    def kinds(self, like: Record | None) -> list[str]:
        return sorted({each.resolved(like) for each in self.accesses})


def create_volume(store: Store, order: Order) -> Volume:
    with store.claims.hold(f"the volume named {order.name!r}"), store.sources.hold(order.source, most=None):
        return store.jobs.patiently(lambda: _attempt(store, order))


def _attempt(store: Store, order: Order) -> Volume:
    if existing := store.named(Kind.VOLUME, order.name):
        return _again(store, existing, order)
    settings = store.config.classes.get(order.class_name)
    if settings is None:
        raise Exhausted(
            f"this node has no class {order.class_name!r}, only {', '.join(store.config.classes)}"
        )
    if reason := placing.unmet(store, order.hints):
        raise Exhausted(reason)
    group = store.groups[settings.volume_group]
    source = _source(store, order) if order.source else None
    kinds = order.kinds(source.record if source else None)
    record = Record(
        id=ids.new_id(Kind.VOLUME, store.node_label, group.name),
        state=State.BUILDING if source else State.READY,
        class_name=order.class_name,
        layout=layout_of(settings.layout).name,
        wipe=settings.wipe,
        name=order.name,
        access="+".join(kinds),
        content=BLANK,
        source=order.source,
        claim=order.claim,
        namespace=order.namespace,
        hints=str(order.hints),
        info_file=order.info_file,
    )
    with under_construction(store, group, record.id):
        with group.locked():
            inventory = settled(store, group)
            if inventory and (existing := inventory.named(Kind.VOLUME, order.name)):
                return _again(store, existing, order)
            step = books_of(inventory, order.class_name, settings).figures.step if inventory else 0
            if inventory is None or not step:
                raise Exhausted(
                    f"class {order.class_name}: {space.figures_in(group, inventory, order.class_name)}"
                )
            if source is None:
                size = order.sizes.grant(step, access.min_bytes(kinds))
                books = space.for_volume(group, inventory, order.class_name, size, order.hints)
                return allocate(group, inventory.vg, books, _asked(record, order, size), size)
            size = order.sizes.grant(step, max(access.min_bytes(kinds), source.size_bytes), source.size_bytes)
            for kind in kinds:
                if problem := access.mismatch(kind, source.record, size):
                    raise InvalidRequest(problem)
            volume = copying.allocate_copy(group, inventory, _asked(record, order, size), size, source)
        volume = copying.begin(store, volume)
    return _again(store, volume, order)


def _asked(record: Record, order: Order, size_bytes: int) -> Record:
    return msgspec.structs.replace(record, requested_bytes=order.sizes.short_of(size_bytes))


def _source(store: Store, order: Order) -> Volume:
    kind = ids.kind_of(order.source) or Kind.VOLUME
    source = get_source(store, order.source, kind)
    if source.record.state is State.FAILED:
        raise copying.failure_of(source)
    if source.record.state is not State.READY:
        raise Pending(f"{source.id} is still being copied")
    return source


def get_source(store: Store, id_: str, kind: Kind) -> Volume:
    try:
        return store.get(id_, kind)
    except NotFound:
        if ids.kind_of(id_) is kind and ids.node_of(id_) != store.node_label:
            raise Exhausted(f"{id_} is on node {ids.node_of(id_)}, and this is {store.node_label}") from None
        raise


def _again(store: Store, volume: Volume, order: Order) -> Volume:
    """Answer for a volume of this name that exists."""
    record = volume.record
    for same, what in (
        (record.class_name == order.class_name, f"in class {record.class_name}"),
        (order.sizes.admits(volume.size_bytes), f"with {volume.size_bytes} bytes"),
        (set(order.kinds(record)) <= set(record.access.split("+")), f"for use as {record.access}"),
        (
            record.source == order.source,
            f"with the source {record.source}" if record.source else "with no source",
        ),
        (
            set(order.hints.required) <= set(volume.hints.required)
            and order.hints.names == volume.hints.names,
            f"with the hints {record.hints!r}",
        ),
        (record.info_file == order.info_file, f"with infoFile={str(record.info_file).lower()}"),
    ):
        if not same:
            raise Conflict(f"a volume named {order.name!r} exists {what}")
    if record.state is State.FAILED:
        # No caller has its ID, so none would ever delete it.
        removal.discard(store, volume)
        raise copying.failure_of(volume)
    if record.state is not State.READY:
        raise Pending(f"the volume named {order.name!r} is still being copied")
    return volume
