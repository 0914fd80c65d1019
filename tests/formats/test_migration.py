"""Stores that release 0.1.0 wrote are migrated whole."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
from eventsourcing.persistence import Tracking
from eventsourcing.popo import POPOTrackingRecorder
from eventsourcing.projection import Projection

from ebbstore import (
    Erased,
    InvalidInput,
    StorageError,
    Store,
    StoreCorrupt,
    ValueCorrupt,
    ValueExpired,
    WrongKey,
)
from ebbstore.infrastructure.blobs.bucket import interface
from tests.erasure.search import contents
from tests.formats import scene
from tests.formats.conftest import Old, OldError
from tests.servers import eventually
from tests.support import ROOT, drain, is_postgres, python, raw, sql

MIB = 2**20
with_bucket = pytest.mark.parametrize("values", ["bucket"], indirect=True)
without_bucket = pytest.mark.parametrize("values", ["no bucket"], indirect=True)


def format_of(url):
    query = "SELECT version FROM format" if is_postgres(url) else "PRAGMA user_version"
    return sql(url, query)[0][0]


def require_whole(store, old):
    assert scene.within(scene.describe(store), old.description) == old.description
    assert store.audit.verify(old.description["seal"]).problems == ()


def adopted(store, **options):
    store.adopt(**options)
    return store


def require_format_1(old):
    assert format_of(old.url) == 1
    old.open()
    assert old.describe() == old.description
    old.close()


@pytest.fixture
def plain(running, tmp_path, request):
    """Gives the kinds of text that are in the clear, in the files of the tables and the bucket."""

    def table_files():
        sql(running.url, "CHECKPOINT")
        ((oid,),) = sql(running.url, "SELECT oid FROM pg_database WHERE datname = 'postgres'")
        folder = request.getfixturevalue("postgres").folder / "data/base" / str(oid)
        first = sql(running.url, "SELECT to_regnamespace(current_schema())::oid")[0][0]
        # Files are numbered in the order of their making, so this takes in dropped tables too.
        numbered = [path for path in folder.iterdir() if path.name.isdigit()]
        return b"".join(path.read_bytes() for path in numbered if int(path.name) > first)

    def plain():
        data = contents(tmp_path) if any(map(Path.is_file, tmp_path.rglob("*"))) else b""
        found = running.secrets.found_in(data + table_files() if is_postgres(running.url) else data)
        return {kind.removesuffix(", compressed") for kind in found}

    return plain


@contextmanager
def bucket_down(tmp_path):
    (tmp_path / "bucket").rename(tmp_path / "away")
    yield
    (tmp_path / "away").rename(tmp_path / "bucket")


def test_all_that_was_stored_holds_and_none_of_it_stays_in_the_clear(
    stopped, open_store, values, plain
):
    assert plain() >= {"name", "message", "key", "meta", "output", "attachment", "held"}
    steps = []
    store = open_store(values=values, progress=lambda *step: steps.append(step))
    store.adopt(progress=lambda *step: steps.append(step))
    assert plain() == set()
    require_whole(store, stopped)
    last = {stage: (done, total) for stage, done, total in steps}
    assert list(last) == ["log", "events", "values", "chunks", *(["objects"] if values else [])]
    assert last["log"] == (store.stats().events,) * 2
    assert all(done and total in (0, done) for done, total in last.values())
    drain(store)
    store.audit.rebuild()
    require_whole(store, stopped)
    open_store(values=values, progress=pytest.fail)


@pytest.mark.sqlite_only
@without_bucket
def test_a_kill_just_after_the_commit_leaves_nothing_in_the_clear(running, open_store, url, plain):
    code = """
        import os, signal, sys, ebbstore
        from ebbstore.infrastructure.database.sqlite.session import Session
        def run(self, statement, *params, run=Session.run):
            result = run(self, statement, *params)
            if statement == "COMMIT" and self.pragma("user_version") > 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return result
        Session.run = run
        ebbstore.Store(sys.argv[1])
    """
    sql(url, "PRAGMA wal_checkpoint(TRUNCATE)")
    with python(code, url) as child:
        assert child.wait() == -signal.SIGKILL
    assert format_of(url) == 3 and "message" in plain()
    require_whole(open_store(), running)
    assert plain() == set()


def test_work_goes_on_from_where_it_was(running, open_store, values, clock):
    store, texts = adopted(open_store(values=values)), running.texts
    (first,) = store.conversations.timeline(texts["name"])
    again = store.messages.append(texts["name"], "user", texts["message"], key=texts["key"])
    assert again.id == first.id
    for name in ("secret", "never used"):
        with pytest.raises(Erased):
            store.messages.append(name, "user", "back again")
    require_whole(store, running)  # with its stream still live
    assert store.submissions.claim("another") is None
    clock.advance(minutes=6)
    store.submissions.reconcile()
    clock.advance(minutes=10)
    attempt = store.submissions.claim("another")
    assert (attempt.submission.message.preview, attempt.submission.attempts) == ("go", 2)
    attempt.complete()
    clock.advance(hours=1)
    drain(store)
    entries = store.conversations.timeline("work", full=True)
    assert [entry.value for entry in entries if entry.kind == "stream"] == [texts["live chunk"]]
    clock.advance(days=8)
    drain(store)
    expiring, pinned = (store.conversations.timeline(name)[2].ref for name in ("chat", "copy"))
    with pytest.raises(ValueExpired):
        store.values.read(expiring)
    assert store.values.read(pinned) == texts["output"]
    store.conversations.erase("chat")
    assert store.audit.verify(running.description["seal"]).problems == ()


@without_bucket
def test_a_read_model_goes_on_from_its_position(running, open_store):
    position = running.run("""
        from eventsourcing.popo import POPOTrackingRecorder
        from eventsourcing.projection import Projection
        class Following(Projection):
            def process_event(self, event, tracking):
                self.view.insert_tracking(tracking)
        with store.project(Following(view := POPOTrackingRecorder())) as run:
            run.wait()
        result = view.max_tracking_id("ebbstore")
        store.messages.append("chat", "late", "in format 1")
    """)

    class Roles(Projection):
        def process_event(self, event, tracking):
            seen.append((tracking.notification_id, event.role))
            self.view.insert_tracking(tracking)

    store, view, seen = open_store(), POPOTrackingRecorder(), []
    view.insert_tracking(Tracking("ebbstore", position))
    store.messages.append("chat", "new", "in format 2")
    with store.project(Roles(view)) as run:
        run.wait()
    assert seen == [(position + 1, "late"), (position + 2, "new")]


def test_a_kill_at_each_step_leaves_a_store_that_opens(stopped, open_store, url, values, plain):
    code = """
        import json, os, signal, sys, ebbstore
        from datetime import datetime
        def migrate(url, values, now, passed):
            def progress(*step):
                if list(step) not in passed:
                    os.write(1, f"{json.dumps(step)}\\n".encode())
                    os.kill(os.getpid(), signal.SIGKILL)
            clock = lambda: datetime.fromisoformat(now)
            options = dict(values=values, clock=clock, scheduler=False, progress=progress)
            ebbstore.Store(url, **options).adopt(progress=progress)
            os._exit(0)
        for line in sys.stdin:
            os.fork() or migrate(*json.loads(line))
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    """
    passed, now = [], stopped.run("result = clock().isoformat()")
    with python(code, stdin=subprocess.PIPE) as child:
        while True:
            print(json.dumps([url, values, now, passed]), file=child.stdin, flush=True)
            if not (step := json.loads(child.stdout.readline())):
                break
            assert int(child.stdout.readline()) == -signal.SIGKILL
            passed.append(step)
            if step[0] != "objects":
                require_format_1(stopped)
    assert len({stage for stage, *_ in passed}) == (5 if values else 4)
    require_whole(open_store(values=values), stopped)
    assert plain() == set()


@pytest.mark.sqlite_only
def test_a_full_disk_at_any_point_leaves_a_store_that_opens(stopped, open_store, url, values):
    code = """
        import resource, sys, ebbstore
        from datetime import datetime
        url, values, now = sys.argv[1:]
        for room in sys.stdin:
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(room), -1))
            try:
                clock = lambda: datetime.fromisoformat(now)
                ebbstore.Store(url, values=values or None, clock=clock, scheduler=False).close()
                print("opened", flush=True)
            except ebbstore.StorageError as error:
                print(error, flush=True)
    """
    size, now = os.path.getsize(url), stopped.run("result = clock().isoformat()")
    with python(code, url, values or "", now, stdin=subprocess.PIPE) as child:
        for room in range(size // 2, 10 * size, size // 4):
            print(room, file=child.stdin, flush=True)
            if (answer := child.stdout.readline()) == "opened\n":
                break
            assert "disk is full" in answer
            require_format_1(stopped)
    assert answer == "opened\n" and room > size // 2
    require_whole(open_store(values=values), stopped)


@pytest.mark.postgres_only
@without_bucket
def test_a_server_that_runs_out_of_disk_keeps_format_1(stopped, open_store, url):
    """The server's own error for it, as the old tables are dropped."""
    sql(
        url,
        "CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN"
        " IF EXISTS (SELECT 1 FROM pg_event_trigger_dropped_objects()"
        " WHERE object_name = 'old_parts') THEN RAISE disk_full; END IF; END $$",
    )
    sql(url, "CREATE EVENT TRIGGER full_disk ON sql_drop EXECUTE FUNCTION refuse()")
    try:
        with pytest.raises(StorageError, match="disk_full"):
            open_store()
    finally:
        sql(url, "DROP FUNCTION refuse CASCADE")
    require_format_1(stopped)
    require_whole(open_store(), stopped)


@with_bucket
@pytest.mark.parametrize("scheduler", [False, True], ids=["tick", "scheduler"])
def test_objects_are_sealed_when_a_bucket_that_was_down_returns(
    stopped, open_store, values, tmp_path, plain, scheduler, monkeypatch
):
    monkeypatch.setattr(interface, "RETRY_SECONDS", 0)
    with open_store(values=values):
        pass
    sql(stopped.url, "DELETE FROM settings WHERE name = 'place'")  # as if adopted, and then killed
    with bucket_down(tmp_path):
        store = open_store(values=values, scheduler=scheduler)
        store.messages.append("chat", "user", "meanwhile")
        with pytest.raises(StorageError):
            store.rekey(os.urandom(32))
        assert "output" in plain()
    if not scheduler:
        drain(store)
    unsealed = "SELECT 1 FROM settings WHERE name = 'has_unsealed_objects' AND value <> ''"
    eventually(lambda: not sql(stopped.url, unsealed), what="the sealing")
    assert plain() == set()
    assert store.values.read(store.conversations.timeline("chat")[2].ref) == stopped.texts["output"]
    assert store.audit.verify(stopped.description["seal"]).problems == ()


WRITES = {
    "event": "store.messages.append('chat', 'user', 'lost')",
    "renewal": "clock.advance(minutes=1); attempt.renew()",
    "chunk": "writer.append('lost'); writer.flush()",
    "large value": "store.outputs.record('chat', os.urandom(6 * 2**20), tool='cat')",
    "erase": "store.conversations.erase('chat')",
    "rebuild": "store.audit.rebuild()",
    "tick": "clock.advance(days=30); store.tick()",
    "chunk left at closing": "store.close()",
}


def test_each_write_of_a_process_that_still_runs_fails(running, open_store, values):
    store = open_store(values=values)
    for kind, write in WRITES.items():
        with pytest.raises(OldError, match=r"^(StorageError|StoreCorrupt)"):
            running.run(write)
            pytest.fail(f"the {kind} was written")
    require_whole(store, running)


@with_bucket
def test_an_upload_of_a_process_that_still_runs_fails(
    running, open_store, values, tmp_path, clock, plain
):
    with bucket_down(tmp_path):
        spooled = running.secrets.text("spooled", 40_000)
        ref = running.run("result = store.outputs.record('late', v, tool='cat').ref.id", v=spooled)
    store = adopted(open_store(values=values))
    ((blob,),) = sql(running.url, "SELECT id FROM blobs WHERE state = 'spooled'")
    upload = "from ebbstore.infrastructure import shed; shed.upload(store._inner._engine, blob)"
    with pytest.raises(OldError, match=r"^(StorageError|StoreCorrupt)"):
        running.run(upload, blob=blob)
    clock.advance(minutes=16)
    drain(store)
    assert set(sql(running.url, "SELECT state FROM blobs")) == {("uploaded",), ("kept",)}
    assert (store.values.read(ref), plain()) == (spooled, set())


@without_bucket
def test_a_process_that_still_runs_cannot_call_an_erasure_finished(running, open_store, url):
    open_store().close()
    sql(url, "INSERT INTO scrubs VALUES (1)")
    with pytest.raises(OldError, match=r"^(StorageError|StoreCorrupt)"):
        running.run("store.tick()")
    assert sql(url, "SELECT * FROM scrubs") == [(1,)]


def test_two_processes_migrate_at_once(stopped, open_store, url, values, plain):
    code = """
        import sys, time, ebbstore
        from datetime import datetime
        url, values, now = sys.argv[1:]
        print(flush=True), input()
        def progress(stage, *_):
            print(stage), time.sleep(0.05)
        clock = lambda: datetime.fromisoformat(now)
        with ebbstore.Store(url, values=values or None, clock=clock, progress=progress) as store:
            store.adopt()
    """
    arguments = url, values or "", stopped.run("result = clock().isoformat()")
    children = [python(code, *arguments, stdin=subprocess.PIPE) for _ in range(2)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    migrated = ["log" in child.communicate()[0].split() for child in children]
    assert (sorted(migrated), [child.returncode for child in children]) == ([False, True], [0, 0])
    require_whole(open_store(values=values), stopped)
    assert plain() == set()


@pytest.mark.sqlite_only
def test_a_file_is_read_untouched_until_another_migrates_it(
    stopped, open_store, url, values, clock, tmp_path_factory
):
    before, backup = Path(url).read_bytes(), tmp_path_factory.mktemp("backup") / "backup.db"
    with open_store(values=values, read_only=True) as reader:
        require_whole(reader, stopped)
        reader.backup(backup)
    assert Path(url).read_bytes() == before
    assert not stopped.secrets.found_in(backup.read_bytes())
    with Store(backup, clock=clock, scheduler=False) as restored:
        require_whole(restored, stopped)

    reader = open_store(values=values, read_only=True)
    stopped.open()
    stopped.run("store.messages.append('late', 'user', 'in format 1')")
    eventually(lambda: reader.conversations.timeline("late"))
    open_store(values=values).messages.append("late", "user", "in format 2")
    assert [e.value for e in reader.conversations.timeline("late")] == [
        "in format 1",
        "in format 2",
    ]
    assert reader.audit.verify(stopped.description["seal"]).problems == ()


@without_bucket
def test_an_opening_that_is_refused_changes_nothing(stopped, open_store, url, tmp_path):
    def files():
        return {
            path.name: path.read_bytes() for path in tmp_path.iterdir() if path.stat().st_size > 1
        }

    before = files()
    with pytest.raises(WrongKey, match="has no key"):
        open_store(key=os.urandom(32))
    with pytest.raises(InvalidInput, match="without `values`"):
        open_store(values=(tmp_path / "bucket").as_uri())
    assert files() == before
    require_format_1(stopped)


@without_bucket
@pytest.mark.parametrize("damage", ["content = digest", "version = 9", "blank = 1", "token = 2"])
def test_a_damaged_log_is_not_sealed_as_if_it_were_sound(stopped, open_store, url, damage):
    sql(url, f"UPDATE events SET {damage} WHERE position = 4")
    with pytest.raises(StoreCorrupt):
        open_store()
    assert format_of(url) == 1


def test_memory_does_not_grow_with_the_store(old_process, open_store, url, values):
    with closing(Old(old_process, url, values)) as old:
        old.open()
        old.run("store.outputs.record('chat', os.urandom(48 * 2**20), tool='cat')")
    tracemalloc.start()
    try:
        store = adopted(open_store(values=values))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 36 * MIB
    assert store.audit.verify().problems == ()


@without_bucket
def test_a_long_log_is_migrated_in_steps(old_process, open_store, url, values):
    with closing(Old(old_process, url, values)) as old:
        old.open()
        seal = old.run("""
            for start in range(0, 1200, 200):
                with store.batch():
                    for number in range(start, start + 200):
                        store.messages.append(f"chat {number % 7}", "user", "hello")
            store.conversations.erase("chat 3")
            result = store.audit.verify().seal
        """)
    steps = []
    store = open_store(progress=lambda *step: steps.append(step))
    assert [step[1:] for step in steps if step[0] == "log"] == [(1040, 1201), (1201, 1201)]
    assert store.audit.verify(seal).problems == ()


@with_bucket
def test_the_command_migrates(stopped, open_store, url, values):
    command = [sys.executable, "-m", "ebbstore", "migrate", url, "--values", values, "--json"]
    printed = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert (format_of(url), printed["events"]) == (
        3,
        int(stopped.description["seal"].split(":")[0]),
    )
    require_whole(open_store(values=values), stopped)


@pytest.mark.postgres_only
@without_bucket
def test_published_stores_migrate_and_new_ones_work(stopped, open_store, url, postgres, clock):
    sql(url, "CREATE PUBLICATION everything FOR ALL TABLES")
    try:
        with Store(postgres.new_url(), clock=clock, scheduler=False) as new:
            for store in (open_store(), new):
                for number in range(40):
                    store.outputs.record("more", os.urandom(number * 200), tool="cat")
                with store.streams.start("more") as writer:
                    writer.append("text")
                clock.advance(days=8)
                drain(store)
                store.conversations.erase("more")
                store.rekey(os.urandom(32))
                assert store.audit.verify().problems == ()
    finally:
        sql(url, "DROP PUBLICATION everything")


def old_store_of_a_plain_role(old_process, url, values):
    """Create an old store as a role that is no superuser, and return that role's URL."""
    role = f"app_{os.urandom(4).hex()}"
    sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'dummy-secret'")
    sql(url, f"CREATE SCHEMA {url.partition('schema=')[2]} AUTHORIZATION {role}")
    own_url = url.replace("//ebb:", f"//{role}:")
    with closing(Old(old_process, own_url, values)) as old:
        old.open()
    return own_url


@pytest.mark.postgres_only
@without_bucket
def test_an_administrators_migration_leaves_the_tables_to_their_owner(
    old_process, open_store, url, values
):
    own_url = old_store_of_a_plain_role(old_process, url, values)
    open_store().close()
    with Store(own_url) as store:
        store.messages.append("chat", "user", "hello")
        assert store.audit.verify().problems == ()


@without_bucket
@pytest.mark.parametrize("key", ["NULL", "fingerprint"], ids=["lost", "damaged"])
def test_a_sealed_part_never_passes_for_a_plain_one(old_process, open_store, url, values, key):
    """Format 1 kept a part that compressed by 16 bytes, so sealed it has its plain length."""
    with closing(Old(old_process, url, values)) as old:
        old.open()
        ref = old.run("""
            import random
            from ebbstore.infrastructure import parts
            noise = random.Random(0).randbytes(200)
            tries = (bytes(zeros) + noise[zeros:] for zeros in range(200))
            part = next(raw for raw in tries if len(parts.pack("0", 0, raw).data) == 200 - 16)
            result = store.outputs.record("chat", bytes(2**18) + part, tool="read").ref.id
        """)
    store = open_store()

    def last_part():
        with store.values.open(ref) as file:
            file.seek(2**18)
            return file.read(8)

    assert last_part() == bytes(8)
    sql(url, f"UPDATE blobs SET wrapped = {key}")
    with pytest.raises(ValueCorrupt):
        last_part()


@pytest.mark.sqlite_only
@with_bucket
@pytest.mark.parametrize("live", ["still in format 1", "migrated first"])
def test_a_rehearsal_on_a_copy_deletes_nothing(
    stopped, open_store, url, values, clock, tmp_path, plain, live, caplog
):
    def objects():
        return {path for path in (tmp_path / "bucket").rglob("*") if path.is_file()}

    rehearsal = Path(shutil.copy(url, tmp_path / "rehearsal.db"))
    if live == "migrated first":
        adopted(open_store(values=values))
    before, later = objects(), clock() + timedelta(days=365)
    with Store(rehearsal, values=values, clock=lambda: later, scheduler=False) as copy:
        assert "Older releases will not be able to open it" in caplog.text
        assert "ebbstore adopt" in caplog.text
        copy.outputs.record("more", os.urandom(40_000), tool="cat")
        assert "ebbstore adopt" in copy.conversations.erase("more").pending[0]
        drain(copy)
        assert copy.stats().pending_bytes > 10_000
    assert objects() >= before
    for stray in objects() - before:
        stray.unlink() if stray.name != "marker" else None
    if live == "still in format 1":
        require_format_1(stopped)
    require_whole(adopted(open_store(values=values)), stopped)


@pytest.mark.postgres_only
@without_bucket
def test_the_salt_leaves_the_servers_statistics(stopped, open_store, url):
    def statistics():
        sql(url, "CHECKPOINT")
        return sql(url, "SELECT pg_read_binary_file(pg_relation_filepath('pg_statistic'))")[0][0]

    sql(url, "ANALYZE settings")
    ((salt,),) = sql(url, "SELECT value FROM settings WHERE name = 'salt'")
    assert salt.encode() in statistics()
    with raw(url) as reader:  # it keeps the deleted statistics, but none of the store's tables
        reader("BEGIN ISOLATION LEVEL REPEATABLE READ")
        reader("SELECT 1")
        store = open_store()
        assert salt.encode() in statistics()
    store.rekey(os.urandom(32))
    assert salt.encode() not in statistics()


@pytest.mark.postgres_only
@without_bucket
def test_a_role_that_cannot_purge_the_statistics_is_told_who_can(old_process, url, values):
    own_url = old_store_of_a_plain_role(old_process, url, values)
    sql(url, "ANALYZE settings")
    with Store(own_url) as store:
        with pytest.raises(StorageError, match=r"key was changed.*VACUUM FULL pg_statistic"):
            store.rekey(os.urandom(32))
        with pytest.raises(StorageError, match="VACUUM FULL pg_statistic"):
            store.compact()
        sql(url, "VACUUM FULL pg_statistic")
        store.compact()
