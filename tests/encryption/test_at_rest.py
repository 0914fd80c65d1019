"""With a key, nothing that users wrote can be read or guessed at without it."""

import hashlib
import os
import traceback
from pathlib import Path

import pytest
import xxhash

from ebbstore import AsyncStore, Attachment, InvalidInput, Store, WrongKey
from tests.audit.history import chat, shown
from tests.erasure.crowd import run_and_fail
from tests.erasure.keys import files_of, left
from tests.erasure.search import Secrets, contents
from tests.harness.internals import AESGCM, decrypt, derive
from tests.support import ROOT, drain, is_postgres, sql

KEY, OTHER = os.urandom(32), os.urandom(32)


class Guessable(Secrets):
    """Also finds what somebody could compute from a right guess."""

    def text(self, kind, size=32):
        return self._with_hashes(kind, super().text(kind, size).encode()).decode()

    def data(self, kind, size):
        return self._with_hashes(kind, super().data(kind, size))

    def _with_hashes(self, kind, secret):
        labelled = (hashlib.sha256(label + secret).digest() for label in (b"", b"owner:", b"1:"))
        for digest in (*labelled, xxhash.xxh3_128_digest(secret)):
            self.add(f"hash of {kind}", digest)
            self.add(f"hash of {kind}", digest.hex().encode())
            self.add(f"hash of {kind}", hashlib.sha256(digest.hex().encode()).digest())
        return secret


def write_everything(store, secrets):
    def labels():
        return {"key": secrets.text("key"), "meta": {secrets.text("field"): secrets.text("meta")}}

    name, erased = secrets.text("name"), secrets.text("erased name")
    for size in (40, 9000):
        store.messages.append(name, secrets.text("role"), secrets.text("text", size), **labels())
        store.outputs.record(name, secrets.data("bytes", size), tool=secrets.text("tool"))
    file = Attachment(
        secrets.data("file", 5000), media_type=secrets.text("type"), name=secrets.text("file name")
    )
    ask, queue = {"ask": secrets.text("json")}, secrets.text("queue")
    admitted = store.submissions.admit(name, ask, attachments=[file], queue=queue, **labels())
    run_and_fail(store, admitted, secrets)
    details = {"owner": secrets.text("owner"), "title": secrets.text("title")}
    store.conversations.update(name, meta=labels()["meta"], **details)
    store.conversations.pin(name, secrets.text("hold"))
    store.conversations.fork(name, secrets.text("fork's name"))
    store.messages.append(erased, "user", secrets.text("text"))
    store.conversations.erase(erased)
    return name


def unwrap(url, key, token):
    """The key of this token, or the salt, as anybody with this code could get it."""
    ((wrapped,),) = sql(url, "SELECT wrapped FROM secrets WHERE token = ?", token)
    return decrypt(AESGCM(derive(key, b"ebbstore key wrapping")), wrapped, b"%d" % token)


def told(error):
    return "".join(traceback.format_exception(error)) + repr(error)


def spellings(key):
    return key.hex(), repr(key)[2:-1]


@pytest.mark.parametrize("keyed", ["from the start", "later"])
def test_nothing_that_users_wrote_is_in_the_database_the_bucket_or_a_backup(
    open_store, url, clock, tmp_path, keyed
):
    secrets, bucket, backup = Guessable(), tmp_path / "values", tmp_path / "backup" / "copy.db"
    store = open_store(values=bucket.as_uri(), key=KEY if keyed == "from the start" else None)
    name = write_everything(store, secrets)
    clock.advance(minutes=1)
    drain(store)
    if keyed == "later":
        assert unwrap(url, b"", 0) and unwrap(url, b"", 1)
        store.rekey(KEY)
    backup.parent.mkdir()
    store.backup(backup)
    assert len(contents(bucket)) > 4000
    for place in (url, backup):
        for token in (0, 1):
            assert unwrap(place, b"", token) is None
            secrets.add("salt or key", secret := unwrap(place, KEY, token))
            secrets.add("salt or key", secret.hex().encode())
    secrets.add("the host's key", KEY)
    secrets.add("the host's key", KEY.hex().encode())
    assert secrets.found_in(files_of(url) + contents(tmp_path)) == {}
    assert secrets.found_in(files_of(url) + name.encode()) == {"name": 1}
    with pytest.raises(WrongKey):
        Store(backup)
    with Store(backup, key=KEY, clock=clock, scheduler=False) as restored:
        assert shown(restored, name) == shown(store, name)


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    ("has", "given", "reason"),
    [(KEY, None, "Give its key"), (KEY, OTHER, "another key"), (None, KEY, "has no key")],
    ids=["missing", "wrong", "needless"],
)
def test_a_wrong_key_is_named_and_changes_nothing(open_store, url, has, given, reason, read_only):
    def state():
        if not is_postgres(url):
            return Path(url).read_bytes()
        return [sql(url, f"TABLE {name}") for name in ("secrets", "settings", "events", "pages")]

    with open_store(key=has) as store:
        store.messages.append("c", "user", "hello")
    before = state()
    with pytest.raises(WrongKey, match=reason) as caught:
        open_store(key=given, read_only=read_only, scheduler=True)
    assert not any(text in told(caught.value) for text in spellings(KEY) + spellings(OTHER))
    assert state() == before
    assert open_store(key=has).conversations.get("c").entries == 1


@pytest.mark.parametrize(
    "key",
    [b"", KEY[:16], KEY + b"\n", KEY.hex(), KEY.hex().encode(), bytearray(KEY), 7, False],
    ids=["empty", "short", "long", "text", "hex", "bytearray", "number", "false"],
)
def test_a_malformed_key_is_refused_and_not_repeated(tmp_path, key):
    with pytest.raises(InvalidInput, match="32 random bytes") as opening:
        Store(tmp_path / "store.db", key=key)
    assert list(tmp_path.iterdir()) == []
    with Store(tmp_path / "store.db", key=OTHER) as store, pytest.raises(InvalidInput) as rekeying:
        store.rekey(key)
    said = told(opening.value) + told(rekeying.value)
    assert not any(text in said for text in spellings(KEY[:8]))
    Store(tmp_path / "store.db", key=OTHER).close()


def test_no_repr_or_log_has_the_key(open_store, url, caplog):
    caplog.set_level("DEBUG")
    store = open_store(key=KEY, scheduler=True)
    made = chat(store)
    store.rekey(OTHER)
    said = repr([store, AsyncStore(url, key=KEY), made, store.stats()]) + caplog.text
    assert not any(text in said for text in spellings(KEY) + spellings(OTHER))
    assert left(url, KEY, OTHER) == 0


@pytest.mark.anyio
async def test_an_async_store_takes_a_key_and_keeps_the_new_one_for_its_next_lifespan(url):
    store = AsyncStore(url, key=KEY)
    async with store:
        message = await store.messages.append("c", "user", "hello")
        await store.rekey(OTHER)
    async with store:
        assert await store.values.read(message.ref) == "hello"
    async with AsyncStore(url, key=OTHER) as other:
        assert (await other.audit.verify()).ok
    with pytest.raises(WrongKey):
        await AsyncStore(url, key=KEY).stats()


@pytest.mark.parametrize("kind", ["backup", "format 1"])
def test_a_wrong_key_leaves_a_backup_as_it_was(tmp_path, kind):
    """A backup has no WAL yet, and switching to one would change its header."""
    path = tmp_path / "backup.db"
    if kind == "backup":
        with Store(tmp_path / "store.db", key=KEY) as store:
            store.backup(path)
    else:
        path.write_bytes((ROOT / "tests/formats/1.db").read_bytes())
    before = path.read_bytes()
    with pytest.raises(WrongKey):
        Store(path, key=OTHER)
    assert path.read_bytes() == before
    Store(path, key=KEY if kind == "backup" else None).close()
