"""A row for each call of a model, and the conversations that are ledgers.

`model` is a salted hash, and `position` is the event that has the name.
"""

from datetime import datetime

from ebbstore.domain.checks import LARGEST
from ebbstore.domain.usage import LedgerOpened, ModelCalled, UsageKept
from ebbstore.projections.bulk import Insert
from ebbstore.projections.conversations import owner_hash
from ebbstore.projections.view import Row, Sql, View, micros, salted, scalar

view = View(
    {"calls": ("token", "at", "position", "number"), "ledgers": ("token",)},
    """
    CREATE TABLE calls (
        token INTEGER NOT NULL,
        at INTEGER NOT NULL,
        position INTEGER NOT NULL,
        number INTEGER NOT NULL,
        model INTEGER NOT NULL,
        input_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL,
        cached_tokens INTEGER NOT NULL,
        PRIMARY KEY (token, at, position, number)
    ) WITHOUT ROWID;
    CREATE INDEX calls_by_time ON calls (at);
    CREATE TABLE ledgers (token INTEGER PRIMARY KEY);
    """,
)
view.erases("calls")
view.erases("ledgers")
_ADDED = Insert("INSERT INTO calls VALUES {?, ?, ?, ?, ?, ?, ?, ?}")
_OWNED = "SELECT token FROM conversations WHERE owner_hash = ?"


def _hash(sql: Sql, model: str) -> int:
    return int.from_bytes(salted(sql, f"model:{model}")[:7])


@view.on(ModelCalled)
def _called(sql: Sql, position: int, event: ModelCalled) -> None:
    place = event.token, micros(event.timestamp), position, 0
    tokens = event.input_tokens, event.output_tokens, event.cached_tokens
    _ADDED.add(sql, (*place, _hash(sql, event.model), *tokens))


@view.on(UsageKept)
def _kept(sql: Sql, position: int, event: UsageKept) -> None:
    model = _hash(sql, event.model)
    for number, (at, *tokens) in enumerate(event.calls):
        _ADDED.add(sql, (event.token, at, position, number, model, *tokens))


@view.on(LedgerOpened)
def _opened(sql: Sql, position: int, event: LedgerOpened) -> None:
    sql.run("INSERT INTO ledgers VALUES (?)", (event.token,))


def sums(
    sql: Sql, owner: str | None, token: int | None, since: datetime | None, until: datetime | None
) -> list[Row]:
    """For each model: a position that names it, its calls and its tokens."""
    chosen: dict[str, object] = {
        "at >= ?": micros(since) if since else -LARGEST,
        "at < ?": micros(until) if until else LARGEST,
    }
    if owner is not None:
        chosen[f"token IN ({_OWNED})"] = owner_hash(sql, owner)
    if token is not None:
        chosen["token = ?"] = token
    totals = "sum(input_tokens), sum(output_tokens), sum(cached_tokens)"
    query = f"SELECT min(position), count(*), {totals} FROM calls WHERE {' AND '.join(chosen)}"
    rows = sql.all(f"{query} GROUP BY model", [*chosen.values()])
    return [tuple(map(int, row)) for row in rows]


def of(sql: Sql, token: int) -> list[Row]:
    """A conversation's, by model: its hash, the position, the time and the tokens."""
    columns = "model, position, at, input_tokens, output_tokens, cached_tokens"
    return sql.all(f"SELECT {columns} FROM calls WHERE token = ? ORDER BY 1, 2", (token,))


def ledgers_of(sql: Sql, owner: str) -> list[int]:
    query = f"SELECT token FROM ledgers WHERE token IN ({_OWNED} AND reserved = 1)"
    return [token for (token,) in sql.all(query, (owner_hash(sql, owner),))]


def count_ledgers(sql: Sql) -> int:
    return int(scalar(sql, "SELECT count(*) FROM ledgers"))
