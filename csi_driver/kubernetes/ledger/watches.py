"""Listing and watching the API, and handing every change to a ledger."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Protocol

from csi_driver.kubernetes import report
from csi_driver.kubernetes.api import Api, Object, Refused
from csi_driver.kubernetes.ledger import cached, objects
from csi_driver.kubernetes.ledger.cached import NAMES
from csi_driver.kubernetes.ledger.ledger import Changes

log = logging.getLogger(__name__)

VOLUMES = "/api/v1/persistentvolumes"
CONTENTS = f"/apis/{objects.SNAPSHOT_GROUP}/v1/volumesnapshotcontents"
# A watch is begun again so often, from where it was, since a dead connection would just be silent.
WATCH_SECONDS = 120
RETRY_SECONDS = 2.0
# How often to look whether the snapshot CRDs have been installed.
ABSENT_SECONDS = 15.0


class Follower(Protocol):
    def update(self, kind: type[cached.Cached], changes: Changes, whole: bool = False) -> None: ...

    def fall_behind(self, kind: type[cached.Cached]) -> None: ...


@dataclass(frozen=True)
class Feed:
    kind: type[cached.Cached]
    path: str
    reader: Callable[[Object], cached.Cached | None]
    query: dict[str, str] = field(default_factory=dict)
    # The answers with which the ledger does without this kind.
    absent_if: tuple[HTTPStatus, ...] = ()

    def read(self, item: Object) -> cached.Cached | cached.Unreadable | None:
        """Whatever goes wrong with one object must not stop the others from being read."""
        try:
            return self.reader(item)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"[:200]
            name = "/".join(filter(None, objects.key_of(item)))
            log.warning("cannot read %s, one of the %s: %r", name, NAMES[self.kind], reason)
            return cached.Unreadable(reason)


WAITING_PODS = Feed(cached.Pod, "/api/v1/pods", objects.waiting_pod, {"fieldSelector": "spec.nodeName="})


def feeds(namespace: str) -> list[Feed]:
    names, absent = f"/apis/{objects.SNAPSHOT_GROUP}/v1/volumesnapshots", (HTTPStatus.NOT_FOUND,)
    return [
        Feed(cached.StorageClass, "/apis/storage.k8s.io/v1/storageclasses", objects.storage_class),
        Feed(cached.Claim, "/api/v1/persistentvolumeclaims", objects.claim),
        Feed(cached.Volume, VOLUMES, objects.volume),
        Feed(cached.Snapshot, CONTENTS, objects.snapshot, {}, absent),
        Feed(cached.SnapshotName, names, objects.snapshot_name, {}, (*absent, HTTPStatus.FORBIDDEN)),
        Feed(cached.Lease, report.leases_in(namespace), objects.lease, {"labelSelector": report.KEY}),
    ]


async def read_all(api: Api, follower: Follower, feed: Feed) -> str | None:
    """Returns the version to watch from, or None if the cluster has no such kind."""
    found: dict[cached.Key, cached.Cached | cached.Unreadable] = {}
    version = None
    try:
        async for page in api.pages(feed.path, **feed.query):
            found |= {objects.key_of(item): entry for item in page["items"] if (entry := feed.read(item))}
            version = page["metadata"]["resourceVersion"]
    except Refused as error:
        if error.status not in feed.absent_if:
            raise
        found, version = {}, None
    follower.update(feed.kind, found, whole=True)
    if version is not None:
        log.info("read %d %s", len(found), NAMES[feed.kind])
    return version


async def follow(api: Api, follower: Follower, namespace: str) -> None:
    """Never returns."""
    await asyncio.gather(*(follow_one(api, follower, feed) for feed in feeds(namespace)))


async def follow_one(api: Api, follower: Follower, feed: Feed) -> None:
    while True:
        try:
            if (version := await read_all(api, follower, feed)) is not None:
                # The ledger has no cycles, and a collection that walks it delays a call noticeably.
                gc.unfreeze()
                gc.collect()
                gc.freeze()
                await _watch(api, follower, feed, version)
            await asyncio.sleep(ABSENT_SECONDS)
        except Exception as error:
            follower.fall_behind(feed.kind)
            log.warning("cannot follow %s, and will list them again: %r", NAMES[feed.kind], error)
            await asyncio.sleep(RETRY_SECONDS)


async def _watch(api: Api, follower: Follower, feed: Feed, version: str) -> None:
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WATCH_SECONDS):
                # Bookmarks keep the version of a quiet kind from growing too old to watch from.
                query = feed.query | {"resourceVersion": version, "allowWatchBookmarks": "true"}
                async for change, item in api.watch(feed.path, **query):
                    if change != "BOOKMARK":
                        entry = None if change == "DELETED" else feed.read(item)
                        follower.update(feed.kind, {objects.key_of(item): entry})
                    version = item["metadata"]["resourceVersion"]
