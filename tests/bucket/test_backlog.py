"""After a long outage, each step reads a page of the backlog and not all of it."""

from types import SimpleNamespace

import pytest

from tests.harness import inside
from tests.harness.internals import blobs, uploads
from tests.postgres.effort import rows_read
from tests.support import sql

BACKLOG = 10_000
FILL = f"""
    INSERT INTO blobs (id, state, size, stored, bucket, due)
    WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {BACKLOG})
    SELECT 'a' || i, 'uploaded', 1, 1, 1, NULL FROM n
    UNION ALL SELECT 'b' || i, 'spooled', 1, 1, 1, i FROM n
    UNION ALL SELECT 'c' || i, 'garbage', 1, 1, 1, {BACKLOG} + i FROM n
"""


def steps_taken(session, work):
    work(session)  # or the first would be charged for loading the planner's new statistics
    steps = []
    session.connection.set_progress_handler(lambda: steps.append(1), 1)
    work(session)
    session.connection.set_progress_handler(None, 1)
    return len(steps)


@pytest.mark.parametrize("kind", ["file"])
@pytest.mark.parametrize("analyzed", [False, True])
def test_the_work_of_a_step_does_not_grow_with_the_backlog(store, url, clock, database, analyzed):
    sql(url, FILL)
    if analyzed:
        sql(url, "ANALYZE blobs")
    measure = steps_taken if database == "sqlite" else rows_read
    steps = {
        "spooled": lambda session: uploads.spooled(session, "", 2**62, 16),
        "garbage": lambda session: blobs.garbage(session, bucket=True, limit=16),
        "lapsed": lambda session: blobs.take_lapsed(SimpleNamespace(sql=session, now=clock())),
    }
    efforts = inside.write(
        store, lambda tx: {name: measure(tx.sql, step) for name, step in steps.items()}
    )
    assert efforts["spooled"] >= 16
    assert max(efforts.values()) < BACKLOG / 10, efforts
