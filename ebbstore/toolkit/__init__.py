"""For those who write an adapter or an importer: a history, a turn, and the store's checks."""

from ebbstore.application.runs.appending import RunEntry
from ebbstore.domain.checks import MAX_META, MAX_NAME, MAX_TITLE, wrong_type
from ebbstore.domain.checks import count as check_count
from ebbstore.domain.checks import duration as check_duration
from ebbstore.domain.checks import flag as check_flag
from ebbstore.domain.checks import meta as check_meta
from ebbstore.domain.checks import moment as check_time
from ebbstore.domain.checks import name as check_name
from ebbstore.domain.checks import path as check_path
from ebbstore.domain.generations import check_thread_id, thread_of
from ebbstore.domain.parts import ANSWERED, ASKED
from ebbstore.toolkit.bridge import Bridge
from ebbstore.toolkit.history import Histories, History
from ebbstore.toolkit.stopped import Stopped
from ebbstore.toolkit.turn import Recorded, Turn
from ebbstore.toolkit.values import check_json, clean_name, json_size, value_size

__all__ = [
    "ANSWERED",
    "ASKED",
    "MAX_META",
    "MAX_NAME",
    "MAX_TITLE",
    "Bridge",
    "Histories",
    "History",
    "Recorded",
    "RunEntry",
    "Stopped",
    "Turn",
    "check_count",
    "check_duration",
    "check_flag",
    "check_json",
    "check_meta",
    "check_name",
    "check_path",
    "check_thread_id",
    "check_time",
    "clean_name",
    "json_size",
    "thread_of",
    "value_size",
    "wrong_type",
]
