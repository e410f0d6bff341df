"""Listing and watching the API, and handing every change to the extender."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightkube import ApiError, AsyncClient, operators
from lightkube.generic_resource import create_global_resource, create_namespaced_resource

from csi_driver.scheduler import facts, objects, report
from csi_driver.scheduler.extender import KINDS, Extender

log = logging.getLogger(__name__)

PAGE = 500
# A watch is begun again so often, from where it was, since a dead connection would just be silent.
WATCH_SECONDS = 120
RETRY_SECONDS = 2.0
# How often to look whether the snapshot CRDs have been installed.
ABSENT_SECONDS = 15.0


@dataclass(frozen=True)
class _Feed:
    kind: type[facts.Fact]
    # A generic resource, whose objects are plain dictionaries.
    resource: Any
    where: dict[str, Any]
    fact_of: Callable[[objects.Object], facts.Fact | None]
    key_of: Callable[[objects.Object], facts.Key] = objects.key_of


async def follow(client: AsyncClient, extender: Extender, namespace: str) -> None:
    """Never returns."""
    classes = create_global_resource("storage.k8s.io", "v1", "StorageClass", "storageclasses")
    claims = create_namespaced_resource("", "v1", "PersistentVolumeClaim", "persistentvolumeclaims")
    volumes = create_global_resource("", "v1", "PersistentVolume", "persistentvolumes")
    leases = create_namespaced_resource("coordination.k8s.io", "v1", "Lease", "leases")
    contents = create_global_resource(
        objects.SNAPSHOT_GROUP, "v1", "VolumeSnapshotContent", "volumesnapshotcontents"
    )
    reports = {"namespace": namespace, "labels": {report.KEY: operators.exists()}}
    feeds = (
        _Feed(facts.StorageClass, classes, {}, objects.storage_class),
        _Feed(facts.Claim, claims, {"namespace": "*"}, objects.claim),
        _Feed(facts.Volume, volumes, {}, objects.volume),
        _Feed(facts.Snapshot, contents, {}, objects.snapshot, objects.snapshot_key_of),
        _Feed(facts.Lease, leases, reports, objects.lease),
    )
    await asyncio.gather(*(_follow(client, extender, feed) for feed in feeds))


async def _follow(client: AsyncClient, extender: Extender, feed: _Feed) -> None:
    while True:
        try:
            await _list_and_watch(client, extender, feed)
        except Exception as error:
            if feed.kind is facts.Snapshot and isinstance(error, ApiError) and error.status.code == 404:
                extender.update(feed.kind, {}, whole=True)
                await asyncio.sleep(ABSENT_SECONDS)
            else:
                extender.fall_behind(feed.kind)
                log.warning("cannot follow %s, and will list them again: %r", KINDS[feed.kind], error)
                await asyncio.sleep(RETRY_SECONDS)


async def _list_and_watch(client: AsyncClient, extender: Extender, feed: _Feed) -> None:
    listing = client.list(feed.resource, chunk_size=PAGE, **feed.where)
    found = {feed.key_of(item): fact async for item in listing if (fact := feed.fact_of(item))}
    extender.update(feed.kind, found, whole=True)
    log.info("read %d %s", len(found), KINDS[feed.kind])
    del found
    # The books hold no cycles, and a collection that walks them stops a call for tens of milliseconds.
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    version = listing.resourceVersion
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WATCH_SECONDS):
                async for event, item in client.watch(feed.resource, resource_version=version, **feed.where):
                    fact = None if event == "DELETED" else feed.fact_of(item)
                    extender.update(feed.kind, {feed.key_of(item): fact})
                    version = item["metadata"]["resourceVersion"]
