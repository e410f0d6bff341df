"""Every node's books, kept in step with the API. They depend on the facts alone, not on their order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from csi_driver.scheduler import facts
from csi_driver.scheduler.accounts import Charge, NodeBooks, books_of
from csi_driver.scheduler.facts import Fact, Key

_F = TypeVar("_F", bound=Fact)


class Table(Generic[_F]):
    """Facts of one kind, by key and by node."""

    def __init__(self) -> None:
        self.all: dict[Key, _F] = {}
        self._by_node: dict[str, dict[Key, _F]] = {}

    def on(self, node: str) -> Mapping[Key, _F]:
        return self._by_node.get(node, {})

    def put(self, key: Key, fact: _F | None) -> None:
        if (old := self.all.pop(key, None)) and old.node:
            del self._by_node[old.node][key]
            if not self._by_node[old.node]:
                del self._by_node[old.node]
        if fact:
            self.all[key] = fact
            if fact.node:
                self._by_node.setdefault(fact.node, {})[key] = fact


@dataclass(frozen=True, slots=True)
class Need:
    """A claim that has no volume yet."""

    key: Key
    claim: facts.Claim
    storage_class: facts.StorageClass
    # Before the node's rounding.
    size_bytes: int
    # Where its source is. Empty if it has none, or if that is not known to be ours.
    source_node: str = ""


class Ledger:
    def __init__(self) -> None:
        self.storage_classes = Table[facts.StorageClass]()
        self.claims = Table[facts.Claim]()
        self.volumes = Table[facts.Volume]()
        self.snapshots = Table[facts.Snapshot]()
        self.leases = Table[facts.Lease]()
        self.nodes: dict[str, NodeBooks] = {}

    def update(self, kind: type[Fact], changes: Mapping[Key, Fact | None], whole: bool = False) -> None:
        """Take in facts of one kind. None removes one; so does its absence, if these are the `whole`."""
        tables: dict[type[Fact], Table[Any]] = {
            facts.StorageClass: self.storage_classes,
            facts.Claim: self.claims,
            facts.Volume: self.volumes,
            facts.Snapshot: self.snapshots,
            facts.Lease: self.leases,
        }
        table = tables[kind]
        touched: set[str] = set()
        for key in changes.keys() | table.all.keys() if whole else changes:
            old, new = table.all.get(key), changes.get(key)
            if old != new:
                table.put(key, new)
                touched.update(self._nodes_of(old), self._nodes_of(new))
        for node in touched:
            if leases := self.leases.on(node):
                newest = max(leases.values(), key=lambda lease: lease.renewed)
                self.nodes[node] = books_of(newest, self._charges(node))
            else:
                self.nodes.pop(node, None)

    def need(self, key: Key, claim: facts.Claim) -> Need | None:
        """What the claim's volume would take. None if it is not for this driver."""
        storage_class = self.storage_classes.all.get(("", claim.storage_class))
        if storage_class is None or not storage_class.ours:
            return None
        source_node, source_bytes = self._source(claim.source) if claim.source else ("", 0)
        size_bytes = max(claim.size_bytes, 1 if claim.block else storage_class.min_bytes, source_bytes)
        return Need(key, claim, storage_class, size_bytes, source_node)

    def _source(self, source: facts.Source) -> tuple[str, int]:
        if source.is_snapshot:
            snapshot = self.snapshots.all.get(source.key)
            return (snapshot.node, snapshot.size_bytes) if snapshot else ("", 0)
        claim = self.claims.all.get(source.key)
        volume = self.volumes.all.get(("", claim.volume)) if claim else None
        return (volume.node, volume.size_bytes) if volume else ("", 0)

    def _nodes_of(self, fact: Fact | None) -> Iterator[str]:
        """The nodes whose books the fact bears on."""
        if isinstance(fact, facts.StorageClass):
            yield from self.nodes
        elif fact:
            yield fact.node
        if isinstance(fact, facts.Claim) and (volume := self.volumes.all.get(("", fact.volume))):
            yield volume.node

    def _charges(self, node: str) -> Iterator[Charge]:
        volumes = self.volumes.on(node)
        for (_, name), volume in volumes.items():
            storage_class = self.storage_classes.all.get(("", volume.storage_class))
            size_bytes = self._wanted_bytes(name, volume)
            yield Charge(volume.class_name, size_bytes, name, volume.lv_name, volume.created, storage_class)
        for key, claim in self.claims.on(node).items():
            # Claims and volumes come through separate watches, so either may be the first to show the other.
            name = claim.csi_name
            if claim.volume in ("", name) and ("", name) not in volumes and (need := self.need(key, claim)):
                storage_class = need.storage_class
                yield Charge(storage_class.class_name, need.size_bytes, name, storage_class=storage_class)
        if snapshots := self.snapshots.on(node):
            sources = {volume.lv_name: volume for volume in volumes.values()}
            # Only its source tells a snapshot's class. One that outlives it is in the report by then.
            for each in snapshots.values():
                if (source := sources.get(each.source_lv_name)) and not each.failed:
                    size_bytes = each.size_bytes or source.size_bytes
                    yield Charge(source.class_name, size_bytes, each.csi_name, each.lv_name, each.created)

    def _wanted_bytes(self, name: str, volume: facts.Volume) -> int:
        """With growth that is asked for. After a refusal, only the report knows the size."""
        claim = self.claims.all.get(volume.claim) if volume.claim else None
        if claim is None or claim.volume != name:
            return volume.size_bytes
        return 0 if claim.refused else max(volume.size_bytes, claim.size_bytes)
