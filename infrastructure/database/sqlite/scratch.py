"""A database that spills to a nameless file, and is gone when it is closed."""

from contextlib import closing
from typing import Any

from ebbstore.infrastructure.database import schema, tables
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.keyring import Keyring
from ebbstore.infrastructure.database.sqlite.session import Session
from ebbstore.projections.view import Sql, scalar


class Scratch(Session):
    """Also keeps notes by kind and key, where a dict would grow with the store."""

    def __init__(self, keyring: Keyring) -> None:
        super().__init__(None)
        self.keyring = keyring
        self.script(
            "PRAGMA journal_mode = OFF; BEGIN;"
            " CREATE TEMP TABLE notes (kind, key, value, PRIMARY KEY (kind, key))"
        )

    def note(self, kind: str, key: object, value: object = True) -> None:
        """The first value for a key stands."""
        self.run("INSERT OR IGNORE INTO notes VALUES (?, ?, ?)", (kind, key, value))

    def tally(self, kind: str, key: object, number: int) -> None:
        upsert = "INSERT INTO notes VALUES (?, ?, ?) ON CONFLICT (kind, key) DO UPDATE"
        self.run(f"{upsert} SET value = value + excluded.value", (kind, key, number))

    def total(self, kind: str) -> int:
        return int(scalar(self, "SELECT total(value) FROM notes WHERE kind = ?", (kind,)))

    def noted(self, kind: str, key: object) -> Any:
        return scalar(self, "SELECT value FROM notes WHERE kind = ? AND key = ?", (kind, key))

    def forget(self, kind: str, key: object) -> None:
        self.run("DELETE FROM notes WHERE kind = ? AND key = ?", (kind, key))

    def notes(self, kind: str, limit: int) -> list[Any]:
        rows = self.all("SELECT value FROM notes WHERE kind = ? LIMIT ?", (kind, limit))
        return [value for (value,) in rows]

    def copy_table(self, table: str, key: tuple[str, ...], out: Sql) -> None:
        """Replace its rows in `out`. Generated columns, which come last, are left to that."""
        width = len(self.all("SELECT name FROM pragma_table_info(?)", (table,)))
        tables.clear(out, table)
        for page in tables.pages(self, table, key):
            tables.insert(out, table, [row[:width] for row in page])


def require_columns(sql: Connection) -> None:
    """Raises StoreCorrupt if a table of facts lacks a column that the migrations gave it."""
    with closing(Scratch(sql.keyring)) as fresh:
        fresh.define(";".join(schema.MIGRATIONS))
        for table, columns in fresh.all(
            "SELECT m.name, group_concat(c.name) FROM sqlite_master m, pragma_table_info(m.name) c"
            " WHERE m.type = 'table' GROUP BY m.name"
        ):
            sql.all(f"SELECT {columns} FROM {table} LIMIT 0")
