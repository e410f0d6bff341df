"""A pytest plugin. With HEADROOM_SAMPLE set, the tests that repeat one check on many layouts run on a few."""

import os
from collections import defaultdict

import pytest

# Which of its cases each runs. They start at different places, so that together they meet every layout.
CASES = {
    "test_a_bad_day": slice(4, None),
    "test_a_copy_goes_on_after_a_reboot": slice(1),
    "test_a_snapshot_and_its_restore_write_little_more_than_is_used": slice(1, None),
    "test_what_is_left_out_shows_no_earlier_bytes": slice(1, 2),
    "test_a_disk_is_drained_on_every_layout": slice(1, None, 6),
    "test_a_failed_disk_is_replaced_on_every_layout": slice(1, None, 4),
    "test_a_mirror_leaves_a_dying_disk_with_no_help": slice(1),
    "test_a_move_that_is_cut_off": slice(1),
    "test_a_scrub_finds_legs_that_differ_on_every_layout": slice(2, None, 4),
    "test_a_stale_disk_is_not_taken_back_without_the_newer_one": slice(1),
    "test_bad_sectors_never_become_a_copy": slice(1, None),
    "test_a_redundant_volume_mounts_degraded_and_is_repaired": slice(0, None, 2),
    "test_a_snapshot_outlives_its_source_on_every_layout": slice(0, None, 4),
    "test_a_snapshot_under_continuous_writes": slice(0, None, 2),
    "test_an_encrypted_volume_s_life_on_every_layout": slice(2, 4),
    "test_changing_the_class_leaves_its_volumes_as_they_are": slice(1),
    "test_the_other_filesystems_are_cloned_beside_their_source": slice(1, None),
    "test_an_adopted_volume_is_read_grown_and_given_back": slice(1, None, 2),
    "test_csi_sanity": slice(1, None),
    "test_every_layout_grows_over_all_its_disks": slice(2, None, 3),
    "test_laws": slice(1, None, 5),
    "test_the_next_owner_reads_none_of_the_old_bytes": slice(1, None, 3),
    "test_the_promise_holds_on_shredded_disks": slice(0, None, 3),
    "test_the_retry_ends_as_if_nothing_had_happened": slice(3, 21, 4),
    "test_worked_pools_are_built_in_full": slice(1, None, 3),
}
# These are slow, and each adds one further fault to a test that does run.
CASES |= dict.fromkeys(
    (
        "test_a_scrub_that_is_cut_off_starts_again",
        "test_the_last_whole_leg_fails_during_a_rebuild",
        "test_the_new_disk_fails_too_and_the_old_one_returns",
        "test_the_only_disk_of_a_pool_fails_during_its_move",
        "test_two_failed_disks_are_replaced_one_after_the_other",
    ),
    slice(0),
)
# These are slow, and CI runs each in both of `make test-variants`' guests.
CASES |= dict.fromkeys(
    ("test_a_failed_disk_under_a_copy_a_pool_and_a_wipe", "test_a_healthy_disk_under_a_copy_and_a_pool"),
    slice(0),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not os.environ.get("HEADROOM_SAMPLE"):
        return
    cases = defaultdict(list)
    for item in items:
        cases[item.originalname].append(item)
    chosen = {item for name, each in cases.items() for item in each[CASES.get(name, slice(None))]}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
