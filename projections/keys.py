"""Idempotency keys. A key outlives settlement, expiry and retraction."""

from collections.abc import Callable, Sequence

from ebbstore.domain.entry import EntryAdded
from ebbstore.projections import prefixes
from ebbstore.projections.bulk import Insert
from ebbstore.projections.view import Answer, Sql, View, marks, salted

view = View(
    {"keys": ("token", "key_hash")},
    """
    CREATE TABLE keys (
        token INTEGER NOT NULL,
        key_hash BLOB NOT NULL,
        position INTEGER NOT NULL,
        PRIMARY KEY (token, key_hash)
    ) WITHOUT ROWID;
    """,
)
view.erases("keys")
_ADDED = Insert("INSERT INTO keys VALUES {?, ?, ?}")


def _hash(sql: Sql, token: int, key: str) -> bytes:
    return salted(sql, f"{token}:{key}")[:16]


@view.on(EntryAdded)
def _added(sql: Sql, position: int, event: EntryAdded) -> None:
    if event.key is not None:
        hashed = _hash(sql, event.token, event.key)
        _ADDED.add(sql, (event.token, hashed, position))
        prefixes.add(sql, event.token, hashed)


def ask(sql: Sql, keys: Sequence[tuple[int, str]]) -> Answer[dict[tuple[int, str], int | None]]:
    """By token and key, the position of its entry. It is 0 if only `prefixes` knows of it."""
    hashes = [(token, _hash(sql, token, key)) for token, key in keys]
    by_token: dict[int, list[bytes]] = {}
    for token, hashed in hashes:
        by_token.setdefault(token, []).append(hashed)
    rows = "SELECT key_hash, position FROM keys WHERE token = ? AND key_hash IN"
    answer = sql.ask(
        " UNION ALL ".join([f"{rows} ({marks(own)})" for own in by_token.values()]),
        [param for token, own in by_token.items() for param in (token, *own)],
    )
    used = prefixes.ask_used(sql, hashes)

    def positions() -> dict[tuple[int, str], int | None]:
        found, known = {hashed: at for hashed, at in answer() if type(at) is int}, used()
        return {
            key: found.get(hashed[1], 0 if hashed in known else None)
            for key, hashed in zip(keys, hashes, strict=True)
        }

    return positions


def all_of(sql: Sql, token: int, most: int) -> Callable[[str], bool] | None:
    """Tells which keys a conversation has now, also after the transaction. None past `most`."""
    rows = sql.all("SELECT key_hash FROM keys WHERE token = ? LIMIT ?", (token, most + 1))
    used = {found for (found,) in rows}
    return None if len(rows) > most else lambda key: _hash(sql, token, key) in used
