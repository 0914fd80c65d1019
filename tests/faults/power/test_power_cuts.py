"""A seeded sample of power cuts. `python -m tests.faults.power` makes them all."""

from random import Random

import pytest

from tests.faults.power.cuts import WORKLOADS, Broken, Cut, Trial
from tests.faults.power.fates import all_dropped, names_and_times, zeros_for_data


def wal_stays(path, ops):
    return [op for op in ops if op.kind != "unlink"]


def draft_stays(path, ops):
    """A backup's hidden folder has lost its locks, by which it is known, and not its draft."""
    return [op for op in ops if op.kind != "unlink" or op.data in (b"running", b"copy-lock")]


SAMPLE = 4
# The cuts that the store's own syncs and checks are there for: before how many syncs, and how.
NARROW = {
    "creation": (7, [names_and_times, zeros_for_data]),
    "creation_in_an_empty_file": (5, [names_and_times]),
    "creation_after_a_deletion": (5, [names_and_times, wal_stays]),
    "bucket": (9, [zeros_for_data]),
    "rotation": (8, [all_dropped]),
    "migration": (4, [all_dropped]),
}
NO_SYNC_AT_COMMIT = """
import sqlite3
def connect(*args, real=sqlite3.connect, **options):
    connection = real(*args, **options)
    connection.execute("PRAGMA synchronous = NORMAL")
    ignore = lambda _, name, *rest: sqlite3.SQLITE_IGNORE * (name == "synchronous")
    connection.set_authorizer(ignore)
    return connection
sqlite3.connect = connect
"""
FOLDER = "from tests.harness.internals import folder; folder.{} = lambda _: None"
NO_SYNC_AT_DELETION = """
from tests.harness.internals import Folder
Folder.delete = lambda self, keys: [(self._root / key).unlink(True) for key in keys]
"""


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_cut_loses_nothing_that_was_acknowledged(shim, tmp_path, workload):
    trial, random = Trial(shim, tmp_path, workload), Random(workload)
    syncs, fates = NARROW.get(workload, (0, []))
    cuts = [
        *(Cut(point, all_dropped) for point in trial.marks),
        *(Cut(point, fate) for point in trial.syncs[:syncs] for fate in fates),
        *random.sample(trial.before_syncs(seed=0), SAMPLE),
        *random.sample(trial.everywhere(seed=0), SAMPLE),
    ]
    if workload.startswith("backup"):
        cuts += [
            Cut(point, draft_stays) for point in (trial.before("backup"), trial.after("backup"))
        ]
    assert trial.check(cuts) > len(trial.marks) // 2


@pytest.mark.parametrize(
    ("workload", "sabotage", "after", "loss"),
    [
        ("commits", NO_SYNC_AT_COMMIT, "append", "the log was cut short"),
        ("bucket", FOLDER.format("sync"), "record", "fails its checksum"),
        ("bucket", FOLDER.format("sync_path"), "record", "No such file"),
        ("bucket", NO_SYNC_AT_DELETION, "erase", "what was destroyed is back"),
    ],
    ids=["database", "object", "folder", "deletion"],
)
def test_a_sync_that_is_turned_off_is_found_out(shim, tmp_path, workload, sabotage, after, loss):
    trial = Trial(shim, tmp_path, workload, sabotage)
    with pytest.raises(Broken, match=loss):
        trial.check([Cut(trial.after(after), all_dropped)])
