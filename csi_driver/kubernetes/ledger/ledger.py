"""Every node's capacity, kept in step with the API. The order in which objects arrive does not matter."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar, cast

import msgspec

from csi_driver.errors import Busy, InvalidRequest
from csi_driver.kubernetes.ledger import cached
from csi_driver.kubernetes.ledger.accounts import Charge, NodeCapacity, capacity_of
from csi_driver.kubernetes.ledger.cached import KINDS, Cached, Key, Unreadable

_F = TypeVar("_F", bound=Cached)
# None removes an object.
Changes = Mapping[Key, Cached | Unreadable | None]


class Table(Generic[_F]):
    """Cached objects of one kind, by key and by node."""

    def __init__(self, kind: type[_F]) -> None:
        self.kind = kind
        self.all: dict[Key, _F] = {}
        self._by_node: dict[str, dict[Key, _F]] = {}

    def on(self, node: str) -> Mapping[Key, _F]:
        return self._by_node.get(node, {})

    def nodes(self) -> Iterable[str]:
        return self._by_node.keys()

    def put(self, key: Key, entry: _F | None) -> None:
        if (old := self.all.pop(key, None)) and old.node:
            del self._by_node[old.node][key]
            if not self._by_node[old.node]:
                del self._by_node[old.node]
        if entry:
            self.all[key] = entry
            if entry.node:
                self._by_node.setdefault(entry.node, {})[key] = entry


@dataclass(frozen=True, slots=True)
class Need:
    """A claim that has no volume yet."""

    key: Key
    claim: cached.Claim
    storage_class: cached.StorageClass
    # Before the node's rounding.
    size_bytes: int
    # Where its source is. Empty if it has none, or if that is not known to be ours.
    source_node: str = ""
    # The provisioner refuses a copy that asks for less than the API says of its source.
    least_request: int = 0
    # A PersistentVolume that is reserved for it, and not yet bound.
    reserved_volume: str = ""
    # Of a clone.
    source_lv_name: str = ""

    @property
    def unplaced(self) -> "Need":
        """As if no node had been selected for it."""
        return replace(self, claim=msgspec.structs.replace(self.claim, node=""))


class Ledger:
    def __init__(self) -> None:
        self.storage_classes = Table(cached.StorageClass)
        self.claims = Table(cached.Claim)
        self.volumes = Table(cached.Volume)
        self.snapshots = Table(cached.Snapshot)
        self.snapshot_names = Table(cached.SnapshotName)
        self.leases = Table(cached.Lease)
        self.nodes: dict[str, NodeCapacity] = {}
        # The names of the PersistentVolumes that wait for each claim.
        self._reserved_volumes: dict[Key, set[str]] = {}
        # Why each such object could not be read.
        self.unreadable: dict[type[Cached], dict[Key, str]] = {kind: {} for kind in KINDS}
        # The kinds that have not been read yet, or whose watch has failed.
        self.behind: set[type[Cached]] = set(KINDS)

    def update(self, kind: type[Cached], changes: Changes, whole: bool = False) -> None:
        """Take in objects of one kind. If these are the `whole`, all others are removed."""
        tables: dict[type[Cached], Table[Any]] = {
            cached.StorageClass: self.storage_classes,
            cached.Claim: self.claims,
            cached.Volume: self.volumes,
            cached.Snapshot: self.snapshots,
            cached.SnapshotName: self.snapshot_names,
            cached.Lease: self.leases,
        }
        table, unreadable = tables[kind], self.unreadable[kind]
        if whole:
            self.behind.discard(kind)
            unreadable.clear()
        touched: set[str] = set()
        for key in changes.keys() | table.all.keys() if whole else changes:
            old, new = table.all.get(key), changes.get(key)
            unreadable.pop(key, None)
            if isinstance(new, Unreadable):
                unreadable[key], new = new.reason, None
            if old != new:
                table.put(key, new)
                self._index_reserved_volume(key[1], old, new)
                touched.update(self._nodes_of(old), self._nodes_of(new))
        # The first VolumeSnapshot and the last change how every source is found.
        if kind is cached.SnapshotName and len(table.all) <= len(changes):
            touched.update(self.nodes)
        moved: set[str] = set()
        for node in touched:
            before = self._names_on(node)
            self._recount(node)
            if kind is cached.Lease:
                moved |= before ^ self._names_on(node)
        # A volume whose disks have gone to another node counts there alone, as soon as that reports it.
        if moved:
            for node in [node for node, each in self.nodes.items() if not moved.isdisjoint(each.absent)]:
                self._recount(node)

    def _recount(self, node: str) -> None:
        if self._lease_of(node):
            self.nodes[node] = self.capacity_with(node, self.claims.on(node))
        else:
            self.nodes.pop(node, None)

    def capacity_with(self, node: str, claims: Mapping[Key, cached.Claim]) -> NodeCapacity:
        """Of a node that has reported, if these claims were the ones that have selected it."""
        lease = self._lease_of(node)
        assert lease
        return capacity_of(lease, self._charges(node, claims), partial(self.is_listed, but=node))

    def _names_on(self, node: str) -> set[str]:
        return self.nodes[node].names if node in self.nodes else set()

    def is_listed(self, lv_name: str, but: str = "") -> bool:
        """Whether the last report of any node `but` that one has it, however old the report is."""
        return any(lv_name in each.names and node != but for node, each in self.nodes.items())

    def _index_reserved_volume(self, name: str, old: Cached | None, new: Cached | None) -> None:
        if isinstance(old, cached.Volume) and old.claim and old.awaits_claim:
            self._reserved_volumes[old.claim].remove(name)
            if not self._reserved_volumes[old.claim]:
                del self._reserved_volumes[old.claim]
        if isinstance(new, cached.Volume) and new.claim and new.awaits_claim:
            self._reserved_volumes.setdefault(new.claim, set()).add(name)

    def fall_behind(self, kind: type[Cached]) -> None:
        """Place no claim until the whole of this kind has been given again."""
        self.behind.add(kind)

    def needs(self, claims: Iterable[Key]) -> list[Need]:
        """Those of a pod's claims that this driver has yet to make a volume for."""
        needs = []
        for key in dict.fromkeys(claims):
            claim = self._required(self.claims, key, f"claim {key[1]}")
            if not claim.volume:
                description = f"the StorageClass of claim {key[1]}"
                self._required(self.storage_classes, ("", claim.storage_class), description)
                if need := self.need(key, claim):
                    needs.append(need)
        if needs and self.behind:
            raise Busy(f"the ledger is reading {', '.join(sorted(KINDS[kind] for kind in self.behind))}")
        return needs

    def _required(self, table: Table[_F], key: Key, description: str) -> _F:
        if found := table.all.get(key):
            return found
        if reason := self.unreadable[cast(type[Cached], table.kind)].get(key):
            raise InvalidRequest(f"Headroom cannot read {description}: {reason}")
        raise Busy(f"the ledger has not yet seen {description}")

    def need(self, key: Key, claim: cached.Claim) -> Need | None:
        """What the claim's volume would take. None if it is not for this driver."""
        storage_class = self.storage_classes.all.get(("", claim.storage_class))
        if storage_class is None or not storage_class.ours:
            return None
        source = self._source(claim.source) if claim.source else None
        smallest = 1 if claim.block else storage_class.min_bytes
        size_bytes = max(claim.size_bytes, smallest, self._size_of(source) if source else 0)
        node, least = source.node if source else "", self._least_request(claim, source)
        reserved = min(self._reserved_volumes.get(key, ()), default="")
        cloned = source.lv_name if isinstance(source, cached.Volume) else ""
        return Need(key, claim, storage_class, size_bytes, node, least, reserved, cloned)

    def _least_request(self, claim: cached.Claim, source: cached.Volume | cached.Snapshot | None) -> int:
        if isinstance(source, cached.Snapshot):
            return source.size_bytes
        original = self.claims.all.get(claim.source.key) if claim.source and source else None
        return original.size_bytes if original else 0

    def _source(self, source: cached.Source) -> cached.Volume | cached.Snapshot | None:
        if not source.is_snapshot:
            claim = self.claims.all.get(source.key)
            return self.volumes.all.get(("", claim.volume)) if claim else None
        if self.snapshot_names.all:
            name = self.snapshot_names.all.get(source.key)
            snapshot = self.snapshots.all.get(("", name.content)) if name else None
        else:
            # A role may allow reading only the contents. Of those with this name, the older are retained.
            named = (each for each in self.snapshots.all.values() if each.named == source.key)
            snapshot = max(named, key=lambda each: (each.created, each.uid), default=None)
        return snapshot if snapshot and not snapshot.failed else None

    def _size_of(self, source: cached.Volume | cached.Snapshot) -> int:
        """The API's figure may be a request: one before rounding, or for growth that was refused."""
        lease = self._lease_of(source.node)
        reports = lease.report.classes.values() if lease else ()
        listed = (each for report in reports for each in report.volumes)
        return next((each.size_bytes for each in listed if each.lv_name == source.lv_name), source.size_bytes)

    def _lease_of(self, node: str) -> cached.Lease | None:
        return max(self.leases.on(node).values(), key=lambda lease: lease.renewed, default=None)

    def _nodes_of(self, entry: Cached | None) -> Iterator[str]:
        """The nodes whose capacity the object affects."""
        if isinstance(entry, cached.StorageClass):
            yield from self.nodes
        elif entry:
            yield entry.node
        if isinstance(entry, cached.Claim) and (volume := self.volumes.all.get(("", entry.volume))):
            yield volume.node
        if isinstance(entry, cached.SnapshotName) and (
            snapshot := self.snapshots.all.get(("", entry.content))
        ):
            yield snapshot.node

    def _charges(self, node: str, claims: Mapping[Key, cached.Claim]) -> Iterator[Charge]:
        volumes = self.volumes.on(node)
        for (_, name), volume in volumes.items():
            size, of = (
                self._wanted_bytes(name, volume),
                self.storage_classes.all.get(("", volume.storage_class)),
            )
            yield Charge(
                volume.class_name,
                size,
                name,
                volume.lv_name,
                volume.created,
                of,
                volume.claim,
                growth_bytes=max(0, size - volume.size_bytes),
            )
        for need in self._coming(node, claims):
            of, claim = need.storage_class, need.claim
            yield Charge(
                of.class_name,
                need.size_bytes,
                claim.csi_name,
                "",
                claim.written,
                of,
                need.key,
                need.source_lv_name,
            )
        if snapshots := self.snapshots.on(node):
            sources = {volume.lv_name: volume for volume in volumes.values()}
            # Only its source tells a snapshot's class. One that outlives it is in the report by then.
            for each in snapshots.values():
                if (source := sources.get(each.source_lv_name)) and not each.failed:
                    size_bytes = each.size_bytes or self._size_of(source)
                    yield Charge(
                        source.class_name,
                        size_bytes,
                        each.csi_name,
                        each.lv_name,
                        each.created,
                        source_lv_name=source.lv_name,
                    )

    def _coming(self, node: str, claims: Mapping[Key, cached.Claim]) -> Iterator[Need]:
        """Those of the node's claims that have no volume yet."""
        volumes = self.volumes.on(node)
        fillers = Counter(claim.fills for claim in claims.values() if claim.fills)
        for key, claim in claims.items():
            # Claims and volumes come through separate watches, so either may be the first to show the other.
            if claim.volume not in ("", claim.csi_name) or ("", claim.csi_name) in volumes:
                continue
            if claim.awaits and any(volume.claim == key for volume in volumes.values()):
                continue
            if fillers[claim.awaits] > 0:
                fillers[claim.awaits] -= 1
            elif (need := self.need(key, claim)) and claim.size_bytes >= need.least_request:
                yield need

    def _wanted_bytes(self, name: str, volume: cached.Volume) -> int:
        """With growth that is asked for. After a refusal, only the report knows the size."""
        claim = self.claims.all.get(volume.claim) if volume.claim else None
        if claim is None or claim.volume != name:
            return volume.size_bytes
        return 0 if claim.refused else max(volume.size_bytes, claim.size_bytes)
