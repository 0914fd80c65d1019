"""The end of the log, inside a transaction that may append to it."""

from collections import defaultdict
from collections.abc import Callable
from hashlib import sha256

from ebbstore.domain.conversation_events import ConversationErased
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure.database import keyring
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.keyring import PUBLIC, SALT, Cipher, Keyring
from ebbstore.infrastructure.eventlog import chain, pages
from ebbstore.projections.view import Answer, Row

_MOST_HELD = 2 * pages.PAGE_BYTES
_END = (
    "SELECT run, link, digests, written, wrapped FROM secrets"
    f" LEFT JOIN events ON run = (SELECT max(run) FROM events) WHERE token = {SALT}"
)


def digest(salt: bytes, position: int, event: bytes) -> bytes:
    """Salted with the key, so that after an erasure it cannot confirm a guess at the content."""
    return sha256(b"%b%d %b" % (salt, position, event)).digest()


def ask_end(sql: Connection) -> Answer[Row]:
    """The chain's last row, and the wrapped salt, which changes with the host's key."""
    answer = sql.ask(_END)
    return lambda: next(iter(answer()), (None,) * 5)


class Head:
    """Events wait here until the commit or a read, so that a conversation's share one page."""

    def __init__(
        self,
        sql: Connection,
        end: Row,
        key_of: Callable[[int], bytes | None],
        ciphers: dict[int, Cipher],
    ) -> None:
        """`key_of` gives a conversation's wrapped key, for those that `ciphers` lacks."""
        *last, self._wrapped_salt = end
        self._end = chain.End(None if last[0] is None else tuple(last))
        self._sql, self.position, self._key_of = sql, self._end.position, key_of
        self._keyring: Keyring = sql.keyring
        self._keyring.require_current(sql, self._wrapped_salt)
        self._ciphers = ciphers
        self._links: list[tuple[int, bytes, bytes | None]] = []
        self._pages: defaultdict[int, pages.Page] = defaultdict(dict)
        self._held = 0

    @property
    def end(self) -> Row:
        """What `ask_end` gives once the events that were flushed are committed."""
        return *self._end.row, self._wrapped_salt

    def append(self, id: str, version: int, topic: str, token: int, content: bytes) -> int:
        cipher, event = self._cipher(token), f"{id} {version} {topic}\n".encode() + content
        if cipher is PUBLIC and topic != ConversationErased.TOPIC:  # anybody could read it
            raise StoreCorrupt(
                f"The key of the conversation with token {token} is gone. Run `ebbstore verify`."
            )
        self._add(token, digest(cipher.salt, self.position + 1, event), None, event)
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
            self._sql.write_pending()

    def _cipher(self, token: int) -> Cipher:
        if cipher := self._ciphers.get(token):
            return cipher
        sql = self._sql
        if token == self.position + 1:
            cipher = self._keyring.add(sql, token, self._wrapped_salt)
        else:
            cipher = self._keyring.cipher(sql, token, self._key_of(token))
        self._ciphers[token] = cipher
        return cipher
