"""A pytest plugin. With HEADROOM_SAMPLE set, the slow tests that repeat one kind of check take turns.

HEADROOM_TURN says whose turn it is. A test that this file does not name runs every time, with all its cases.
"""

import os
import random
import zlib

import pytest

from tests.lab.setting import ROOT

TURN = int(os.environ.get("HEADROOM_TURN") or 0)
_CRASH = "test_the_retry_ends_as_if_nothing_had_happened"

# These run in every turn. A name is a test with all its cases, or one case as pytest prints it.
ALWAYS = [
    # A crash of each CSI call that changes something.
    f"{_CRASH}[mirror-create]",
    f"{_CRASH}[mirror-delete]",
    f"{_CRASH}[mirror-expand]",
    f"{_CRASH}[mirror-snapshot]",
    f"{_CRASH}[mirror-delete_a_snapshot]",
    f"{_CRASH}[mirror-clone]",
    f"{_CRASH}[mirror-stage]",
    f"{_CRASH}[mirror-unstage]",
    f"{_CRASH}[mirror-publish]",
    f"{_CRASH}[mirror-unpublish]",
    # Each fault of the lvm shell, and a kill and a power cut at a commit.
    "test_a_create_meets_each_kind_of_fault",
    # Each way in which data was once lost, spoiled or exposed.
    "test_no_write_is_lost_while_the_old_disk_is_away_for_a_second[linear]",
    "test_a_sector_that_goes_bad_during_a_move_is_never_read_wrong",
    "test_a_parity_pool_that_has_grown_survives_a_disk",
    "test_a_stale_leg_is_not_served_and_never_wins[raid1]",
    "test_once_a_stale_leg_is_accepted_the_other_does_not_come_back_over_it[raid1]",
    "test_stale_metadata_is_not_acted_on[returns]",
    "test_a_delete_is_on_record_before_it_is_answered",
    "test_a_first_sync_of_parity_goes_on_after_a_boot_and_a_snapshot_waits_for_it",
    "test_a_repair_that_was_cut_off_leaves_a_leg_that_can_stand_in[raid1-kill]",
    "test_a_raw_volume_reads_zeros_when_new_grown_or_restored[linear]",
    "test_wiped_extents_are_known_until_someone_else_has_had_them",
    "test_every_volume_of_a_full_pool_can_be_written_while_one_is_copied_out",
    "test_an_xfs_and_its_copy_grow_onto_nothing_that_the_other_has_left",
]

# How many of a test's other cases run in a turn. Tests in one tuple share that number.
TURNS = {
    "test_a_bad_day": 1,
    _CRASH: 2,
    "test_a_disk_command_ends_as_if_nothing_had_happened": 1,
    "test_a_pool_ends_as_if_nothing_had_happened": 1,
    # The figures.
    "test_each_class_is_filled_to_its_total_at_the_same_moment": 1,
    "test_laws": 1,
    "test_the_promise_holds_on_shredded_disks": 2,
    "test_worked_pools_are_built_in_full": 3,
    "test_a_pool_goes_on_the_fewest_disks": 2,
    # A volume's life.
    "test_an_adopted_volume_is_read_grown_and_given_back": 1,
    "test_an_encrypted_volume_s_life_on_every_layout": 1,
    "test_changing_the_class_leaves_its_volumes_as_they_are": 1,
    "test_csi_sanity": 1,
    "test_every_layout_grows_over_all_its_disks": 2,
    "test_a_retry_grows_the_filesystem": 1,
    "test_a_raw_volume_grows_onto_zeros_after_a_reboot": 1,
    "test_a_filesystem_grows_at_once_if_it_is_mounted_and_else_when_it_next_is": 1,
    "test_every_pod_is_held_and_a_neighbour_is_not": 1,
    "test_malformed_requests": 8,
    "test_they_reach_mkfs_and_the_root": 1,
    "test_the_next_owner_reads_none_of_the_old_bytes": 2,
    # Under systemd.
    "test_a_scsi_disk_is_pulled_and_returns_under_another_name": 1,
    "test_a_tenant_s_array_and_group_are_never_assembled": 1,
    "test_the_host_s_lvm_finds_nothing_through_the_kubelet_s_loop_device": 1,
    # Copies.
    "test_a_copy_goes_on_after_a_reboot": 1,
    "test_a_journal_that_was_not_replayed_is_copied_with_all_it_points_to": 1,
    "test_a_larger_clone_in_another_class_mounts_beside_its_source": 1,
    "test_a_snapshot_and_its_restore_write_little_more_than_is_used": 1,
    "test_a_snapshot_outlives_its_source_on_every_layout": 2,
    "test_a_snapshot_under_continuous_writes": 1,
    "test_the_other_filesystems_are_cloned_beside_their_source": 1,
    "test_what_is_left_out_shows_no_earlier_bytes": 1,
    # Damage and lost disks. `make test-variants` also runs each case that is marked `everywhere`.
    "test_a_disk_is_lost_during_a_snapshot_and_the_node_reboots": 1,
    "test_a_disk_returns_under_another_number": 1,
    "test_a_leg_that_dropped_out_before_the_wipe": 1,
    "test_a_partial_volume_is_refused": 1,
    "test_a_raid10_that_has_grown_takes_a_leg_back": 1,
    "test_a_redundant_volume_mounts_degraded_and_is_repaired": 1,
    "test_a_thin_pool_that_has_failed": 1,
    (
        "test_deleted_volumes_give_their_blocks_back_when_the_disk_returns",
        "test_deleted_volumes_give_their_blocks_back_when_a_failed_pool_runs_again",
        "test_deleted_volumes_go_with_a_pool_that_is_given_up",
        "test_a_copy_out_of_the_pool_does_not_hold_up_a_replacement",
        "test_a_half_built_snapshot_does_not_hold_up_the_disk_s_return",
    ): 2,
    "test_damage_that_needs_a_person": 1,
    "test_degraded_becomes_partial_with_one_leg_too_many": 1,
    "test_tags_from_the_moment_of_formatting_come_back": 1,
    "test_a_raw_volume_reads_zeros_when_new_grown_or_restored": 1,
    # Zeros, and giving way.
    (
        "test_an_array_on_zeros_is_whole_when_made_grown_and_made_again",
        "test_a_pool_on_zeros_is_whole_when_made_and_grown",
    ): 1,
    (
        "test_a_write_that_fails_on_one_leg_during_a_reload_is_kept",
        "test_a_write_that_fails_on_one_leg_of_a_pool_during_a_reload_is_kept",
    ): 1,
    "test_what_is_known_does_not_outlast_an_upheaval": 1,
    "test_a_leg_that_drops_out_after_a_growth_gets_all_that_it_missed": 1,
    "test_only_zeros_go_without_a_sync": 1,
    "test_an_array_in_many_pieces_is_whole_at_once": 1,
    "test_a_mirror_on_extents_that_have_not_been_read_is_compared_and_not_copied": 1,
    "test_extents_that_someone_else_has_had_are_never_zeroed": 1,
    "test_a_copy_of_a_mirror_writes_little_more_than_is_used": 1,
    (
        "test_a_scrub_that_pauses_misses_no_difference",
        "test_a_scrub_ends_after_a_kill_or_a_snapshot_in_a_pause",
    ): 1,
    (
        "test_a_mirror_that_is_suspended_just_after_its_growth_ends_with_equal_legs",
        "test_a_parity_pool_that_another_has_grown_is_mended_before_it_is_called_healthy",
    ): 1,
    (
        "test_a_stale_leg_is_not_served_and_never_wins",
        "test_a_stale_leg_does_not_win_a_tie",
        "test_stale_metadata_is_not_acted_on",
        "test_writes_to_a_mirror_whose_disks_swap_places_are_kept",
        "test_a_leg_that_caught_up_unseen_is_not_taken_for_the_stale_one",
        "test_the_host_starts_no_array_at_boot_even_one_that_an_earlier_version_made",
        "test_a_stale_leg_that_the_host_has_started_does_not_win",
        "test_once_a_stale_leg_is_accepted_the_other_does_not_come_back_over_it",
    ): 1,
    (
        "test_a_copy_and_a_wipe_end_beside_a_tenant_who_never_pauses",
        "test_a_copy_does_not_give_way_until_its_temporary_snapshot_overflows",
    ): 1,
    (
        "test_a_pool_s_metadata_grows_while_the_extents_for_its_data_are_zeroed",
        "test_a_replacement_is_learned_and_the_other_disks_stay_known",
    ): 1,
    (
        "test_a_disk_that_returns_is_taken_back_by_default_even_after_a_forget",
        "test_a_disk_that_returns_in_time_is_brought_back_into_step",
        "test_the_time_until_a_repair_outlasts_restarts",
    ): 1,
    (
        "test_the_disks_that_have_left_are_not_taken_for_the_group_even_if_all_are_there",
        "test_a_replaced_disk_that_turns_up_is_not_used",
    ): 1,
    # What the metrics show of the work on disks, and how that work is tried again.
    (
        "test_a_scrub_of_a_mirror_and_of_a_thin_pool",
        "test_a_drain_shows_progress_within_one_volume",
        "test_a_failed_disk_and_its_replacement",
    ): 1,
    (
        "test_a_move_is_tried_again_while_a_half_built_volume_cannot_be_removed",
        "test_a_scrub_in_another_group_does_not_restart_work_that_is_stuck",
    ): 1,
    # Fleets.
    "test_a_group_of_the_same_name_is_merged": 1,
    (
        "test_the_driver_is_killed_at_every_commit_of_an_import",
        "test_a_power_cut_leaves_a_commit_on_only_some_of_the_disks",
        "test_with_no_driver_the_command_does_the_work_and_an_import_can_be_cancelled",
    ): 1,
    (
        "test_half_a_mirror_is_imported_only_on_the_operator_s_word",
        "test_a_group_of_another_name_from_a_host_of_other_settings",
    ): 1,
    (
        "test_an_import_waits_if_a_new_volume_has_taken_its_room",
        "test_a_mirror_that_loses_a_disk_during_its_import_can_still_be_imported",
        "test_groups_that_both_have_a_classic_snapshot_are_merged",
        "test_copies_that_a_cancel_left_are_not_taken_for_the_volume",
        "test_an_import_that_has_exactly_the_room_ends",
        "test_an_import_that_is_cancelled_after_half_a_rename_can_be_made_again",
        "test_the_disk_that_a_partial_import_lacked_does_not_bring_its_metadata_back",
    ): 1,
    (
        "test_a_node_that_was_lost_in_the_middle_of_a_call_is_imported",
        "test_a_snapshot_that_was_being_copied_keeps_its_moment_through_an_import",
    ): 1,
    "test_a_group_that_is_gone_is_given_up_by_one_command": 1,
    (
        "test_a_group_whose_disk_is_here_is_not_given_up",
        "test_a_group_that_is_made_anew_shows_no_old_bytes",
        "test_a_disk_that_came_too_late_for_its_ephemeral_group_can_be_imported",
        "test_the_old_disk_returns_after_a_crash_in_making_the_group_anew",
        "test_a_forgotten_mirror_returns_with_a_stale_leg",
    ): 1,
    (
        "test_partitions_that_are_in_use_are_left_alone",
        "test_a_label_s_link_moves_to_a_tenant_s_partition",
        "test_two_replacements_do_not_put_a_mirror_on_one_drive",
        "test_only_one_standby_partition_of_a_drive_is_used",
        "test_a_new_mirror_is_not_put_on_two_partitions_of_one_drive",
        "test_a_mirror_on_a_partition_that_its_class_no_longer_uses_grows_after_a_drain",
    ): 1,
    (
        "test_the_new_room_of_a_disk_is_not_written_to_before_a_volume_needs_it",
        "test_a_disk_with_metadata_at_its_end_is_enlarged",
        "test_nothing_is_allocated_while_a_disk_is_smaller_than_lvm_has_it",
        "test_nothing_is_moved_onto_a_disk_that_has_shrunk",
        "test_room_that_a_disk_loses_and_regains_shows_no_old_bytes",
        "test_a_new_disk_under_an_old_name_keeps_the_old_one_in_the_devices_file",
    ): 1,
    "test_a_pod_has_the_host_s_system_id": 1,
    (
        "test_new_disks_beside_a_pool_can_replace_the_old_ones_until_their_room_is_needed",
        "test_an_overprovisioned_pool_spreads_before_it_is_full",
    ): 1,
    (
        "test_a_pool_with_no_share_runs_out_of_space",
        "test_a_pool_with_a_share_runs_out_of_space",
        "test_a_pool_with_no_share_runs_out_of_metadata",
        "test_a_pool_with_a_share_runs_out_of_metadata",
        "test_a_pool_that_has_lost_a_leg_is_not_to_be_extended",
        "test_a_pool_that_has_failed_is_checked",
    ): 2,
    # Drains.
    (
        "test_no_write_is_lost_while_the_old_disk_is_away_for_a_second",
        "test_a_tenant_writes_on_through_kills_on_both_sides_of_the_commit",
        "test_an_administrator_s_commands_during_a_piece_lose_nothing",
    ): 1,
    "test_a_pvmove_of_the_last_release_is_brought_to_an_end": 1,
    "test_an_upgrade_in_the_middle_of_a_replacement": 1,
    "test_a_full_mirror_on_disks_of_an_odd_io_size_is_replaced": 1,
    (
        "test_a_disk_is_drained_on_every_layout",
        "test_a_healthy_disk_under_a_copy_and_a_pool",
        "test_shares_and_their_pool_end_where_they_began",
    ): 1,
    ("test_bad_sectors_never_become_a_copy", "test_a_mirror_leaves_a_dying_disk_with_no_help"): 1,
    ("test_a_move_that_is_cut_off", "test_the_only_disk_of_a_pool_fails_during_its_move"): 1,
    # Replacements: plain ones, those that cost a volume, and those that meet a second fault.
    (
        "test_a_failed_disk_is_replaced_on_every_layout",
        "test_a_failed_disk_under_a_copy_a_pool_and_a_wipe",
        "test_a_forgotten_disk_is_replaced_later",
        "test_a_leg_on_two_disks_is_rebuilt_with_a_disk_of_the_old_size",
    ): 1,
    (
        "test_a_pool_with_no_copy_left_goes_with_all_its_volumes_or_not_at_all",
        "test_a_volume_with_no_copy_left_goes_only_if_it_is_named",
    ): 1,
    (
        "test_a_disk_that_came_back",
        "test_the_last_whole_leg_fails_during_a_rebuild",
        "test_the_new_disk_fails_too_and_the_old_one_returns",
        "test_two_failed_disks_are_replaced_one_after_the_other",
    ): 1,
    "test_a_repair_that_was_cut_off_leaves_a_leg_that_can_stand_in": 1,
    "test_a_stale_disk_is_not_taken_back_without_the_newer_one": 1,
    (
        "test_a_standby_disk_never_costs_a_volume",
        "test_the_smallest_standby_disk_that_will_do_steps_in",
    ): 1,
    (
        "test_a_scrub_finds_legs_that_differ_on_every_layout",
        "test_a_scrub_that_is_cut_off_starts_again",
        "test_a_scrub_reaches_the_end_of_a_mirror_that_grew_while_a_leg_caught_up",
        "test_a_thin_volume_is_scrubbed_with_its_pool_and_a_degraded_one_is_not",
    ): 1,
}
_REPORT = pytest.StashKey[list]()


def one_of(faults):
    """For a case that tries one fault in a run. It is drawn by the turn: counting through them would keep in
    step with the case's own turns, and never reach some."""
    return random.Random(f"{TURN} {len(faults)}").choice(faults)


def in_turn(cases, count, start):
    """So many of them. Successive turns go through them all."""
    chosen = {(start + TURN * count + step) % len(cases) for step in range(count)} if cases else ()
    return [cases[index] for index in sorted(chosen)]


def _tests_of(key):
    return (key,) if isinstance(key, str) else key


def _is_named(item):
    return item.name in ALWAYS or item.originalname in ALWAYS


def _is_skipped(item):
    return any(mark.args[0] for mark in item.iter_markers("skipif"))


def _check_the_names(items):
    known = {name for item in items for name in (item.name, item.originalname)}
    if unknown := {*ALWAYS, *(name for key in TURNS for name in _tests_of(key))} - known:
        raise pytest.UsageError(f"tests/lab/sample.py names what does not exist: {sorted(unknown)}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session, config, items):
    paths = {(config.invocation_params.dir / each).resolve() for each in config.args}
    if ROOT / "tests/lab" in paths and not config.getoption("ignore") and not session.testsfailed:
        _check_the_names(items)
    if not os.environ.get("HEADROOM_SAMPLE"):
        return
    report = [("always runs", item) for item in items if _is_named(item)]
    for key, count in TURNS.items():
        cases = [item for item in items if item.originalname in _tests_of(key)]
        cases = [item for item in cases if not _is_named(item) and not _is_skipped(item)]
        # They start at different places, so that one turn meets many layouts.
        chosen = in_turn(cases, count, start=zlib.crc32(_tests_of(key)[0].encode()))
        report += [("has its turn" if item in chosen else "is left out", item) for item in cases]
    config.stash[_REPORT] = [f"turn {TURN} {what}: {item.name}" for what, item in report]
    left_out = [item for what, item in report if what == "is left out"]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_report_collectionfinish(config):
    return sorted(config.stash.get(_REPORT, []))
