"""store.copy between the databases, and into and out of buckets."""

import os
import shutil
import signal
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest

from ebbstore import (
    AsyncStore,
    Attachment,
    Conflict,
    Erased,
    InvalidInput,
    NotFound,
    StorageError,
    Store,
    ValueCorrupt,
    WrongKey,
)
from tests.audit.history import chat, head, shown
from tests.bucket.places import FolderPlace, admit, let_leases_lapse
from tests.formats.conftest import old_process, running, stopped, values  # noqa: F401
from tests.formats.scene import describe
from tests.harness.faults import inject, real
from tests.postgres.proxy import Proxy
from tests.runs.support import never, park
from tests.support import ROOT, drain, is_postgres, noise, python, raw, sql

pytestmark = pytest.mark.usefixtures("no_rest")
both_ways = pytest.mark.parametrize("into", ["sqlite", "postgres"])
PAUSED = """
    import sys, ebbstore
    url, values, target, stage = sys.argv[1:]
    def pause(at, done, total):
        if at == stage and done == total:
            print("paused", flush=True)
            sys.stdin.readline()
    ebbstore.Store(url, values=values, read_only=True).copy(target, values=values, progress=pause)
"""


@pytest.fixture
def into(database):
    return "postgres" if database == "sqlite" else "sqlite"


@pytest.fixture
def target(into, tmp_path, request):
    if into == "postgres":
        return request.getfixturevalue("postgres").new_url()
    (tmp_path / "copies").mkdir()
    return str(tmp_path / "copies" / "copy.db")


@pytest.fixture
def other(tmp_path):
    return FolderPlace(tmp_path / "other")


@pytest.fixture
def open_copy(target, clock, request):
    def open_copy(**options):
        copy = Store(target, clock=clock, scheduler=False, **options)
        request.addfinalizer(copy.close)
        return copy

    return open_copy


def assert_absent(target):
    with pytest.raises(NotFound):
        Store(target, read_only=True)
    if is_postgres(target):
        schema = target.rpartition("=")[2]
        assert sql(target, "SELECT 1 FROM pg_namespace WHERE nspname = ?", schema) == []
    else:
        assert os.listdir(os.path.dirname(target)) == []


@both_ways
@pytest.mark.parametrize("way", ["none", "into", "out of", "same"])
def test_everything_holds_and_the_work_goes_on(open_store, bucket, target, open_copy, clock, way):
    store = open_store(values=bucket.url if way in ("out of", "same") else None)
    place = bucket.url if way in ("into", "same") else None
    chat(store, "expired")
    clock.advance(days=8)
    drain(store)
    made = chat(store)
    chat(store, "erased")
    store.conversations.erase("erased")
    store.conversations.pin("expired")
    waiting = store.submissions.admit("waiting", "go", attachments=[Attachment(b"")])
    attempt = store.submissions.claim("worker")
    result = attempt.step("read", lambda: noise(50_000))
    park(attempt.wait_for, "approval")
    queued = admit(store, b"picture", conversation="queued")
    writer = store.streams.start("live")
    writer.append("so far")
    writer.flush()
    before = store.audit.verify()

    store.copy(target, values=place)

    copy = open_copy(values=place)
    assert copy.audit.verify(before.seal) == before
    assert list(copy.audit.replay()) == list(store.audit.replay())
    for name in ("chat", "expired", "waiting", "live"):
        assert shown(copy, name) == shown(store, name)
    assert (copy.next_due(), copy.stats().spooled_bytes) == (store.next_due(), 0)
    assert copy.stats().stored_bytes == store.stats().stored_bytes
    # A copy also moves the failed stream's long message, which its writer left in the database.
    assert len(bucket.keys()) == {"none": 0, "out of": 5, "into": 6, "same": 11}[way]
    assert copy.streams.get(writer.id) == store.streams.get(writer.id)
    assert [chunk.data for chunk in copy.streams.read(writer.id)] == ["so far"]
    assert copy.messages.append("chat", "user", "hello", key="first") == made.message
    with pytest.raises(Erased):
        copy.messages.append("erased", "user", "late")
    claimed = copy.submissions.claim("worker").submission
    assert (claimed.id, copy.values.read(claimed.attachments[0])) == (queued.id, b"picture")
    copy.submissions.signal(waiting.id, "approval", "yes")
    attempt = copy.submissions.claim("worker")
    assert (attempt.step("read", never), attempt.wait_for("approval")) == (result, "yes")
    assert store.audit.verify() == before


def test_in_one_bucket_each_store_deletes_its_own_objects_and_no_others(
    store, bucket, target, open_copy, clock
):
    refs = [admit(store, name.encode(), conversation=name).attachments[0] for name in "ab"]
    originals = bucket.keys()
    store.copy(target, values=bucket.url)
    copy = open_copy(values=bucket.url)
    assert copy.conversations.erase("a").pending == ()
    copy.adopt()
    let_leases_lapse(copy, clock)
    assert originals < bucket.keys() and len(bucket.keys()) == 3
    assert store.conversations.erase("b").pending == ()
    assert (store.values.read(refs[0]), copy.values.read(refs[1])) == (b"a", b"b")
    assert len(bucket.keys()) == 2
    assert store.audit.verify().ok and copy.audit.verify().ok


@pytest.mark.postgres_only
@pytest.mark.parametrize("kind", ["file"])
def test_a_duplicate_of_a_copys_file_is_no_original_even_if_it_is_opened_first(
    store, bucket, target, open_copy, tmp_path
):
    ref = admit(store, b"picture").attachments[0]
    store.copy(target, values=bucket.url)
    with Store(shutil.copy(target, tmp_path / "staging.db"), values=bucket.url) as staging:
        assert staging.conversations.erase("chat").pending
    assert open_copy(values=bucket.url).values.read(ref) == b"picture"


@pytest.mark.parametrize("kind", ["file"])
@pytest.mark.parametrize("way", ["to a bucket", "to none", "by way of a backup"])
def test_unready_work_stays_unready_until_it_is_reconciled(
    store, bucket, other, target, open_copy, clock, tmp_path, way
):
    admit(store, b"uploaded", conversation="earlier")
    store.submissions.claim("worker").complete()
    with bucket.down():
        unready = admit(store, b"small", os.urandom(50_000))
    place = None if way == "to none" else other.url
    if way == "by way of a backup":
        store.backup(tmp_path / "backup.db")
        with Store(tmp_path / "backup.db", read_only=True, clock=clock) as backup:
            backup.copy(target, values=place)
    else:
        store.copy(target, values=place)
    copy = open_copy(values=place)
    assert (unready.state, copy.submissions.get(unready.id)) == ("unready", unready)
    assert copy.submissions.reconcile().readied == 1
    assert copy.submissions.claim("worker").submission.id == unready.id
    assert len(other.keys()) == (3 if place else 0)
    assert copy.audit.verify().ok


def test_a_copy_is_one_moment_although_objects_go_before_they_are_fetched(
    store, other, target, open_copy
):
    for name in "abc":
        chat(store, name)
    steps = []

    def interfere(stage, done, total):
        steps.append(stage)
        if stage == "values" and done == total - 2 and "gone" not in steps:
            steps.append("gone")
            for name in "abc":
                store.conversations.erase(name)
            chat(store, "later")

    with ThreadPoolExecutor(1) as pool:
        store.copy(
            target, values=other.url, progress=lambda *at: pool.submit(interfere, *at).result()
        )
    assert "log" in steps[steps.index("gone") :]
    copy = open_copy(values=other.url)
    assert (copy.audit.verify(), len(other.keys())) == (store.audit.verify(), 3)
    assert shown(copy, "later") == shown(store, "later")


@pytest.mark.parametrize("kind", ["file"])
def test_writers_carry_on_and_the_copy_is_a_prefix(store, target, open_copy):
    chat(store)
    before, end = shown(store, "chat"), head(store)
    store.copy(target, progress=lambda *_: store.messages.append("chat", "user", "meanwhile"))
    copy = open_copy()
    assert (shown(copy, "chat"), head(copy)) == (before, end)
    assert head(store) > end and store.audit.verify(copy.audit.verify().seal).ok


@pytest.mark.parametrize("kind", ["file"])
@pytest.mark.parametrize("stage", ["values", "copy's values"])
def test_a_killed_copy_leaves_no_store_and_nothing_readable(
    store, url, bucket, target, open_copy, stage
):
    secret = os.urandom(50_000)  # compression alone would leave it as it is
    ref = admit(store, secret).attachments[0]
    originals = bucket.keys()
    with python(PAUSED, url, bucket.url, target, stage, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "paused\n"
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert_absent(target)
    left, note = sorted(bucket.keys() - originals, key=lambda key: key.endswith("/unfinished"))
    assert secret[:16] not in bucket.read(left) and b"delete this folder" in bucket.read(note)
    store.copy(target, values=bucket.url)
    shutil.rmtree(bucket.root / note.partition("/")[0])
    copy = open_copy(values=bucket.url)
    assert copy.values.read(ref) == secret
    assert copy.audit.verify() == store.audit.verify()


@pytest.mark.parametrize("kind", ["file"])
@pytest.mark.parametrize("fault", ["interrupt", "lost object", "damaged chunk", "bad upload"])
def test_a_failed_copy_takes_its_objects_back(store, url, bucket, target, fault):
    chat(store)
    if fault == "lost object":
        bucket.remove(min(bucket.keys()))
    elif fault == "damaged chunk":
        sql(url, "UPDATE segments SET data = substr(data, 2)")
    originals = bucket.keys()

    def progress(stage, *_):
        if stage == "events" and fault == "interrupt":
            raise KeyboardInterrupt
        if stage == "events" and fault == "bad upload":
            for key in bucket.keys() - originals:
                bucket.write(key, b"other bytes")

    error = KeyboardInterrupt if fault == "interrupt" else ValueCorrupt
    with pytest.raises(error):
        store.copy(target, values=bucket.url, progress=progress)
    assert_absent(target)
    assert bucket.keys() == originals


@pytest.mark.parametrize("kind", ["file"])
def test_a_bucket_that_is_down_fails_the_copy(store, other, target):
    with other.down(), pytest.raises(StorageError, match="bucket"):
        store.copy(target, values=other.url)
    assert_absent(target)


@pytest.mark.postgres_only
@pytest.mark.parametrize(("kind", "into"), [("file", "postgres")])
def test_a_lost_connection_to_the_target_is_not_taken_for_the_sources(store, other, target):
    chat(store)
    with closing(Proxy(target)) as proxy, pytest.raises(StorageError, match=r"^Lost the conn"):
        store.copy(proxy.url, values=other.url, progress=lambda *_: proxy.cut_all())
    assert_absent(target)
    assert other.keys() == set()


@pytest.mark.sqlite_only
def test_a_commit_that_goes_unanswered_keeps_the_objects(
    store, other, target, open_copy, monkeypatch
):
    send = real("postgres query")

    def unanswered(session, query, *params):
        rows = send(session, query, *params)
        if query == "COMMIT" and session.writes:
            raise session._lost("no answer")
        return rows

    chat(store)
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="not known"):
        inject(patch, "postgres query", unanswered)
        store.copy(target, values=other.url)
    copy = open_copy(values=other.url)
    assert copy.audit.verify() == store.audit.verify()
    assert (copy.conversations.erase("chat").pending, other.keys()) == ((), set())


@pytest.mark.parametrize("kind", ["file"])
def test_the_target_must_be_new(store, url, other, target, open_copy):
    chat(store)
    existing = open_copy()
    for taken in (target, url):
        with pytest.raises(Conflict, match="exists already"):
            store.copy(taken, values=other.url)
    assert (head(existing), other.root.exists()) == (0, False)


@pytest.mark.postgres_only
@pytest.mark.parametrize("kind", ["file"])
def test_a_file_that_appears_meanwhile_wins(store, other, target):
    chat(store)
    with pytest.raises(Conflict):
        store.copy(target, values=other.url, progress=lambda *_: open(target, "w").close())
    assert (os.path.getsize(target), other.keys()) == (0, set())


@pytest.mark.sqlite_only
def test_a_schema_may_exist_if_it_has_no_tables(store, target, open_copy):
    chat(store)
    with raw(target) as run:
        run(f"CREATE SCHEMA {target.rpartition('=')[2]}")
        run("CREATE TABLE customers (name TEXT)")
        with pytest.raises(Conflict):
            store.copy(target)
        run("DROP TABLE customers")
    with pytest.raises(InvalidInput, match="use `copy`"):
        store.backup(target)
    with pytest.raises(InvalidInput, match="progress callback"):
        store.copy(target, progress=lambda *_: open_copy())
    store.copy(target)
    assert shown(open_copy(), "chat") == shown(store, "chat")


@pytest.mark.parametrize("kind", ["file"])
@pytest.mark.anyio
async def test_the_key_holds_and_asyncio_can_copy(open_store, url, bucket, target, open_copy):
    store, key = open_store(key=os.urandom(32)), os.urandom(32)
    chat(store)
    store.rekey(key)
    store.backup(backup := bucket.root.parent / "backup.db")
    async with AsyncStore(backup, key=key, read_only=True) as source:
        await source.copy(target)
    with pytest.raises(WrongKey):
        open_copy()
    assert shown(open_copy(key=key), "chat") == shown(store, "chat")


@pytest.mark.sqlite_only
def test_a_format_1_file_is_copied_and_left_as_it_is(target, open_copy, other, clock, tmp_path):
    old = shutil.copy(ROOT / "tests/formats/1.db", tmp_path)
    with Store(old, read_only=True, clock=clock) as source:
        source.copy(target, values=other.url)
        copy = open_copy(values=other.url)
        assert describe(copy) == describe(source)
    assert copy.audit.verify((ROOT / "tests/formats/1.seal").read_text()).ok
    assert (tmp_path / "1.db").read_bytes() == (ROOT / "tests/formats/1.db").read_bytes()


@pytest.mark.sqlite_only
@pytest.mark.parametrize("values", ["bucket"], indirect=True)
def test_format_1_objects_are_sealed_on_the_way(stopped, target, open_copy, other, clock):  # noqa: F811
    with Store(stopped.url, values=stopped.values, read_only=True, clock=clock) as source:
        source.copy(target, values=other.url)
        copy = open_copy(values=other.url)
        assert describe(copy) == describe(source)
    assert copy.audit.verify().ok and other.keys()
    assert sql(target, "SELECT count(*) FROM blobs WHERE wrapped IS NULL") == [(0,)]


@pytest.mark.sqlite_only
@pytest.mark.parametrize("place", [None, "bucket"])
def test_a_large_value_is_never_held(store, other, target, place):
    store.outputs.record("chat", os.urandom(40 * 2**20), tool="read", keep=timedelta(days=1))
    tracemalloc.start()
    try:
        store.copy(target, values=place and other.url)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 28 * 2**20  # a run of parts is 4 MiB, and may be held a few times over
