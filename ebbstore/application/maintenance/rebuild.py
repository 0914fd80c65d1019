"""Every view, from the log alone."""

from collections.abc import Callable
from contextlib import closing

from ebbstore import projections
from ebbstore.application.progress import Progress, silent
from ebbstore.domain.event import Event
from ebbstore.infrastructure.blobs import totals
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.sqlite.scratch import Scratch
from ebbstore.infrastructure.eventlog import log


def rebuild_views(
    sql: Connection, progress: Progress = silent, also: Callable[[Event], None] = lambda event: None
) -> None:
    """Replay the log into a scratch database, and then write each row of each view once.

    PostgreSQL would keep every version of a row until the commit, and walk them at each update.
    It is one transaction, so that no reader sees half a view and an interruption changes nothing.
    """
    total = log.last_position(sql)
    projections.recreate(sql)
    totals.recount(sql)
    with closing(Scratch(sql.keyring)) as scratch:
        projections.recreate(scratch)
        for row in log.checked(sql):
            if row.event:
                projections.apply(scratch, row.position, event := row.event.decode())
                also(event)
            if row.position % log.PAGE == 0 or row.position == total:
                progress("events", row.position, total)
        for view in projections.VIEWS if total else ():
            for table, key in view.tables.items():
                scratch.copy_table(table, key, sql)
