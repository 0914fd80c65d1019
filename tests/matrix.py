"""Which tests run on which database. EBBSTORE_MATRIX chooses:

quick    The core on both, and the edges on SQLite with a few on PostgreSQL. The default.
full     Everything on both, with all temporary files on disk.
sqlite   Nothing on PostgreSQL.
pooler   On PostgreSQL, what a pooler could break. Give EBBSTORE_PGBOUNCER=1 too.
"""

import os

CHOSEN = os.environ.get("EBBSTORE_MATRIX", "quick")

# The edges reach the database only through the core. For each folder, these tests also run on
# PostgreSQL: a round trip through each adapter, races, and commands that differ by database.
SMOKE = {
    "ai_sdk": {
        "test_parts_arrive_in_order_and_the_history_has_the_same",
        "test_two_requests_that_replace_one_turn_share_an_answer",
        "test_a_reload_in_mid_answer",
    },
    "cli": {
        "test_a_mistyped_url_is_an_error_and_never_a_new_store",
        "test_no_error_repeats_a_password",
        "test_messages_and_outputs_come_back_exactly",
        "test_copy_makes_a_new_store_and_replaces_none",
        "test_backup_writes_a_copy_that_verifies_and_overwrites_nothing",
        "test_erase_destroys_the_key_and_compacts_only_if_asked",
        "test_stats_prints_the_stores_figures",
        "test_reading_commands_neither_write_nor_expire",
        "test_submissions_shows_errors_and_what_each_waits_for",
        "test_the_charts_count_each_value_by_what_has_become_of_it",
    },
    "importers": {
        "test_a_file_adds_only_what_is_new",
        "test_a_file_that_loses_a_race_for_the_name_adds_nothing",
        "test_a_claude_code_log_becomes_messages_and_outputs",
    },
    # These are values that the two databases could take differently.
    "input": {
        "test_values_at_their_limits_are_stored_and_read_back",
        "test_an_odd_argument_works",
        "test_odd_names_come_back_as_they_were_and_stay_apart",
        "test_settings_that_mean_no_limit_work",
        "test_a_full_queue_takes_repeats_and_has_room_again_after_a_settlement",
    },
    "integrations": {
        "test_a_warm_reader_sees_each_change_at_once",
        "test_many_writers_at_once_all_get_in",
        # The Claude Agent SDK
        "test_all_14_contracts_pass",
        "test_racing_appends_keep_every_entry_and_a_whole_summary",
        # LangGraph
        "test_all_81_conformance_tests_pass",
        "test_savers_that_race_on_one_thread_lose_nothing",
        # Pydantic AI
        "test_real_runs_are_stored_as_by_the_built_in_store",
        "test_of_writers_racing_on_one_revision_one_wins",
        # The OpenAI Agents SDK
        "test_the_model_and_the_history_match_those_of_sqlite_session",
        "test_callers_that_pop_at_once_each_get_another_item",
        "test_a_worker_retries_waits_and_finishes",
    },
    "ui": {
        "test_lists_and_timelines_page_without_a_gap",
        "test_a_submission_shows_each_attempt_with_its_steps_and_waits",
        "test_each_count_of_the_stats_can_be_listed",
    },
    "web": {
        "test_stored_chunks_come_first_then_live_ones_then_the_end",
        "test_a_second_tab_gets_all_of_a_turn_as_it_happens",
        "test_it_waits_while_the_submission_is_queued",
        "test_an_erasure_ends_the_wait",
    },
}

# Transactions, locks, waiting and the queue.
POOLED = (
    "aio/",
    "audit/test_backup_and_compact.py",
    "audit/test_read_models.py",
    "audit/test_rebuild.py",
    "conversations/test_follow.py",
    "conversations/test_many_at_once.py",
    "encryption/test_rekey.py",
    "erasure/test_erase.py",
    "faults/test_processes.py",
    "log/",
    "postgres/",
    "queue/",
    "runs/test_races.py",
    "runs/test_waits.py",
    "streams/",
    "values/test_batches.py",
)


def includes(path, name, on_postgres, only_there):
    """Whether to run the test `name` of the file `path`, which is relative to this folder."""
    smoke = SMOKE.get(path.partition("/")[0])
    return {
        "quick": not on_postgres or only_there or smoke is None or name in smoke,
        "full": True,
        "sqlite": not on_postgres,
        "pooler": on_postgres and path.startswith(POOLED),
    }[CHOSEN]
