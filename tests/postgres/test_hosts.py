"""Many hosts on one database."""

import contextlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from ebbstore import NotFound, Store, UnsupportedFormat
from tests.harness.faults import inject, set_limit
from tests.support import START, python, sql

pytestmark = pytest.mark.postgres_only
CLAIMER = """
    import sys
    from ebbstore import Store

    with Store(sys.argv[1], scheduler=False) as store:
        attempt = store.submissions.claim("same name")
        print(attempt.submission.id, flush=True)
        input()
        attempt.complete()
        while attempt := store.submissions.claim("same name"):
            print(attempt.submission.id)
            attempt.complete()
"""


def test_many_hosts_create_the_schema_at_once(url, open_store):
    together = threading.Barrier(12)

    def host(n):
        together.wait()
        with Store(url, scheduler=False) as store:
            store.messages.append("chat", "user", f"host {n}")

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(host, range(12)))
    store = open_store()
    assert len(store.conversations.timeline("chat")) == 12
    assert store.audit.verify().problems == ()


def test_processes_claim_each_submission_once(store, url):
    with store.batch():
        ids = [store.submissions.admit(f"chat {n % 20}", "work").id for n in range(120)]
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(python(CLAIMER, url, stdin=subprocess.PIPE)) for _ in range(4)]
        claimed = [host.stdout.readline().strip() for host in hosts]
        for host in hosts:
            print(file=host.stdin, flush=True)
        claimed += [id for host in hosts for id in host.stdout.read().split()]
    assert sorted(claimed) == sorted(ids)


def test_tables_live_in_their_own_schema(postgres, url):
    sql(url, "CREATE DATABASE app")
    app = postgres.url.removesuffix("postgres") + "app"
    try:
        sql(f"{app}?schema=public", "CREATE TABLE events (note TEXT)")
        with Store(app) as store, Store(f"{app}?schema=second") as second:
            store.messages.append("chat", "user", "hello")
            assert second.conversations.list() == []
        found = sql(f"{app}?schema=public", "SELECT * FROM pg_tables WHERE tablename = 'events'")
        assert {row[0] for row in found} == {"public", "ebbstore", "second"}
        with pytest.raises(UnsupportedFormat, match="not an ebbstore schema"):
            Store(f"{app}?schema=public")
    finally:
        sql(url, "DROP DATABASE app WITH (FORCE)")


def test_a_reader_creates_no_schema(open_store, url):
    with pytest.raises(NotFound):
        open_store(read_only=True)
    assert sql(url, "SELECT current_schema()") == [(None,)]


def test_owning_the_schema_is_all_that_a_writer_needs_and_select_all_a_reader_does(url):
    schema = url.rpartition("=")[2]
    owner, reader = f"{schema}_owner", f"{schema}_reader"
    for role in (owner, reader):
        sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'dummy-secret'")
    sql(url, f"CREATE SCHEMA {schema} AUTHORIZATION {owner}")
    sql(url, f"GRANT USAGE ON SCHEMA {schema} TO {reader}")
    sql(url, f"ALTER DEFAULT PRIVILEGES FOR ROLE {owner} GRANT SELECT ON TABLES TO {reader}")
    with Store(url.replace("//ebb:", f"//{owner}:")) as store:
        store.messages.append("chat", "user", "hello")
        store.audit.rebuild()
        store.compact()
    with Store(url.replace("//ebb:", f"//{reader}:"), read_only=True) as store:
        assert (store.audit.verify().ok, store.stats().events) == (True, 1)


def test_leases_go_by_the_servers_clock_and_not_the_hosts(open_store, url, monkeypatch):
    class Ahead(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=1)

    for step in ("host's clock", "postgres host's clock"):
        inject(monkeypatch, step, Ahead)
    store, lease = open_store(clock=None), timedelta(minutes=10)
    store.submissions.admit("chat", "work")
    [(before,)] = sql(url, "SELECT clock_timestamp()")
    attempt = store.submissions.claim("w", lease=lease)
    assert before + lease <= attempt.submission.lease_until <= datetime.now(UTC) + lease
    assert store.submissions.expired() == []
    assert store.submissions.reconcile().requeued == 0


def test_a_host_that_only_reads_follows_the_servers_clock(open_store, monkeypatch):
    store = open_store(clock=None)
    store.submissions.admit("chat", "work")
    store.submissions.claim("w", lease=timedelta(minutes=10))
    reader = open_store(clock=None, read_only=True)
    later = "SELECT (extract(epoch FROM now() + interval '1 hour') * 1000000)::bigint"
    inject(monkeypatch, "postgres clock query", later)
    set_limit(monkeypatch, "postgres clock life", 0)
    reader.submissions.running()
    assert len(reader.submissions.expired()) == 1


def test_a_given_clock_overrides_the_servers(store):
    store.submissions.admit("chat", "work")
    assert store.submissions.claim("w").submission.lease_until == START + timedelta(seconds=30)


def test_an_erased_key_stays_in_no_row_and_no_statistics(store, url):
    for n in range(3):
        store.messages.append("secret-chat", "user", f"secret {n}")
        store.outputs.record("secret-chat", b"secret %d" % n, tool="t")
        with store.streams.start("secret-chat") as writer:
            writer.append(f"secret {n}")
    keys = sql(url, "SELECT wrapped FROM secrets WHERE token > 0 UNION SELECT wrapped FROM blobs")
    tables = sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")

    def traces():
        samples = "(SELECT histogram_bounds, most_common_vals FROM pg_stats"
        places = [*(name for (name,) in tables), f"{samples} WHERE schemaname = current_schema())"]
        rows = [text for place in places for (text,) in sql(url, f"SELECT t::text FROM {place} t")]
        return [text for text in rows if any(key.hex() in text for (key,) in keys)]

    sql(url, f"ANALYZE {', '.join(name for (name,) in tables)}")
    assert traces()
    store.conversations.erase("secret-chat")
    assert traces() == []


def test_a_dump_of_the_schema_restores_the_store(postgres, open_store, url):
    store, schema = open_store(), url.rpartition("=")[2]
    output = store.outputs.record("chat", b"bytes", tool="t")
    seal = store.audit.verify().seal
    store.close()

    def run(program, *args, **options):
        command = [postgres.programs() / program, "-d", postgres.url, *args]
        return subprocess.run(command, check=True, capture_output=True, **options).stdout

    dump = run("pg_dump", f"--schema={schema}", "-Fc")
    sql(url, f"DROP SCHEMA {schema} CASCADE")
    run("pg_restore", input=dump)
    restored = open_store()
    assert restored.values.read(output.ref) == b"bytes"
    restored.messages.append("chat", "user", "hello")
    assert restored.audit.verify(seal).problems == ()
