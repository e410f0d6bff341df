"""Creating volumes: empty, restored from a snapshot, or cloned."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from csi_driver.capacity import NO_HINTS, Hints, SizeRange, headers, layout_of
from csi_driver.classes import backend_of, capacity_in, hint_rules, space
from csi_driver.engine import Runner
from csi_driver.errors import Conflict, Exhausted, InvalidRequest, NotFound
from csi_driver.host import mkfs_options
from csi_driver.host.filesystems import FILESYSTEMS
from csi_driver.metadata import BLANK, FORMATTING, RAW, Event, Kind, Record, State, ids
from csi_driver.node import Group, Node, Pending, Volume
from csi_driver.volumes import delete
from csi_driver.volumes.attach import access, encryption
from csi_driver.volumes.attach.access import Access
from csi_driver.volumes.building import under_construction
from csi_driver.volumes.copy import copies


class VolumeOptions(NamedTuple):
    """The parameters that are stored as they are, under their names in a `Record`."""

    read_iops: int = 0
    write_iops: int = 0
    read_bps: int = 0
    write_bps: int = 0
    mkfs_options: str = ""
    root_mode: str = ""

    def holds_for(self, record: Record) -> bool:
        return self == tuple(getattr(record, name) for name in self._fields)


@dataclass(frozen=True)
class CreateRequest:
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
    # Only an encrypted class will do.
    encrypted: bool = False
    options: VolumeOptions = field(default_factory=VolumeOptions)

    def kinds(self, like: Record | None) -> list[str]:
        return sorted({each.resolved(like) for each in self.accesses})


def create_volume(runner: Runner, request: CreateRequest) -> Volume:
    operations = runner.node.operations
    with (
        operations.locks.hold(lock_of(Kind.VOLUME, request.name)),
        operations.sources.hold(request.source, most=None),
    ):
        return runner.node.jobs.retry(lambda: _attempt(runner, request))


def is_taken(node: Node, kind: Kind, name: str) -> bool:
    """Whether one of this name exists in any state, or a call is making one."""
    return lock_of(kind, name) in node.operations.locks or node.lookup.named(kind, name) is not None


def lock_of(kind: Kind, name: str) -> str:
    return f"the {kind.noun} named {name!r}"


def _attempt(runner: Runner, request: CreateRequest) -> Volume:
    node, name = runner.node, request.class_name
    if existing := node.lookup.named(Kind.VOLUME, request.name):
        return _again(runner, existing, request)
    settings = node.config.classes.get(name)
    if settings is None:
        raise Exhausted(f"this node has no class {name!r}, only {', '.join(node.config.classes)}")
    if request.encrypted and not settings.encrypted:
        raise Exhausted(f"class {name} is not encrypted on this node")
    if reason := hint_rules.unmet(node, request.hints):
        raise Exhausted(reason)
    group = node.groups[settings.volume_group]
    source = _source(node, request) if request.source else None
    kinds = request.kinds(source.record if source else None)
    record = Record(
        id=ids.new_id(Kind.VOLUME, node.node_label, group.name),
        state=State.BUILDING if source else State.READY,
        class_name=name,
        layout=layout_of(settings.layout).name,
        wipe=settings.wipe,
        name=request.name,
        access="+".join(kinds),
        content=BLANK,
        source=request.source,
        claim=request.claim,
        namespace=request.namespace,
        hints=str(request.hints),
        info_file=request.info_file,
        **request.options._asdict(),
    )
    if source:
        encryption.refuse_copy(source, name, settings)
        encryption.flush(source)
    if record.mkfs_options and (source is None or source.record.content in (BLANK, FORMATTING)):
        _try_options(group, request, kinds)
    with under_construction(runner, group, record.id):
        with group.lock.held():
            inventory = runner.settle(group)
            if inventory and (existing := inventory.named(Kind.VOLUME, request.name)):
                return _again(runner, existing, request)
            step = capacity_in(group, inventory, name).figures.step if inventory else 0
            if inventory is None or not step:
                raise Exhausted(f"class {name}: {space.figures_in(group, inventory, name)}")
            record = msgspec.structs.replace(record, header_bytes=headers.for_new_volumes(settings, step))
            context = runner.context(group, inventory)
            if source is None:
                size = request.sizes.grant(step, access.min_bytes(kinds))
                capacity = space.Space(group, inventory, name, request.hints).for_volume(size)
                volume = backend_of(settings).allocate(context, capacity, _asked(record, request, size), size)
                if volume.record.state is State.BUILDING:
                    volume = runner.writer.update(volume, Event.FINISH_BUILDING)
                elif volume.record.state is State.COPYING:
                    group.passes.wake()
                    raise Pending(f"the volume named {request.name!r} is being zeroed")
                return volume
            least = max(access.min_bytes(kinds), source.size_bytes)
            size = request.sizes.grant(step, least, source.size_bytes)
            for kind in kinds:
                if problem := access.mismatch(kind, source.record, size):
                    raise InvalidRequest(problem)
            volume = copies.allocate_copy(context, _asked(record, request, size), size, source)
        volume = copies.begin(runner, volume)
    return _again(runner, volume, request)


def _try_options(group: Group, request: CreateRequest, kinds: list[str]) -> None:
    """mkfs takes memory by the size, so a size that the class will refuse is not tried."""
    size = request.sizes.grant(1, access.min_bytes(kinds))
    for kind in set(kinds) - {RAW}:
        options = mkfs_options.parse(request.options.mkfs_options, kind)
        if size <= space.figures_in(group, group.cache.read(), request.class_name).total:
            FILESYSTEMS[kind].try_options(size, options)


def _asked(record: Record, request: CreateRequest, size_bytes: int) -> Record:
    return msgspec.structs.replace(record, requested_bytes=request.sizes.short_of(size_bytes))


def _source(node: Node, request: CreateRequest) -> Volume:
    kind = ids.kind_of(request.source) or Kind.VOLUME
    source = get_source(node, request.source, kind)
    if source.record.state is State.FAILED:
        raise copies.failure_of(source)
    if source.record.state is not State.READY:
        raise Pending(f"{source.id} is still being copied")
    return source


def get_source(node: Node, id_: str, kind: Kind) -> Volume:
    try:
        return node.lookup.get(id_, kind)
    except NotFound:
        if ids.kind_of(id_) is kind and ids.node_of(id_) != node.node_label:
            raise Exhausted(f"{id_} is on node {ids.node_of(id_)}, and this is {node.node_label}") from None
        raise


def _again(runner: Runner, volume: Volume, request: CreateRequest) -> Volume:
    """Answer for a volume of this name that exists."""
    record, hints = volume.record, request.hints
    source = f"the source {record.source}" if record.source else "no source"
    has_the_hints = set(hints.required) <= set(volume.hints.required) and hints.names == volume.hints.names
    for same, what in (
        (record.class_name == request.class_name, f"in class {record.class_name}"),
        (request.sizes.admits(volume.size_bytes), f"with {volume.size_bytes} bytes"),
        (set(request.kinds(record)) <= set(record.access.split("+")), f"for use as {record.access}"),
        (record.source == request.source, f"with {source}"),
        (has_the_hints, f"with the hints {record.hints!r}"),
        (record.info_file == request.info_file, f"with infoFile={str(record.info_file).lower()}"),
        (record.is_encrypted or not request.encrypted, "without encryption"),
        (request.options.holds_for(record), "with other ceilings, mkfsOptions or rootMode"),
    ):
        if not same:
            raise Conflict(f"a volume named {request.name!r} exists {what}")
    if record.state is State.FAILED:
        # No caller has its ID, so none would ever delete it.
        delete.discard(runner, volume)
        raise copies.failure_of(volume)
    if record.state is not State.READY:
        work = "copied" if record.source else "zeroed"
        raise Pending(f"the volume named {request.name!r} is still being {work}")
    return volume
