"""Which conversations came from which: forks, and those of sub-agents.

`source` is the token that it came from. A fork also has a row for each source of its source.
"""

from ebbstore.domain.conversation_events import ConversationForked, Derived
from ebbstore.projections.bulk import Insert
from ebbstore.projections.view import Sql, View

view = View(
    {"lineage": ("token", "source", "forked")},
    """
    CREATE TABLE lineage (
        token INTEGER NOT NULL,
        source INTEGER NOT NULL,
        forked INTEGER NOT NULL,
        PRIMARY KEY (token, source, forked)
    ) WITHOUT ROWID;
    CREATE INDEX lineage_by_source ON lineage (source);
    """,
)
view.erases("lineage")
_ADDED = Insert("INSERT INTO lineage VALUES {?, ?, ?} ON CONFLICT DO NOTHING")


@view.on(Derived)
def _derived(sql: Sql, position: int, event: Derived) -> None:
    forked = int(isinstance(event, ConversationForked))
    for source in event.sources:
        _ADDED.add(sql, (event.token, source, forked))


def forked_from(sql: Sql, token: int) -> list[int]:
    query = "SELECT source FROM lineage WHERE token = ? AND forked = 1 ORDER BY source"
    return [source for (source,) in sql.all(query, (token,))]


def forks(sql: Sql, source: int) -> list[int]:
    query = "SELECT token FROM lineage WHERE source = ? AND forked = 1 ORDER BY token"
    return [token for (token,) in sql.all(query, (source,))]


def derived(sql: Sql, source: int) -> dict[int, bool]:
    """By token, whether it is a fork."""
    rows = sql.all("SELECT token, forked FROM lineage WHERE source = ?", (source,))
    return {token: bool(forked) for token, forked in rows}
