"""Every view, from the log alone."""

from collections.abc import Callable
from typing import TypeAlias

from ebbstore import projections
from ebbstore.infrastructure import log
from ebbstore.projections.view import Sql

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with the name of a stage, the steps done in it and the steps in all (0 if unknown)."""


def silent(stage: str, done: int, total: int) -> None:
    pass


def rebuild_views(sql: Sql, progress: Progress = silent) -> None:
    """One transaction, so that no reader sees half a view and an interruption changes nothing."""
    total = log.last_position(sql)
    projections.recreate(sql)
    for row in log.checked(sql):
        if not row.blank:
            projections.apply(sql, row.position, row.decode())
        if row.position % log.PAGE == 0 or row.position == total:
            progress("events", row.position, total)
