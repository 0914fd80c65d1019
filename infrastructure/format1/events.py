"""Carries a format 1 log over. Its bytes stay as they are, so that old seals hold."""

from collections.abc import Iterator
from hashlib import sha256

from ebbstore.domain.conversation_events import ConversationErased
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure.database import keyring, tables
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import chain
from ebbstore.infrastructure.eventlog.head import Head, ask_end
from ebbstore.projections.view import scalar


def salt(sql: Connection) -> bytes:
    try:
        return bytes.fromhex(scalar(sql, "SELECT value FROM old_settings WHERE name = 'salt'"))
    except (TypeError, ValueError):
        raise StoreCorrupt("The store's settings are damaged. Restore a backup.") from None


def carry_over(sql: Connection) -> Iterator[tuple[int, int]]:
    """Yields how many events are done, and how many there are."""
    total = scalar(sql, "SELECT max(position) FROM old_events")
    for rows in tables.pages(sql, "old_events", ("position",), 40 * chain.RUN):
        keys = keyring.wrapped_keys(sql, list({row[4] for row in rows}))
        head = Head(sql, ask_end(sql)(), keys.get, {})
        for position, id, version, topic, token, blank, digest, _, content in rows:
            erased = bool(blank) or topic == ConversationErased.TOPIC
            if erased and token == position:
                head.erase(token)
            # Encrypting would pass damage off as sound.
            sound = blank or (type(content) is bytes and sha256(content).digest() == digest)
            if not sound or position != head.position + 1 or erased != head.is_erased(token):
                raise _damaged(position)
            head.carry(
                token, digest, f"{id} {version} {topic}".encode(), None if blank else content
            )
        head.flush()
        if chain.end(sql).link != rows[-1][7]:
            raise _damaged(rows[0][0])
        yield head.position, total


def _damaged(position: int) -> StoreCorrupt:
    return StoreCorrupt(
        f"The log is damaged at or soon after position {position}, so the store was left in "
        "format 1. Restore a backup."
    )
