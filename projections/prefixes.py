"""A second word on which keys and steps exist, so that a damaged row cannot pass for none."""

from collections.abc import Sequence
from itertools import chain

from ebbstore.projections.bulk import Insert
from ebbstore.projections.view import Answer, Sql, View, numbers

view = View(
    {"prefixes": ("token", "prefix")},
    """
    CREATE TABLE prefixes (
        token INTEGER NOT NULL,
        prefix INTEGER NOT NULL,
        PRIMARY KEY (token, prefix)
    ) WITHOUT ROWID;
    """,
)
view.erases("prefixes")
_ADDED = Insert("INSERT INTO prefixes VALUES {?, ?} ON CONFLICT DO NOTHING")


def of(hashed: bytes) -> int:
    return int.from_bytes(hashed[:8], signed=True)


def add(sql: Sql, token: int, hashed: bytes) -> None:
    _ADDED.add(sql, (token, of(hashed)))


def ask_used(sql: Sql, hashes: Sequence[tuple[int, bytes]]) -> Answer[set[tuple[int, bytes]]]:
    """Those that it knows of. Each is given with its conversation's token."""
    wanted = {(token, of(hashed)): (token, hashed) for token, hashed in hashes}
    answer = sql.ask(
        f"SELECT token, prefix FROM {numbers(len(wanted), 2)} CROSS JOIN prefixes"
        " WHERE token = w.column1 AND prefix = w.column2",
        list(chain.from_iterable(wanted)),
    )
    return lambda: {wanted[row] for row in answer() if row in wanted}
