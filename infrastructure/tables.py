"""Walks a whole table in pages, on any database."""

from collections.abc import Iterator, Sequence

from ebbstore.domain.errors import StoreCorrupt
from ebbstore.projections.view import Row, Sql, marks


def pages(sql: Sql, table: str, key: Sequence[str], size: int = 512) -> Iterator[list[Row]]:
    """`key` is the table's unique key, and its first columns."""
    columns = ", ".join(key)
    order = f"ORDER BY {columns} LIMIT {size}"
    page = sql.all(f"SELECT * FROM {table} {order}")
    while page:
        yield page
        following = f"SELECT * FROM {table} WHERE ({columns}) > ({marks(key)}) {order}"
        last = page[-1][: len(key)]
        page = sql.all(following, last)
        if page and page[-1][: len(key)] == last:
            raise StoreCorrupt(f"The table {table} is damaged. Run `ebbstore verify`.")
