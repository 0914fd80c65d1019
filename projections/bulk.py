"""Deferred statements that write any number of rows. Of rows with one key, the last stands."""

import re
from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from ebbstore.projections.view import Deferred, Row, Sql

_MOST_ROWS = 512
_COLUMN = re.compile(r"\bv\.(\w+)")


class Insert(Deferred[Row]):
    """`statement` has its one row in braces. Give large rows a lower `most` for each statement."""

    IS_INSERT = True

    def __init__(self, statement: str, most: int = _MOST_ROWS) -> None:
        super().__init__(lambda sql, rows: self.run(sql, rows.values()))
        self._statement, self._most = statement, most

    def add(self, sql: Sql, row: Row, key: Hashable = None) -> None:
        rows = sql.pending(self)
        rows[len(rows) if key is None else key] = row

    def run(self, sql: Sql, rows: Iterable[Row]) -> None:
        left = iter(rows)
        while some := list(islice(left, self._most)):
            sql.run(_insert(self._statement, len(some)), list(chain.from_iterable(some)))


@lru_cache(maxsize=2048)
def _insert(statement: str, rows: int) -> str:
    head, row, tail = re.split("[{}]", statement)
    return head + ",".join([f"({row})"] * rows) + tail


class Update(Deferred[Row]):
    """Its clauses name a row's values as `v.name`. All but the `texts` are whole numbers."""

    def __init__(self, table: str, columns: str, sets: str, where: str, texts: str = "") -> None:
        super().__init__(lambda sql, rows: self.run(sql, rows.values()))
        self._clauses = table, tuple(columns.split()), sets, where, tuple(texts.split())

    def add(self, sql: Sql, key: Hashable, *row: object) -> None:
        sql.pending(self)[key] = row

    def run(self, sql: Sql, rows: Iterable[Any]) -> None:
        left = iter(rows)
        while some := list(islice(left, _MOST_ROWS)):
            statement, order = _update(*self._clauses, len(some))
            sql.run(statement, [row[column] for row in some for column in order])


@lru_cache(maxsize=2048)
def _update(
    table: str, columns: tuple[str, ...], sets: str, where: str, texts: tuple[str, ...], rows: int
) -> tuple[str, list[int]]:
    """The statement, and which of a row's values each of its parameters is."""
    typed = {name: f"CAST(? AS {'TEXT' if name in texts else 'BIGINT'})" for name in columns}
    if rows == 1:  # SQLite would build a table even for one
        statement = f"UPDATE {table} SET {sets} WHERE {where}"
        order = [columns.index(name) for name in _COLUMN.findall(statement)]
        return _COLUMN.sub(lambda found: typed[found[1]], statement), order
    values = ",".join([f"({', '.join(typed.values())})"] * rows)
    statement = f"UPDATE {table} SET {sets} FROM (VALUES {values}) v WHERE {where}"
    numbered = _COLUMN.sub(lambda found: f"v.column{columns.index(found[1]) + 1}", statement)
    return numbered, list(range(len(columns)))
