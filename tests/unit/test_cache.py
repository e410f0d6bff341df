"""Who reads a group from its disks, and what the others are given meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from csi_driver.errors import Unavailable, WrongState
from csi_driver.host import locks
from csi_driver.lvm import namesakes
from csi_driver.node import cache as module
from csi_driver.node.cache import GroupCache
from csi_driver.node.locks import GroupLock
from csi_driver.node.ownership import OtherDriver
from csi_driver.node.record import GroupRecord
from csi_driver.waiting import poll
from tests.unit.groups import inventory_of, ours, record

WAIT_SECONDS = 30


class View:
    """It gives what the disks show when a read begins, and can be made to hang."""

    def __init__(self):
        self.shows = inventory_of([ours(record("vol", 1))], disks=("a", "b")).vg
        self.reads, self.answers = [], threading.Event()
        self.answers.set()

    def read(self, report):
        shown = self.shows
        self.reads.append(report)
        assert self.answers.wait(WAIT_SECONDS)
        if isinstance(shown, Exception):
            raise shown
        return shown

    def commit(self, **changes):
        self.shows = replace(self.shows, sequence=self.shows.sequence + 1, **changes)


@pytest.fixture
def view(tmp_path, monkeypatch):
    found = View()
    monkeypatch.setenv("HEADROOM_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setattr(locks, "DIRECTORY", tmp_path / "locks")
    monkeypatch.setattr(namesakes, "_claims", {})
    monkeypatch.setattr(module, "View", lambda name: found)
    monkeypatch.setattr(module, "hide_namesakes", lambda: None)
    return found


def opened(serving=True):
    lock = GroupLock("vg")
    return GroupCache("vg", lock, serving, GroupRecord("vg"), noting=False), lock


def elsewhere(work):
    with ThreadPoolExecutor() as pool:
        return pool.submit(work).result(WAIT_SECONDS)


def test_each_read_asks_the_disks_and_an_unchanged_group_is_sorted_once(view):
    cache, _ = opened()
    first = cache.read()
    assert cache.read() is first
    view.commit()
    assert cache.read().vg.sequence == 2
    assert len(view.reads) == 3


def test_during_a_change_others_get_what_the_holder_read_unless_they_insist(view):
    cache, lock = opened()
    with lock.held():
        before = cache.read()
        view.commit()
        assert elsewhere(cache.read) is before
        assert elsewhere(lambda: cache.read(fresh=True)).vg.sequence == 2
    assert cache.read().vg.sequence == 2


def test_the_holder_reads_again_only_after_a_command(view, monkeypatch):
    cache, lock = opened()
    with lock.held():
        assert cache.read() is cache.read()
        assert len(view.reads) == 1
        view.commit()
        monkeypatch.setattr(module.epochs, "change", object())
        assert cache.read().vg.sequence == 2


def test_the_next_holder_does_not_get_what_the_last_one_read(view):
    cache, lock = opened()
    with lock.held():
        cache.read()
    view.commit()
    with lock.held():
        assert cache.read().vg.sequence == 2


def test_those_who_ask_during_a_read_share_the_next_one(view):
    cache, _ = opened()
    view.answers.clear()
    with ThreadPoolExecutor(9) as pool:
        first = pool.submit(cache.read)
        assert poll(lambda: bool(view.reads), WAIT_SECONDS, 0.01)
        view.commit()
        later = [pool.submit(cache.read) for _ in range(8)]
        assert poll(lambda: cache._waiters._holders.total() == 9, WAIT_SECONDS, 0.01)
        view.answers.set()
    assert [each.result().vg.sequence for each in (first, *later)] == [1] + [2] * 8
    assert len(view.reads) == 2


def test_a_failure_is_not_kept_and_does_not_lose_the_last_inventory(view):
    cache, _ = opened()
    before, view.shows = cache.read(), Unavailable("it hangs")
    with pytest.raises(Unavailable, match="it hangs"):
        cache.read()
    assert cache.last is before
    view.shows = before.vg
    assert cache.read() is before


def test_a_group_that_is_gone_is_not_served_from_memory(view):
    cache, _ = opened()
    before, view.shows = cache.read(), None
    assert cache.read() is None
    assert cache.is_gone
    assert cache.last is before
    with pytest.raises(Unavailable, match="is gone"):
        cache.require()


def without_disk(vg, name):
    return replace(vg, disks=vg.disks | {name: replace(vg.disks[name], path="[unknown]", missing=True)})


def test_a_boot_with_only_a_disk_that_missed_commits_finds_no_group(view):
    whole, (cache, _) = view.shows, opened()
    view.commit(disks=without_disk(whole, "b").disks)
    cache.read()
    view.shows, (rebooted, _) = without_disk(whole, "a"), opened(serving=False)
    assert rebooted.read() is None
    assert "--stale" in rebooted.stale.reason
    rebooted.shows_stale_metadata = True
    assert rebooted.read().vg.sequence == whole.sequence


def test_another_group_of_the_name_is_served_only_if_it_has_no_volumes(view):
    cache, _ = opened()
    cache.read()
    view.shows = replace(view.shows, uuid="other")
    with pytest.raises(WrongState, match="has the UUID other"):
        cache.read()
    view.commit(volumes={})
    assert cache.read().vg.uuid == "other"


def test_a_second_driver_cannot_read_the_group_but_a_command_can(view):
    cache, _ = opened()
    cache.read()
    with pytest.raises(OtherDriver):
        opened()[0].read()
    assert opened(serving=False)[0].read()
