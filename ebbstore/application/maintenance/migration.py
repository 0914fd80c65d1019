"""Creates a store, or brings one of an older format to the present format."""

import json
from functools import partial
from itertools import accumulate

from ebbstore.application.maintenance.rebuild import rebuild_views
from ebbstore.application.progress import Progress, silent
from ebbstore.application.values.old_objects import UNENCRYPTED
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.blobs import totals
from ebbstore.infrastructure.blobs.bucket import marker
from ebbstore.infrastructure.database import schema, settings
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log, purges
from ebbstore.infrastructure.format1 import chunks as old_chunks
from ebbstore.infrastructure.format1 import events as old_log
from ebbstore.infrastructure.format1 import sidecars as old_blobs


def migrate(
    sql: Connection, version: int, values: str | None = None, progress: Progress = silent
) -> None:
    """One transaction, so that a kill or a full disk leaves the store as it was."""
    if version == 1:
        schema.migrate(sql, version, values, partial(_carry_over, sql, progress))
        if values:  # format 1 did not record which copy of the database is the original
            settings.put(sql, place=marker.NOWHERE)
    else:
        schema.migrate(sql, version, values)
        (sql.keyring.unlock if version else sql.keyring.create)(sql)
        rebuild_views(sql, progress)


def _carry_over(sql: Connection, progress: Progress) -> None:
    sql.keyring.create(sql, old_log.salt(sql))
    for done, total in old_log.carry_over(sql):
        progress("log", done, total)
    encrypting = old_blobs.Encrypting(sql)

    def stream_at(position: int) -> tuple[StreamStarted, str] | None:
        if (first := log.at(sql, position)) and isinstance(event := first.decode(), StreamStarted):
            return event, json.loads(first.content)["mask"]
        return None

    rebuild_views(sql, progress, encrypting.give_keys)
    total = totals.usage(sql).blobs
    for done, _ in enumerate(encrypting.carry_over(), 1):
        progress("values", done, total)
    for done in accumulate(old_chunks.carry_over(sql, stream_at)):
        progress("chunks", done, 0)
    if old_blobs.count_unencrypted(sql) or blobs.garbage(sql, bucket=True, limit=1):
        settings.put(sql, **{UNENCRYPTED: "yes"})
    purges.add_whole_store(sql)
