"""Metrics for Prometheus. Those of groups, classes and volumes are read from the disks at each scrape."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextvars import copy_context
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from csi_driver.addresses import host_and_port
from csi_driver.capacity import per_disk
from csi_driver.classes import backend_of
from csi_driver.diagnostics import health, overview
from csi_driver.disks import scrub_pauses
from csi_driver.disks.replace import progress
from csi_driver.disks.scrub import percent_done
from csi_driver.errors import ConfigError, WrongState
from csi_driver.lvm import LogicalVolume, VolumeGroup, redundancy
from csi_driver.metadata import Kind, orders, scrub_tags
from csi_driver.node import Group, Inventory, Node, Volume
from csi_driver.waiting import in_thread

# Below Prometheus's default timeout, so that a group that hangs hides no other.
READ_SECONDS = 8.0
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GROUP, _VOLUME = ["volume_group"], ["class", "volume", "namespace", "claim"]
_GAUGES = {
    "class_total_bytes": ("What the class holds when it is empty.", ["class"]),
    "class_available_bytes": ("What can be created now.", ["class"]),
    "class_volumes": ("The volumes and snapshots that count against maxVolumes.", ["class"]),
    "class_max_volumes": ("The class's maxVolumes.", ["class"]),
    "thin_pool_data_ratio": ("How full the pool's data is, from 0 to 1.", ["class"]),
    "thin_pool_metadata_ratio": ("How full the pool's metadata is, from 0 to 1.", ["class"]),
    "thin_volume_used_bytes": ("What it has in its pool, with the blocks that it shares.", _VOLUME),
    "volume_abnormal": ("1 for a volume in trouble, else 0.", _VOLUME),
    "volume_lost_legs": ("The legs of a RAID volume that are missing, dropped or being rebuilt.", _VOLUME),
    "volume_scrub_end_time_seconds": ("When its last scrub ended, since 1970. 0 if none has.", _VOLUME),
    "volume_scrub_mismatches": ("The sectors in which its last scrub found the legs to differ.", _VOLUME),
    "volume_scrub_progress_ratio": ("How far a running scrub has come, from 0 to 1.", _VOLUME),
    "group_disks": ("The disks of the group, with the missing ones.", _GROUP),
    "group_missing_disks": ("The disks that are away, or are back and have yet to rejoin.", _GROUP),
    "group_unread_bytes": ("The free space that has yet to be read for zeros.", _GROUP),
    "disk_work": ("The disks that are being replaced, drained, forgotten or rejoined.", [*_GROUP, "action"]),
    "disk_work_stuck": ("1 if that work keeps failing or waits for an operator, else 0.", _GROUP),
    "disk_work_remaining_bytes": ("What that work has still to rebuild, move and wipe.", _GROUP),
    "jobs": ("The wipes and copies that run or wait.", ["kind"]),
    "job_remaining_bytes": ("What wipes and copies have still to write.", ["kind"]),
}
_Gauges = dict[str, GaugeMetricFamily]


def serve(node: Node, address: str) -> Callable[[str, str, float], None]:
    """Returns a function to tell of each call's method, status code and seconds."""
    host, port = host_and_port("--metrics-address", address)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Disks(node))
    calls = Counter("headroom_calls", "CSI calls that have ended.", ["method", "code"], registry=registry)
    times = Histogram(
        "headroom_call_seconds", "How long they took.", ["method"], registry=registry, buckets=_BUCKETS
    )
    try:
        start_http_server(port, host or "0.0.0.0", registry)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {address}: {error}") from error

    def observe(method: str, code: str, seconds: float) -> None:
        calls.labels(method, code).inc()
        times.labels(method).observe(seconds)

    return observe


class _Disks(Collector):
    def __init__(self, node: Node) -> None:
        self._node = node
        # With the command's options, which the web server's threads lack.
        self._context = copy_context()
        self._lock = threading.Lock()
        self._reads: dict[Group, Future[Inventory | None]] = {}
        self._statuses: dict[Group, Future[progress.Status | None]] = {}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        return self._context.copy().run(self._collect)

    def _collect(self) -> Iterator[GaugeMetricFamily]:
        gauges = {
            name: GaugeMetricFamily(f"headroom_{name}", text, labels=labels)
            for name, (text, labels) in _GAUGES.items()
        }
        reads = {group: self._read(group) for group in self._node.groups.values()}
        statuses = {group: self._status(group, read) for group, read in reads.items()}
        wait(list[Future[Any]]((*reads.values(), *statuses.values())), READ_SECONDS)
        remaining: dict[str, list[float]] = {"wipe": [], "copy": []}
        examiner = health.Examiner(self._node)
        for group, read in reads.items():
            answers = read.done() and not read.exception()
            inventory = read.result() if answers else group.cache.last
            for name in group.classes:
                _add_class(gauges, group, inventory, name, answers)
            _add_disks(gauges, group, gone=answers and not inventory)
            if inventory and statuses[group].done() and not statuses[group].exception():
                _add_disk_work(gauges, group, statuses[group].result())
            if inventory:
                _add_arrays(gauges, group, inventory)
                unread = per_disk(group.zeros.to_read(inventory.vg)).total() * inventory.vg.extent_bytes
                gauges["group_unread_bytes"].add_metric([group.name], unread)
            # Those of a group that is gone, or does not answer, are all in trouble.
            if (last := group.cache.last) is None:
                continue
            for volume in last.volumes.values():
                record = volume.record
                if record.kind is Kind.VOLUME and volume.visible:
                    abnormal = not (answers and inventory) or examiner.condition_of(volume).abnormal
                    gauges["volume_abnormal"].add_metric(_labels_of(volume), abnormal)
                    if answers and inventory and (used := overview.used_bytes(volume)) is not None:
                        gauges["thin_volume_used_bytes"].add_metric(_labels_of(volume), used)
                if (progress := overview.progress_of(last, volume)) and progress.of in remaining:
                    remaining[progress.of].append(round(volume.size_bytes * (1 - progress.percent / 100)))
        for kind, sizes in remaining.items():
            gauges["jobs"].add_metric([kind], len(sizes))
            gauges["job_remaining_bytes"].add_metric([kind], sum(sizes))
        return iter(gauges.values())

    def _read(self, group: Group) -> Future[Inventory | None]:
        """One read at a time for each group, however often a hung one is scraped."""
        with self._lock:
            if group not in self._reads or self._reads[group].done():
                self._reads[group] = in_thread(lambda: group.cache.read(fresh=True))
            return self._reads[group]

    def _status(self, group: Group, read: Future[Inventory | None]) -> Future[progress.Status | None]:
        """This opens the disks too, and so may hang."""

        def status() -> progress.Status | None:
            inventory = read.result()
            return progress.status_of(group, inventory) if inventory else None

        with self._lock:
            if group not in self._statuses or self._statuses[group].done():
                self._statuses[group] = in_thread(status)
            return self._statuses[group]


def _add_class(gauges: _Gauges, group: Group, inventory: Inventory | None, name: str, answers: bool) -> None:
    row, settings = overview.class_row(group, inventory, name), group.classes[name]
    gauges["class_total_bytes"].add_metric([name], row.total)
    gauges["class_available_bytes"].add_metric([name], row.available if answers else 0)
    gauges["class_volumes"].add_metric([name], len(inventory.of_class(name)) if inventory else 0)
    gauges["class_max_volumes"].add_metric([name], settings.max_volumes)
    if inventory and (pool := backend_of(settings).pool_of(inventory.vg, settings)):
        for part, percent in (("data", pool.data_percent), ("metadata", pool.metadata_percent)):
            if percent is not None:
                gauges[f"thin_pool_{part}_ratio"].add_metric([name], percent / 100)


def _add_disks(gauges: _Gauges, group: Group, gone: bool) -> None:
    """Nothing for a group that this node is not known to have had, which may belong to other nodes."""
    last, disks = group.cache.last, 0
    if last:
        disks = len(last.vg.disks)
    elif gone:
        with contextlib.suppress(WrongState):
            known = group.record.read()
            disks = len(known.disks) if known.uuid else 0
    if disks:
        missing = len(last.vg.missing_disks) if last and not gone else disks
        gauges["group_disks"].add_metric([group.name], disks)
        gauges["group_missing_disks"].add_metric([group.name], missing)


def _add_disk_work(gauges: _Gauges, group: Group, status: progress.Status | None) -> None:
    actions = [order.action for order in status.orders] if status else []
    for action in orders.Action:
        gauges["disk_work"].add_metric([group.name, action.value], actions.count(action))
    gauges["disk_work_stuck"].add_metric([group.name], bool(status and not status.working))
    gauges["disk_work_remaining_bytes"].add_metric([group.name], status.remaining_bytes if status else 0)


def _add_arrays(gauges: _Gauges, group: Group, inventory: Inventory) -> None:
    """For the volumes on RAID. Those of a thin pool all have the pool's values."""
    vg, by_holder = inventory.vg, dict[str, dict[str, float]]()
    for volume in inventory.volumes.values():
        holder = vg.holder_of(volume.lv)
        if volume.record.kind is Kind.VOLUME and volume.visible and any(p.is_raid for p in holder.parts):
            if holder.name not in by_holder:
                by_holder[holder.name] = _array_values(group, vg, holder)
            for name, value in by_holder[holder.name].items():
                gauges[name].add_metric(_labels_of(volume), value)


def _array_values(group: Group, vg: VolumeGroup, lv: LogicalVolume) -> dict[str, float]:
    scrub, percent = scrub_tags.read(lv.tags), percent_done(vg, lv)
    percent = scrub_pauses.percent_of(group, lv) if percent is None else percent
    return {
        "volume_lost_legs": max(len(part.lost) for part in redundancy.examine(vg, lv).parts),
        "volume_scrub_end_time_seconds": scrub.ended,
        "volume_scrub_mismatches": scrub.mismatches,
        **({} if percent is None else {"volume_scrub_progress_ratio": percent / 100}),
    }


def _labels_of(volume: Volume) -> list[str]:
    return [volume.record.class_name, volume.id, volume.record.namespace, volume.record.claim]
