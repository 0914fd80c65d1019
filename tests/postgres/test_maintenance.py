"""Compaction and rebuilds beside other transactions, and under other roles."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbstore import StorageError, Store
from tests.erasure.keys import key_of, left
from tests.harness.faults import set_limit
from tests.servers import Postgres, eventually
from tests.support import raw, sql

pytestmark = pytest.mark.postgres_only
QUEUED = "SELECT 1 FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND NOT granted"
OLDER = {
    "writer": ["BEGIN", "SELECT pg_current_xact_id()"],
    "snapshot": ["BEGIN ISOLATION LEVEL REPEATABLE READ", "SELECT 1"],
}
jobs = pytest.mark.parametrize(
    "job", [Store.compact, lambda store: store.audit.rebuild()], ids=["compact", "rebuild"]
)


@pytest.fixture
def impatient(monkeypatch):
    set_limit(monkeypatch, "postgres older wait", 0.2)
    set_limit(monkeypatch, "postgres reader wait", 0.2)


@pytest.fixture(autouse=True)
def erase_waits_less(monkeypatch):
    set_limit(monkeypatch, "postgres scrub wait", 0.5)


@contextlib.contextmanager
def transaction(url, *statements):
    """Gives the process id of a session that is idle after these statements."""
    with raw(url) as run:
        for statement in statements:
            run(statement)
        yield run("SELECT pg_backend_pid()")[0][0]


def fingerprint(store, url):
    """Writes a value. An erasure deletes the rows with its fingerprint, and compact drops them."""
    store.outputs.record("chat", b"7 Tide Lane", tool="read")
    return sql(url, "SELECT fingerprint FROM blobs")[0][0]


def files(url):
    query = """
        SELECT relname, relfilenode FROM pg_class
        WHERE relnamespace = current_schema()::regnamespace AND relkind = 'r'
    """
    return set(sql(url, query))


@jobs
@pytest.mark.parametrize("table", ["format", "timeline"])
def test_the_store_works_while_a_job_waits_for_an_idle_reader(store, url, job, table):
    store.messages.append("chat", "user", "one")
    reads = [f"SELECT * FROM {table}", "SELECT * FROM conversations"]
    with ThreadPoolExecutor() as pool:
        with transaction(url, "BEGIN", *reads):
            waiting = pool.submit(job, store)
            eventually(lambda: sql(url, QUEUED))
            pool.submit(store.messages.append, "chat", "user", "two").result(30)
            assert len(pool.submit(store.conversations.timeline, "chat").result(30)) == 2
            assert not waiting.done()
        waiting.result(30)
    assert store.audit.verify().problems == ()


@jobs
def test_a_job_gives_up_on_an_idle_reader_and_names_it(store, url, job, impatient):
    store.messages.append("chat", "user", "hello")
    with (
        transaction(url, "BEGIN", "SELECT * FROM timeline") as pid,
        pytest.raises(StorageError, match=rf"using the tables \(server process {pid}\)"),
    ):
        job(store)
    assert store.audit.verify().problems == ()


@pytest.mark.parametrize("older", OLDER)
def test_compact_fails_while_an_older_transaction_keeps_erased_rows(store, url, older, monkeypatch):
    trace = fingerprint(store, url)
    with transaction(url, *OLDER[older]) as pid, monkeypatch.context() as patch:
        set_limit(patch, "postgres older wait", 0.2)
        store.conversations.erase("chat")
        with pytest.raises(StorageError, match=rf"older transaction \(server process .*{pid}"):
            store.compact()
        assert left(url, trace)
    store.compact()
    assert not left(url, trace)


def test_compact_fails_while_a_standby_needs_erased_rows(own_server, impatient):
    url = own_server.new_url()
    with Store(url) as store, contextlib.closing(Postgres(standby_of=own_server)) as copy:
        store.messages.append("chat", "user", "7 Tide Lane")
        standby = url.replace(f":{own_server.port}/", f":{copy.port}/")
        with transaction(standby, *OLDER["snapshot"]):
            sql(standby, "ALTER SYSTEM SET hot_standby_feedback = on")
            sql(standby, "SELECT pg_reload_conf()")
            eventually(
                lambda: sql(url, "SELECT 1 FROM pg_stat_replication WHERE age(backend_xmin) < 1000")
            )
            store.conversations.erase("chat")
            with pytest.raises(StorageError, match="older transaction"):
                store.compact()


def test_compact_waits_for_an_older_transaction_that_ends(store, url):
    trace = fingerprint(store, url)
    with ThreadPoolExecutor() as pool:
        with transaction(url, *OLDER["writer"]):
            store.conversations.erase("chat")
            before, compacting = files(url), pool.submit(store.compact)
            eventually(lambda: files(url) != before)
        compacting.result(30)
    assert not left(url, trace)


def test_compact_leaves_alone_a_table_that_the_host_added_to_the_schema(store, url):
    trace = fingerprint(store, url)
    sql(url, "CREATE TABLE tool_usage AS SELECT 'grep' AS tool")
    store.conversations.erase("chat")
    store.compact()
    assert not left(url, trace)
    assert sql(url, "SELECT tool FROM tool_usage") == [("grep",)]


def test_compact_fails_for_a_role_that_does_not_own_the_tables(store, as_writer):
    store.messages.append("chat", "user", "hello")
    with Store(as_writer) as writer:
        writer.conversations.erase("chat")
        with pytest.raises(StorageError, match="role that owns"):
            writer.compact()
        writer.messages.append("other", "user", "hello")


def test_an_erasure_rewrites_the_table_of_keys_alone(store, url):
    fingerprint(store, url)
    before = files(url)
    assert store.conversations.erase("chat").pending == ()
    assert {table for table, _ in files(url) - before} == {"secrets"}


@pytest.mark.parametrize("older", [*OLDER, "lock"])
def test_an_erasure_is_pending_behind_an_older_transaction(store, open_store, url, older):
    fingerprint(store, url)
    key, before = key_of(store, url, "chat"), files(url)
    with transaction(url, *OLDER.get(older, ["BEGIN", "LOCK secrets IN ACCESS SHARE MODE"])) as pid:
        (reason,) = store.conversations.erase("chat").pending
        assert "Destroyed keys remain" in reason
        assert str(pid) in reason
        assert not store.tick().more
        open_store().messages.append("other", "user", "hello")
        assert (left(url, key), files(url)) == (1, before)
        assert store.next_due()
    store.tick()
    assert (left(url, key), store.next_due()) == (0, None)


def test_the_owners_tick_finishes_the_erasure_of_another_role(store, url, as_writer):
    fingerprint(store, url)
    key = key_of(store, url, "chat")
    with Store(as_writer, scheduler=False) as writer:
        (reason,) = writer.conversations.erase("chat").pending
        assert "role that owns" in reason
        assert not writer.tick().more
        writer.messages.append("other", "user", "hello")
        assert left(url, key) == 1
        store.tick()
        assert (left(url, key), writer.next_due()) == (0, None)


def test_a_rekey_that_leaves_old_rows_says_that_the_new_key_holds(store, open_store, url):
    fingerprint(store, url)
    old = key_of(store, url, "chat")
    with transaction(url, *OLDER["snapshot"]), pytest.raises(StorageError, match="was changed"):
        store.rekey(b"k" * 32)
    assert open_store(key=b"k" * 32).conversations.get("chat")
    assert left(url, old) == 0


@pytest.mark.parametrize("read_only", [False, True])
def test_a_missing_usage_right_is_named(store, as_role, read_only):
    with pytest.raises(StorageError, match=r"permission denied for schema .*USAGE"):
        Store(as_role, read_only=read_only)


@pytest.mark.parametrize("operation", ["rebuild", "copy"])
def test_making_the_views_anew_writes_each_row_once(store, url, postgres, operation):
    """The server keeps a row's versions until the commit, and walks them all at each update."""
    with store.batch():
        for number in range(300):
            store.submissions.admit(f"chat {number % 100}", "go")
    if operation == "copy":
        store.copy(url := postgres.new_url())
    else:
        store.audit.rebuild()
    store.close()
    written = (
        "SELECT sum(n_tup_ins), sum(n_tup_upd) FROM pg_stat_user_tables WHERE schemaname ="
        " current_schema() AND relname IN ('conversations', 'totals', 'submissions')"
    )
    eventually(lambda: sql(url, written)[0][0] >= 401)
    assert sql(url, written)[0][1] == 0
