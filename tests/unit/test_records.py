import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from csi_driver.capacity import hints
from csi_driver.capacity.extents import Run
from csi_driver.capacity.sharing import Sharing
from csi_driver.errors import WrongState
from csi_driver.host import mkfs_options
from csi_driver.metadata import group_tags, ids, volume_tags
from csi_driver.metadata.states import State
from csi_driver.metadata.volume_tags import Record

ID = ids.new_id(ids.Kind.VOLUME, "n" * 63, "data")
LV = ids.lv_name_of(ID)
PLAIN = Record(ID, State.READY, "class", "raid1:2", "zero")


@given(st.text().filter(lambda name: len(name.encode()) <= 128), st.booleans(), st.integers(0, 2**63 - 1))
def test_any_name_survives_as_a_valid_tag(name, twin, filled):
    record = Record(
        ID, State.READY, "class", "raid1:2", "zero", name, needs_new_uuid=twin, filled_bytes=filled
    )
    assert all(re.fullmatch(r"[A-Za-z0-9._+/=!:&#-]+", tag) for tag in record.tags())
    assert volume_tags.read_record(LV, record.tags() | {"someone-elses"}) == record


def test_the_wordiest_record_fits_the_metadata_reserve():
    long = "%" * 999
    texts = {"name": long, "claim": long, "namespace": long, "failure": "#" * 100, "source": ID}
    texts |= {"hints": "#" * hints.MAX_BYTES, "adopted": "a" * 127, "requested_bytes": 2**63 - 1}
    texts |= {"mkfs_options": "#" * mkfs_options.MAX_BYTES, "root_mode": "2775", "needs_mode": True}
    texts |= dict.fromkeys(("header_bytes", "read_bps", "write_bps", "read_iops", "write_iops"), 2**50)
    record = Record(
        ID, State.BUILDING, "c" * 63, "thin:" + "p" * 127, "discard", access="block+btrfs+ext4+xfs", **texts
    )
    assert sum(len(f'"{tag}", ') for tag in record.tags()) < volume_tags.MAX_RECORD_BYTES - 200


def test_tags_on_a_volume_of_another_name_are_not_ours():
    assert volume_tags.read_record("copy", PLAIN.tags()) is None


@pytest.mark.parametrize(
    "tags", [PLAIN.tags() | {"headroom.state=deleted"}, PLAIN.tags() - {"headroom.state=ready"}]
)
def test_damaged_tags_stop_with_an_error(tags):
    with pytest.raises(WrongState, match=LV):
        volume_tags.read_record(LV, tags)


def test_each_class_has_its_own_sharing_tag():
    sharing = Sharing((frozenset({"a-1", "b-2"}), frozenset()), "basis")
    tags = {group_tags.sharing_tag("fast", sharing), group_tags.sharing_tag("fast2", Sharing((), "other"))}
    assert group_tags.read_sharing("fast", tags) == sharing
    assert group_tags.read_sharing("fas", tags) is None


@given(st.text(min_size=1, max_size=256))
def test_any_node_gives_a_label_and_a_valid_id(node):
    label = ids.node_label(node)
    id_ = ids.new_id(ids.Kind.SNAPSHOT, label, "data")
    assert len(label) <= 63
    assert len(id_.encode()) <= 128
    assert (ids.kind_of(id_), ids.node_of(id_)) == (ids.Kind.SNAPSHOT, label)
    assert label != ids.node_label(node + "x")


def test_an_id_names_its_group_and_an_older_one_names_none():
    assert ids.names_group(ID, "data")
    assert not ids.names_group(ID, "data2")
    assert not ids.names_group("vol_5d41402abc4b2a76b9719d91.node-1", "data")


def test_a_list_of_unwiped_extents_leaves_the_record_readable():
    runs = {Run("he2Qf9-lh6K", 0, 5): "safe", Run("he2Qf9-lh6K", 70, 1): "safe"}
    tags = PLAIN.tags() | {group_tags.unwiped_tag(run, name) for run, name in runs.items()}
    assert "headroom.unwiped:he2Qf9-lh6K:70:1=safe" in tags
    assert (group_tags.read_unwiped(tags), volume_tags.read_record(LV, tags)) == (runs, PLAIN)
