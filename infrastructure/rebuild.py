"""Every view, from the log alone."""

from collections.abc import Callable
from typing import TypeAlias

from ebbstore import projections
from ebbstore.infrastructure import log
from ebbstore.projections.view import Sql

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with the name of a stage, the steps done in it and the steps in all (0 if unknown)."""

USAGE = (
    "SELECT count(*) AS blobs, COALESCE(sum(size), 0) AS size, COALESCE(sum(stored), 0) AS stored"
    " FROM blobs WHERE fingerprint IS NOT NULL"
)


def silent(stage: str, done: int, total: int) -> None:
    pass


def rebuild_views(sql: Sql, progress: Progress = silent) -> None:
    """One transaction, so that no reader sees half a view and an interruption changes nothing."""
    total = log.last_position(sql)
    projections.recreate(sql)
    sql.run("DELETE FROM usage")
    sql.run(f"INSERT INTO usage SELECT 1, totals.* FROM ({USAGE}) totals")
    for row in log.checked(sql):
        if not row.blank:
            projections.apply(sql, row.position, row.decode())
        if row.position % log.PAGE == 0 or row.position == total:
            progress("events", row.position, total)
