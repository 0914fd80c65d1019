"""The secrets table: the store's salt and each conversation's key, wrapped with the host's key.

Erasing a conversation destroys its key, so this is the one table that must leave no stale copy.
Its rows are appended in order and overwritten at the same length, so SQLite never moves one.
"""

import threading
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ebbstore.domain.errors import EbbstoreError, StoreCorrupt, WrongKey
from ebbstore.infrastructure.caches import Caches
from ebbstore.infrastructure.database import settings, tables
from ebbstore.infrastructure.encryption import AESGCM, KEY_BYTES, decrypt, derive, encrypt, new_key
from ebbstore.projections.bulk import Insert
from ebbstore.projections.view import Sql, marks, scalar

SALT = 0  # no conversation has this token
ERASED = bytes(60)  # as long as a wrapped key
_CIPHER_BYTES = 1500  # in memory
_ADDED = Insert("INSERT INTO secrets VALUES {?, ?}")


class Cipher(NamedTuple):
    """What a conversation's key gives: the cipher of its pages, and the salt of its digests."""

    pages: AESGCM
    salt: bytes

    @classmethod
    def of(cls, key: bytes) -> "Cipher":
        derived = derive(key, b"ebbstore conversation", 2 * KEY_BYTES)
        return cls(AESGCM(derived[:KEY_BYTES]), derived[KEY_BYTES:])


# Seals the one event that an erased conversation has, which holds nothing that a user wrote.
PUBLIC = Cipher.of(bytes(KEY_BYTES))


def _check(host_key: bytes) -> str:
    """Tells a wrong key from a damaged row."""
    return derive(host_key, b"ebbstore key check", 8).hex()


class Keyring:
    """One for each open store. With no host key, the wrapping guards against damage alone."""

    def __init__(self, name: str, host_key: bytes | None) -> None:
        self.salt = b""
        self.caches = Caches()
        self.changing = threading.Lock()  # held for the whole of a change of key
        self._name, self.is_keyed = name, host_key is not None
        self._wrappers: dict[str, AESGCM] = {}  # more than one during a change of key
        self._last_unwrapped: object = object()
        self._accept(host_key)

    def copy(self) -> "Keyring":
        copy = Keyring(self._name, None)
        copy._wrappers, copy.is_keyed = self._wrappers.copy(), self.is_keyed
        return copy

    def create(self, sql: Sql, salt: bytes | None = None) -> None:
        """`salt` is that of a store from before there were keys, which therefore has none."""
        if salt and self.is_keyed:
            raise self._unencrypted()
        self.salt = salt or new_key()
        check, wrapper = next(iter(self._wrappers.items()))
        settings.put(sql, key_check=check)
        sql.run("INSERT INTO secrets VALUES (?, ?)", (SALT, _wrap(wrapper, SALT, self.salt)))

    def unlock(self, sql: Sql) -> None:
        self.salt = self._unwrap(sql, SALT, wrapped_keys(sql, [SALT]).get(SALT))[1]

    def require_right_key(self, sql: Sql, version: int) -> None:
        """For a store of any format, and without writing."""
        if version > 1:
            self.unlock(sql)
        elif self.is_keyed:
            raise self._unencrypted()

    def require_current(self, sql: Sql, wrapped_salt: bytes | None) -> None:
        """After a change of key, the old one may not even erase, which needs no key otherwise."""
        if wrapped_salt != self._last_unwrapped:
            self._unwrap(sql, SALT, wrapped_salt)
            self._last_unwrapped = wrapped_salt

    def cipher(self, sql: Sql, token: int, wrapped: bytes | None) -> Cipher:
        if wrapped == ERASED:
            return PUBLIC
        cipher: Cipher | None = self.caches.ciphers.get((token, wrapped))
        if cipher is None:
            cipher = Cipher.of(self._unwrap(sql, token, wrapped)[1])
            self.caches.ciphers.put((token, wrapped), cipher, _CIPHER_BYTES)
        return cipher

    @staticmethod
    def wrapped_of(token: str) -> str:
        """An expression for a conversation's wrapped key. On a server it spares a round trip."""
        return f"(SELECT wrapped FROM secrets k WHERE k.token = {token})"

    def stream_cipher(self, sql: Sql, token: int, wrapped: bytes | None, stream: str) -> AESGCM:
        """Derived, so that no event holds it. Each stream has its own, as it uses many nonces."""
        cipher: AESGCM | None = self.caches.ciphers.get((stream, wrapped))
        if cipher is None:
            key = self._unwrap(sql, token, wrapped)[1]
            cipher = AESGCM(derive(key, f"ebbstore chunks {stream}".encode()))
            self.caches.ciphers.put((stream, wrapped), cipher, _CIPHER_BYTES)
        return cipher

    def add(self, sql: Sql, token: int, wrapped_salt: bytes | None) -> Cipher:
        """A new conversation's key, under the host key that the store has in this transaction."""
        key = new_key()
        wrapped = _wrap(self._unwrap(sql, SALT, wrapped_salt)[0], token, key)
        _ADDED.add(sql, (token, wrapped))
        self.caches.ciphers.put((token, wrapped), cipher := Cipher.of(key), _CIPHER_BYTES)
        return cipher

    def fresh(self, sql: Sql, token: int) -> tuple[bytes, Cipher]:
        """Another key for a conversation, wrapped. It holds once it is given to `replace`."""
        wrapper, key = self._unwrap(sql, SALT, wrapped_keys(sql, [SALT]).get(SALT))[0], new_key()
        return _wrap(wrapper, token, key), Cipher.of(key)

    def replace(self, sql: Sql, token: int, wrapped: bytes) -> None:
        """The salt is wrapped anew too, which tells every writer to drop its ciphers."""
        wrapper, salt = self._unwrap(sql, SALT, wrapped_keys(sql, [SALT]).get(SALT))
        rows = (wrapped, token), (_wrap(wrapper, SALT, salt), SALT)
        sql.many("UPDATE secrets SET wrapped = ? WHERE token = ?", rows)

    def rekey(self, sql: Sql, host_key: bytes | None) -> Iterable[int]:
        """Wrap every key anew. Yields how many rows each step did."""
        self.unlock(sql)
        check = self._accept(host_key)
        for page in tables.pages(sql, "secrets", ("token",)):
            rows = [
                (_wrap(self._wrappers[check], token, self._unwrap(sql, token, wrapped)[1]), token)
                for token, wrapped in page
                if wrapped != ERASED
            ]
            sql.many("UPDATE secrets SET wrapped = ? WHERE token = ?", rows)
            yield len(page)
        settings.put(sql, key_check=check)

    def keep_only(self, host_key: bytes | None) -> None:
        """Once no snapshot has a row under an earlier key, such a row can only be a forgery."""
        check = _check(host_key or b"")
        self._wrappers = {check: self._wrappers[check]}
        self.caches.clear()

    def _accept(self, host_key: bytes | None) -> str:
        key = host_key or b""
        wrapper = AESGCM(derive(key, b"ebbstore key wrapping"))
        self._wrappers = {_check(key): wrapper, **self._wrappers}  # a copy, for readers' sake
        return _check(key)

    def _unwrap(self, sql: Sql, token: int, wrapped: bytes | None) -> tuple[AESGCM, bytes]:
        for wrapper in self._wrappers.values():
            if wrapped and (key := decrypt(wrapper, wrapped, b"%d" % token)):
                return wrapper, key
        raise self._refusal(settings.read(sql).get("key_check"), token)

    def _refusal(self, check: str | None, token: int) -> EbbstoreError:
        if check is None or check in self._wrappers:
            whose = f"The key of the conversation with token {token}" if token else "The salt"
            return StoreCorrupt(f"{whose} in {self._name} is damaged. Restore a backup.")
        if self.salt:
            return WrongKey(f"The key of {self._name} was changed. Open it with the new one.")
        if check == _check(b""):
            return self._unencrypted()
        if self.is_keyed:
            return WrongKey(f"{self._name} is encrypted with another key.")
        return WrongKey(f"{self._name} is encrypted. Give its key, as key= or in EBBSTORE_KEY.")

    def _unencrypted(self) -> WrongKey:
        return WrongKey(
            f"{self._name} has no key. Open it without one, or give it one with `ebbstore rekey`."
        )


def _wrap(wrapper: AESGCM, token: int, key: bytes) -> bytes:
    return encrypt(wrapper, key, b"%d" % token)


def wrapped_keys(sql: Sql, tokens: list[int]) -> dict[int, bytes]:
    query = f"SELECT token, wrapped FROM secrets WHERE token IN ({marks(tokens)})"
    return dict(sql.all(query, tokens))


def destroy(sql: Sql, token: int) -> None:
    upsert = "INSERT INTO secrets VALUES (?, ?) ON CONFLICT (token) DO UPDATE SET wrapped = ?"
    sql.run(upsert, (token, ERASED, ERASED))


def drop_salts(sql: Sql, token: int) -> None:
    """Apart from `destroy`, which format 1's migration calls before this table is there."""
    sql.run("DELETE FROM salts WHERE token = ?", (token,))


def earlier_salts(sql: Sql, token: int, cipher: Cipher) -> list[bytes]:
    """Those of the keys that a conversation has had before this one."""
    sealed = scalar(sql, "SELECT sealed FROM salts WHERE token = ?", (token,))
    joined = (sealed and decrypt(cipher.pages, sealed, b"salts")) or b""
    return [joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES)]


def keep_salts(sql: Sql, token: int, cipher: Cipher, salts: list[bytes]) -> None:
    upsert = "INSERT INTO salts VALUES (?, ?) ON CONFLICT (token) DO UPDATE SET sealed = ?"
    sql.run(upsert, (token, *[encrypt(cipher.pages, b"".join(salts), b"salts")] * 2))


def count(sql: Sql) -> int:
    return tables.count(sql, "secrets")


def copy(sql: Sql, out: Sql) -> None:
    for table in "secrets", "salts":
        deque(tables.copy(sql, out, table, ("token",), 512), 0)
    settings.put(out, key_check=settings.read(sql).get("key_check", ""))
