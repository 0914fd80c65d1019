"""The erasures whose bytes may not have left the files yet."""

import secrets

from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure.database.interface import Connection


def add(sql: Connection, position: int) -> None:
    sql.run("INSERT INTO scrubs VALUES (?) ON CONFLICT (erasure) DO NOTHING", (position,))


def add_whole_store(sql: Connection) -> None:
    """After a migration or a change of key. It has a number that no earlier scrub has seen."""
    add(sql, -secrets.randbits(62))


def pending(sql: Connection) -> set[int]:
    return {position for (position,) in sql.all("SELECT erasure FROM scrubs")}


def any_pending(sql: Connection) -> bool:
    return sql.one("SELECT 1 FROM scrubs LIMIT 1") is not None


def finish(sql: Connection, positions: set[int]) -> None:
    sql.many("DELETE FROM scrubs WHERE erasure = ?", zip(positions))
    if positions & pending(sql):
        raise StoreCorrupt("The list of unfinished erasures is damaged. Restore a backup.")
