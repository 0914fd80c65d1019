"""Publications, a role's timeouts, and a client with no POSIX calls."""

import contextlib
import os
import time
from datetime import timedelta

import pytest

from ebbstore import Store
from tests.conftest import require
from tests.servers import PgBouncer, Postgres
from tests.support import drain, noise, output_of, sql

pytestmark = pytest.mark.postgres_only


@pytest.fixture
def publish(url):
    yield lambda: sql(url, "CREATE PUBLICATION everything FOR ALL TABLES")
    sql(url, "DROP PUBLICATION IF EXISTS everything")


@pytest.fixture(scope="module")
def new_server():
    programs = os.environ.get("EBBSTORE_NEW_POSTGRES")
    require(programs, "EBBSTORE_NEW_POSTGRES, the bin folder of PostgreSQL 17 or later")
    with contextlib.closing(Postgres(programs)) as server:
        yield server


def fill(store):
    for chat in ("erased", "expired"):
        store.outputs.record(chat, noise(100_000), tool="t", keep=timedelta(minutes=1))
        with store.streams.start(chat) as writer:
            writer.append("text")


def empty(store, clock, url):
    store.conversations.erase("erased")
    clock.advance(days=400)
    assert drain(store) == (1, 1)
    assert sql(url, "SELECT 1 FROM parts UNION SELECT 1 FROM segments") == []


def test_a_store_is_made_and_emptied_under_a_publication(open_store, clock, url, publish):
    publish()
    fill(store := open_store())
    empty(store, clock, url)
    store.audit.rebuild()
    store.compact()
    assert store.audit.verify().problems == ()


def outlast_timeouts(url, settings, folder):
    """Each job pauses in its transaction for longer than they allow."""
    schema = url.rpartition("=")[2]
    sql(url, f"CREATE ROLE {schema} LOGIN SUPERUSER PASSWORD '{Postgres.PASSWORD}'")
    for setting in settings:
        sql(url, f"ALTER ROLE {schema} SET {setting} = '200ms'")
    stages, steps = [], set()

    def pause(stage, done, total):
        stages.append(stage)
        assert (stage, done) not in steps, "the transaction was ended, and run again"
        steps.add((stage, done))
        if stage in ("events", "log") and done:
            time.sleep(0.5)

    with Store(url.replace("//ebb:", f"//{schema}:"), scheduler=False) as store:
        sql(url, "CREATE RULE slow AS ON INSERT TO pages DO ALSO SELECT pg_sleep(0.5)")
        store.messages.append("chat", "user", "hello")
        store.audit.rebuild(progress=pause)
        assert stages.pop() == "events"
        steps.clear()
        store.backup(folder / "backup.db", progress=pause)
        assert "log" in stages
        store.compact()
        assert len(store.conversations.timeline("chat")) == 1


@pytest.mark.parametrize("pooled", [False, True])
def test_a_roles_timeouts_end_nothing(url, tmp_path, pooled, request):
    url = request.getfixturevalue("pooler").before(url) if pooled else url
    kinds = ("statement", "lock", "idle_in_transaction_session", "idle_session")
    outlast_timeouts(url, [f"{kind}_timeout" for kind in kinds], tmp_path)


@pytest.mark.parametrize("pooled", [False, True])
def test_a_transaction_timeout_ends_nothing(new_server, tmp_path, pooled):
    url = new_server.new_url()
    with contextlib.ExitStack() as stack:
        if pooled:
            require(PgBouncer.program(), "PgBouncer")
            url = stack.enter_context(contextlib.closing(PgBouncer(new_server))).before(url)
        outlast_timeouts(url, ["transaction_timeout"], tmp_path)


def test_select_is_all_that_the_system_needs_to_offer(url):
    program = """
        import select, sys

        for name in ("poll", "epoll", "kqueue", "devpoll"):
            vars(select).pop(name, None)
        sys.modules.pop("selectors", None)
        import os
        from ebbstore import Store

        with Store(sys.argv[1]) as store:
            data = os.urandom(9 * 2**20)
            print(store.values.read(store.outputs.record("chat", data, tool="t").ref) == data)
    """
    assert output_of(program, url) == "True\n"
