"""Whose turn it is: a row for each owner in each queue, kept up by the queue's view.

`ticket` is the owner's lowest, or null if it has nothing runnable. `served` is the position of its
last claim that named this queue, which an erasure does not take back.
"""

from collections.abc import Sequence
from functools import cache
from itertools import chain

from ebbstore.domain.checks import LARGEST
from ebbstore.domain.rota import POSITION, POSITION_BITS
from ebbstore.projections.view import Params, Row, Sql, View, marks, numbers, slices

_LOWEST = (
    "SELECT min(o.ticket) FROM submissions o"
    " WHERE o.queue = {0}.queue AND o.owner = {0}.owner AND o.ticket IS NOT NULL"
)
FIRST_IN_LINE = (
    "(SELECT o.position FROM submissions o WHERE o.token = {} AND o.outcome IS NULL"
    " AND o.place > 0 ORDER BY o.place LIMIT 1)"
)
# SQLite prepares a statement anew for each bare value that a partial index might depend on.
NUMBER = "? + CAST(0 AS BIGINT)"

view = View(
    {"shares": ("owner", "queue")},
    f"""
    CREATE TABLE shares (
        owner INTEGER NOT NULL,
        queue INTEGER NOT NULL,
        served INTEGER NOT NULL,
        ticket INTEGER,
        urgency INTEGER GENERATED ALWAYS AS (ticket >> {POSITION_BITS}) STORED,
        PRIMARY KEY (owner, queue)
    ) WITHOUT ROWID;
    CREATE INDEX shares_in_turn ON shares (queue, urgency, served, ticket) WHERE ticket IS NOT NULL;
    """,
    compared={"shares": "SELECT owner, queue, ticket FROM shares WHERE ticket IS NOT NULL"},
)


@cache
def _refresh(rows: int) -> str:
    member = f"COALESCE(w.column2, {FIRST_IN_LINE.format('w.column1')})"
    touched = (
        f"SELECT c.share AS owner, s.queue, max(w.column3) AS served FROM {numbers(rows, 3)}"
        " CROSS JOIN conversations c CROSS JOIN submissions s"
        f" WHERE c.token = w.column1 AND s.position = {member} GROUP BY 1, 2"
    )
    return (
        "INSERT INTO shares (owner, queue, served, ticket)"
        f" SELECT owner, queue, served, ({_LOWEST.format('k')}) FROM ({touched}) k WHERE TRUE"
        " ON CONFLICT (owner, queue) DO UPDATE SET ticket = excluded.ticket,"
        " served = CASE WHEN excluded.served > 0 THEN excluded.served ELSE shares.served END"
        f" WHERE excluded.served > 0 OR COALESCE(excluded.ticket, 0) <> COALESCE(shares.ticket, 0)"
    )


def refresh(sql: Sql, touched: dict[object, Row]) -> None:
    """Each is a token, a submission or None for the first in line, and the position of a claim."""
    for some in slices([*touched.values()], 256):
        sql.run(_refresh(len(some)), list(chain.from_iterable(some)))


def serve(sql: Sql, turns: dict[object, Row]) -> None:
    """Each is a queue, the position of a claim that named it and took from another, and a token."""
    sql.many(
        "INSERT INTO shares (owner, queue, served) SELECT share, ?, ? FROM conversations"
        " WHERE token = ? ON CONFLICT (owner, queue) DO UPDATE SET served = excluded.served"
        " WHERE excluded.served > shares.served",
        turns.values(),
    )


def leave(sql: Sql, tokens: Sequence[int]) -> None:
    """Take these conversations' work out of the shares that it is in."""
    for some in slices(tokens, 256):
        sql.run(
            f"UPDATE shares SET ticket = ({_LOWEST.format('shares')}"
            f" AND o.token NOT IN ({marks(tokens)})) WHERE (owner, queue) IN"
            f" (SELECT owner, queue FROM submissions WHERE token IN ({marks(some)})"
            " AND outcome IS NULL AND ticket + 0 IS NOT NULL)",
            [*tokens, *some],
        )


def forget(sql: Sql, owner: int) -> None:
    """What is left of an owner who is being erased, and may have no conversation left."""
    sql.run("DELETE FROM shares WHERE owner = ? AND ticket IS NULL", (owner,))


_AT_LIMIT = (
    "SELECT r.owner FROM queues q CROSS JOIN submissions r"
    f" WHERE q.queue = {NUMBER} AND q.per_owner > 0 AND r.lane = 'running'"
    " AND r.queue + 0 = q.queue GROUP BY r.owner, q.per_owner HAVING count(*) >= q.per_owner"
)
_OPEN = f"queue = {NUMBER} AND ticket IS NOT NULL AND owner NOT IN ({_AT_LIMIT})"
_FIRST = f"FROM shares WHERE {_OPEN} ORDER BY urgency, served, ticket LIMIT ?"
_FRONTS = (
    "WITH t AS (SELECT owner, queue, served, ticket {})"
    " SELECT e.owner, e.served, e.edge, e.ticket AS lowest, d.ticket FROM (SELECT t.*, COALESCE(("
    "SELECT o.ticket FROM submissions o WHERE o.queue = t.queue AND o.owner = t.owner"
    " AND o.ticket IS NOT NULL ORDER BY o.ticket LIMIT 1 OFFSET ? - (SELECT count(*) FROM t)"
    # The LIMIT keeps a planner from finding the edge again for each row.
    f"), {LARGEST}) AS edge FROM t LIMIT ?) e LEFT JOIN submissions d"
    " ON d.queue = e.queue AND d.owner = e.owner AND d.ticket < e.edge"
)


def fronts(queue: int, size: int, spare: int = 0, among: Sequence[int] = ()) -> tuple[str, Params]:
    """The first shares that are under their limit, each with enough tickets for `size` claims.

    It also has the owners who are first in another queue `among`, as their oldest may be here.
    """
    most = size + spare
    chosen, params = _FIRST, [queue, queue, most]
    if len(among) > 1:
        owners = " UNION ".join([f"SELECT owner AS id FROM (SELECT owner {_FIRST}) f"] * len(among))
        own = _OPEN.replace("ticket IS", "ticket + 0 IS")  # so that it finds each by its key
        chosen = f"FROM ({owners}) u CROSS JOIN shares WHERE owner = id AND {own}"
        params = [*(each for it in among for each in (it, it, most)), queue, queue]
        most *= len(among)
    return _FRONTS.format(chosen), (*params, most + 1 + spare, most)


def likely(queue: int, size: int) -> tuple[str, Params]:
    """A query for the positions that the next claims will probably take."""
    query, params = fronts(queue, size)
    order = "ORDER BY ticket <> lowest, ticket LIMIT ?"
    return f"SELECT ticket & {POSITION} FROM ({query}) f {order}", (*params, size)


def owners_at_limit(sql: Sql, queue: int) -> bool:
    """Whether any of them has runnable work."""
    held = f"queue = {NUMBER} AND ticket IS NOT NULL AND owner IN ({_AT_LIMIT})"
    return bool(sql.all(f"SELECT 1 FROM shares WHERE {held} LIMIT 1", (queue, queue)))
