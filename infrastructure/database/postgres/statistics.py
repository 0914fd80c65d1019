"""Takes format 1's salt out of PostgreSQL's statistics, where ANALYZE may have copied it.

Dropping a table only marks its statistics as deleted, so the catalogue must be rewritten. Until it
is, the setting `statistics_file` names the catalogue's file that may hold the salt.
"""

from ebbstore.infrastructure.database import settings, tables
from ebbstore.infrastructure.database.interface import KeysRemain
from ebbstore.infrastructure.database.postgres import compact
from ebbstore.infrastructure.database.postgres.session import Session
from ebbstore.projections.view import scalar

SETTING = "statistics_file"
_CATALOGUE = "pg_catalog.pg_statistic"
_FILE = f"SELECT pg_relation_filenode('{_CATALOGUE}')::text"
_ANALYZED = "SELECT 1 FROM pg_stats WHERE schemaname = ? AND tablename = 'settings'"


def note(session: Session, version: int) -> None:
    """Call it before a migration. Format 2 did not record whether the salt was copied."""
    if version == 1:
        may_be_copied = bool(session.one(_ANALYZED, (session.schema,)))
    else:
        may_be_copied = bool(tables.longest(session, "events", "format1"))
    if may_be_copied:
        settings.put(session, **{SETTING: scalar(session, _FILE)})


def purge(session: Session) -> None:
    """Raises KeysRemain if the salt may still be there. Only the database's owner can do it."""
    session.begin()
    noted, file = settings.read(session).get(SETTING), scalar(session, _FILE)
    session.all("COMMIT")
    if not noted:
        return
    if noted == file:
        start = compact.next_transaction(session)
        session.send(f"VACUUM FULL {_CATALOGUE}", prepare=False)  # it only warns another role
        session.sync()
    session.begin()
    now = scalar(session, _FILE)
    is_clean = noted != file or (now != file and compact.is_clean(session, _CATALOGUE, start))
    settings.put(session, **{SETTING: "" if is_clean else now})
    session.all("COMMIT")
    if not is_clean:
        raise KeysRemain(
            f"The salt of {session.name} may remain in the server's statistics. Have the "
            "database's owner run `VACUUM FULL pg_statistic` while no older transaction is open."
        )
