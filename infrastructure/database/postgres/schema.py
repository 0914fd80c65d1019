"""Creates a store's schema, with what it needs on PostgreSQL alone."""

from ebbstore.domain.errors import StoreCorrupt, UnsupportedFormat
from ebbstore.infrastructure.database import schema
from ebbstore.infrastructure.database.interface import Migrate
from ebbstore.infrastructure.database.postgres import statistics
from ebbstore.infrastructure.database.postgres.session import Session
from ebbstore.projections.view import scalar

_COMMITS = (
    "CREATE TABLE commits (session INTEGER PRIMARY KEY, number INTEGER NOT NULL, at TIMESTAMPTZ)"
)
_TUNING = """
    -- It has no primary key, so once published it would refuse updates.
    ALTER TABLE format REPLICA IDENTITY FULL;
    -- Encrypted bytes do not compress.
    ALTER TABLE pages ALTER data SET STORAGE EXTERNAL;
    ALTER TABLE parts ALTER data SET STORAGE EXTERNAL;
    ALTER TABLE segments ALTER data SET STORAGE EXTERNAL;
    -- ANALYZE would copy samples of the keys into the catalogue, where no erasure reaches.
    ALTER TABLE secrets ALTER wrapped SET STATISTICS 0;
    ALTER TABLE blobs ALTER wrapped SET STATISTICS 0;
"""
_RELATION = "FROM pg_class WHERE relnamespace = to_regnamespace(quote_ident(?)) AND relname = ?"
# A copy of the files keeps the random id. It is another database, or on another timeline once it
# is promoted, or on another port if it shares the host.
_SERVER = """
    SELECT oid::bigint, to_regnamespace(quote_ident(?))::oid::bigint, current_setting('port'),
        CASE WHEN pg_is_in_recovery() THEN 'standby'
        ELSE left(pg_walfile_name(pg_current_wal_lsn()), 8) END
    FROM pg_database WHERE datname = current_database()
"""


def tables_of(session: Session) -> set[str]:
    query = "SELECT tablename::text FROM pg_tables WHERE schemaname = ?"
    return {table for (table,) in session.all(query, (session.schema,))}


def format_of(session: Session) -> int:
    if not (tables := tables_of(session)):
        return 0
    if not {"format", "settings", "events"} <= tables:
        raise UnsupportedFormat(f"{session.name} is not an ebbstore schema. Choose another.")
    return stored_format(session, scalar(session, "SELECT version FROM format"))


def stored_format(session: Session, version: int | None) -> int:
    if version is None:
        raise StoreCorrupt(f"{session.name} has lost its format number. Restore a backup.")
    return version


def create_or_migrate(session: Session, migrate: Migrate) -> None:
    """Call it under the log's lock."""
    version = format_of(session)  # another host may have come first
    schema.check_format(session.name, version)
    if version == schema.current_format():
        return
    if version == 0:
        if not session.one("SELECT 1 FROM pg_namespace WHERE nspname = ?", (session.schema,)):
            session.send(f'CREATE SCHEMA "{session.schema}"', prepare=False)
        session.send("CREATE TABLE format AS SELECT 0::bigint AS version", prepare=False)
    else:  # tables that an administrator made would lock the store's own role out
        owner = "set_config('role', pg_get_userbyid(relowner)::text, true)"
        session.all(f"SELECT {owner} {_RELATION}", (session.schema, "format"))
    if version:
        statistics.note(session, version)
    migrate(session, version)
    session.define(_TUNING)
    session.run("UPDATE format SET version = ?", (schema.current_format(),))
    if version == 0:
        session.define(_COMMITS)
    add_place_id(session)


def is_owner(session: Session) -> bool:
    return _holds(session, "format", "pg_has_role(relowner, 'USAGE')")


def has_place_id(session: Session) -> bool:
    return _holds(session, "place", "relispopulated")


def _holds(session: Session, relation: str, condition: str) -> bool:
    return bool(scalar(session, f"SELECT {condition} {_RELATION}", (session.schema, relation)))


def add_place_id(session: Session) -> None:
    """A dump holds a materialized view's query and not its rows, so each restore draws a new id.

    The server's own identifier would not do: it can be hidden from a role, and object ids repeat
    between servers that were set up alike. Call it under the log's lock.
    """
    if not has_place_id(session):
        for statement in (
            "DROP MATERIALIZED VIEW IF EXISTS place",
            "CREATE MATERIALIZED VIEW place AS SELECT gen_random_uuid()::text AS id",
            "GRANT SELECT ON place TO PUBLIC",
        ):
            session.send(statement, prepare=False)


def place(session: Session) -> str:
    drawn = scalar(session, "SELECT id FROM place") if has_place_id(session) else "no id"
    ((database, namespace, port, timeline),) = session.all(_SERVER, (session.schema,))
    return f"{drawn}, schema {namespace} of database {database}, port {port}, timeline {timeline}"
