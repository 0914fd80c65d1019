"""The end of the log, inside a transaction that may append to it."""

from collections import defaultdict
from collections.abc import Iterable
from hashlib import sha256

from ebbstore.domain.conversation_events import ConversationErased
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure.database import keyring
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.keyring import PUBLIC, SALT, Cipher, Keyring
from ebbstore.infrastructure.eventlog import chain, pages
from ebbstore.projections.view import marks

_MOST_HELD = 2 * pages.PAGE_BYTES


def digest(cipher: Cipher, position: int, event: bytes) -> bytes:
    """Salted with the key, so that after an erasure it cannot confirm a guess at the content."""
    return sha256(b"%b%d %b" % (cipher.salt, position, event)).digest()


class Head:
    """Events wait here until the commit or a read, so that a conversation's share one page."""

    def __init__(self, sql: Connection, tokens: Iterable[int] = ()) -> None:
        """`tokens` are likely to be written to. On a server, each query is a round trip."""
        wanted = [SALT, *tokens]
        rows = sql.all(
            f"SELECT 0, e.* FROM ({chain.LAST_ROW}) e UNION ALL"
            f" SELECT 1, token, wrapped, NULL, NULL FROM secrets WHERE token IN ({marks(wanted)})",
            wanted,
        )
        self._end = chain.End(next((row[1:] for row in rows if not row[0]), None))
        self._wrapped = {token: wrapped for is_key, token, wrapped, *_ in rows if is_key}
        self._sql, self.position = sql, self._end.position
        self._keyring: Keyring = sql.keyring
        self._keyring.require_current(sql, self._wrapped.get(SALT))
        self._ciphers: dict[int, Cipher] = {}
        self._links: list[tuple[int, bytes, bytes | None]] = []
        self._pages: defaultdict[int, pages.Page] = defaultdict(dict)
        self._held = 0

    def append(self, id: str, version: int, topic: str, token: int, content: bytes) -> int:
        cipher, event = self._cipher(token), f"{id} {version} {topic}\n".encode() + content
        if cipher is PUBLIC and topic != ConversationErased.TOPIC:  # anybody could read it
            raise StoreCorrupt(
                f"The key of the conversation with token {token} is gone. Run `ebbstore verify`."
            )
        self._add(token, digest(cipher, self.position + 1, event), None, event)
        return self.position

    def carry(self, token: int, digest: bytes, name: bytes, content: bytes | None) -> None:
        """Append an event of format 1 as it is, so that its link stays. It may have been erased."""
        self._cipher(token)
        self._add(token, digest, name, content and b"%b\n%b" % (name, content))

    def is_erased(self, token: int) -> bool:
        return self._cipher(token) is PUBLIC

    def erase(self, token: int) -> None:
        """Destroy a conversation's key, and delete its pages."""
        self.flush()
        keyring.destroy(self._sql, token)
        pages.delete(self._sql, token)
        self._ciphers[token] = PUBLIC

    def flush(self) -> None:
        sql = self._sql
        sql.unwritten = None
        for token, events in self._pages.items():
            for page in pages.split(events):
                pages.insert(sql, row := pages.pack(self._ciphers[token], token, page), page)
                self._end.written += len(row[-1])
        self._end.extend(sql, self._links)
        self._links, self._pages, self._held = [], defaultdict(dict), 0

    def _add(self, token: int, digest: bytes, name: bytes | None, event: bytes | None) -> None:
        self.position += 1
        self._links.append((token, digest, name))
        if event:
            self._pages[token][self.position] = event
            self._held += len(event)
        self._sql.unwritten = self.flush
        self._sql.writes += 1
        if self._held > _MOST_HELD:
            self.flush()

    def _cipher(self, token: int) -> Cipher:
        if cipher := self._ciphers.get(token):
            return cipher
        sql = self._sql
        if token == self.position + 1:
            cipher = self._keyring.add(sql, token, self._wrapped.get(SALT))
        else:
            wrapped = self._wrapped.get(token) or keyring.wrapped_keys(sql, [token]).get(token)
            cipher = self._keyring.cipher(sql, token, wrapped)
        self._ciphers[token] = cipher
        return cipher
