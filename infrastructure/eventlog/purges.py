"""The erasures whose bytes may not have left the files yet."""

import secrets

from ebbstore.domain.errors import StoreCorrupt
from ebbstore.projections.view import Sql


def add(sql: Sql, position: int) -> None:
    sql.run("INSERT INTO scrubs VALUES (?) ON CONFLICT (erasure) DO NOTHING", (position,))


def add_whole_store(sql: Sql) -> None:
    """After a migration or a change of key. It has a number that no earlier scrub has seen."""
    add(sql, -secrets.randbits(62))


def pending(sql: Sql) -> set[int]:
    return {position for (position,) in sql.all("SELECT erasure FROM scrubs")}


def any_pending(sql: Sql) -> bool:
    return sql.one("SELECT 1 FROM scrubs LIMIT 1") is not None


def finish(sql: Sql, positions: set[int]) -> None:
    sql.many("DELETE FROM scrubs WHERE erasure = ?", zip(positions))
    if positions & pending(sql):
        raise StoreCorrupt("The list of unfinished erasures is damaged. Restore a backup.")
