"""Rewrites a schema's tables, and checks that the new files hold no deleted row.

It uses CLUSTER. VACUUM FULL cannot run in a transaction, so behind a pooler it could be given no
lock timeout, and it only warns a role that does not own the table.
"""

import time
from functools import partial

from ebbstore.domain.errors import StorageError, StoreCorrupt
from ebbstore.infrastructure.database.interface import KeysRemain
from ebbstore.infrastructure.database.postgres.dialect import OWN_TABLES
from ebbstore.infrastructure.database.postgres.locks import POLL, processes, retry_on_lock_timeout
from ebbstore.infrastructure.database.postgres.session import EXCLUSIVE_WAIT, Session
from ebbstore.projections.view import scalar

OLDER_WAIT = 12.0  # a standby reports its oldest transaction every 10 seconds
_KEYS_WAIT = 0.2  # for the short transactions of a busy store, which all use the table of keys
_START = "SELECT pg_snapshot_xmax(pg_current_snapshot())::xid::text"
# The smallest comes first, because it is the one that is rewritten until older transactions end.
_TABLES = """
    SELECT quote_ident(relname), (
        SELECT quote_ident(relname) FROM pg_index JOIN pg_class i ON i.oid = indexrelid
        WHERE indrelid = t.oid AND indisunique AND indisvalid AND indpred IS NULL
        ORDER BY indisprimary DESC LIMIT 1
    ) FROM pg_class t
    WHERE relkind = 'r' AND relnamespace = to_regnamespace(quote_ident(?)) AND relname <> 'format'
    AND relname::text = ANY (string_to_array(?, '|'))
    ORDER BY pg_total_relation_size(oid)
"""
# A rewrite drops the rows that were deleted before the transaction id that it leaves here.
_IS_CLEAN = "SELECT age(relfrozenxid) <= age(?::xid) FROM pg_class WHERE oid = ?::regclass"
# A vacuum's snapshot keeps no rows.
_OLDER = """
    SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND age(?::xid) < greatest(
        age(backend_xid), CASE WHEN datname <> current_database() THEN 0 ELSE age(backend_xmin) END
    ) AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
"""


def next_transaction(session: Session) -> str:
    ((start,),) = session.alone(_START)
    return str(start)


def is_clean(session: Session, table: str, start: str) -> bool:
    """Whether a table that was just rewritten has lost the rows deleted before that transaction."""
    return bool(scalar(session, _IS_CLEAN, (start, table)))


def rewrite_keys(session: Session, wait: float) -> None:
    """The table of keys alone. It is tried only once no older transaction shows, as it locks."""
    start, give_up = next_transaction(session), time.monotonic() + max(wait, _KEYS_WAIT)
    tables = retry_on_lock_timeout(session, lambda s: s.alone(_TABLES, (s.schema, "secrets")))
    if not (tables and (index := tables[0][1])):
        raise StoreCorrupt(f"{session.name}: the table secrets has no key. Restore a backup.")
    rewrite = partial(_rewrite, table="secrets", index=index, start=start, lock_wait=_KEYS_WAIT)
    while (older := session.alone(_OLDER, (start,))) or not retry_on_lock_timeout(
        session, rewrite, wait
    ):
        if time.monotonic() > give_up:
            raise KeysRemain(
                f"Destroyed keys remain in the files of {session.name}, which keeps them for an "
                f"older transaction{processes(older)}, a standby or a replication slot. They go "
                "at the first tick after it ends."
            )
        time.sleep(POLL / 10 if older else POLL)


def compact(session: Session) -> None:
    start = next_transaction(session)
    give_up, clean = time.monotonic() + OLDER_WAIT, True
    tables = retry_on_lock_timeout(session, lambda s: s.alone(_TABLES, (s.schema, OWN_TABLES)))
    for table, index in tables:
        if index is None:
            raise StoreCorrupt(f"{session.name}: the table {table} has no key. Restore a backup.")
        rewrite = partial(_rewrite, table=table, index=index, start=start)
        while not retry_on_lock_timeout(session, rewrite, OLDER_WAIT):
            if time.monotonic() > give_up:
                clean = False  # the other tables still have space to give back
                break
            time.sleep(POLL)
    if not clean:
        raise StorageError(
            f"{session.name}: deleted rows may remain in the tables' files, because PostgreSQL "
            f"keeps them for an older transaction{processes(session.alone(_OLDER, (start,)))}. "
            "A prepared transaction, a standby or a replication slot can be one too. "
            "End it or let it finish, and compact again."
        )


def _rewrite(
    session: Session, table: str, index: str, start: str, lock_wait: float = EXCLUSIVE_WAIT
) -> bool:
    session.begin()
    session.exclusive(lock_wait)
    # Read the table and not the index, which would lose rows if it were damaged.
    session.send("SET LOCAL enable_seqscan = on")
    session.send("SET LOCAL enable_indexscan = off")
    session.send(f"CLUSTER {table} USING {index}", prepare=False)
    session.send(f"ALTER TABLE {table} SET WITHOUT CLUSTER", prepare=False)
    clean = is_clean(session, f'"{session.schema}".{table}', start)
    session.all("COMMIT")
    return clean
