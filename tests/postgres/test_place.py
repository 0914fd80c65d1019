"""A store's place is the same for all of its users, and different for every copy."""

import contextlib
import subprocess

import pytest

from ebbstore import Store
from tests.harness import inside
from tests.servers import Postgres
from tests.support import sql

pytestmark = pytest.mark.postgres_only


def place(url, **options):
    with Store(url, scheduler=False, **options) as store:
        return inside.database(store).place()


def run(server, program, *args, **options):
    command = [server.programs() / program, "-d", server.url, *args]
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


def test_it_is_the_same_for_any_role_and_through_a_pooler(store, url, as_writer, pooler):
    first = place(url)
    functions = "FUNCTION pg_control_system(), pg_control_checkpoint()"
    sql(url, f"REVOKE EXECUTE ON {functions} FROM PUBLIC")
    try:
        assert place(as_writer) == place(as_writer, read_only=True) == first
        assert place(pooler.before(as_writer)) == first
    finally:
        sql(url, f"GRANT EXECUTE ON {functions} TO PUBLIC")


def test_it_outlasts_maintenance_restarts_and_crashes(own_server):
    url = own_server.new_url()
    first = place(url)
    with Store(url) as store:
        store.audit.rebuild()
        store.compact()
    sql(url, "VACUUM FULL")
    for mode in ("fast", "immediate"):
        own_server.stop(mode)
        own_server.start()
        assert place(url) == first


def test_a_store_with_no_id_gets_one_from_its_owner(store, url, as_writer):
    first = place(url)
    sql(url, "DROP MATERIALIZED VIEW place")
    without = place(as_writer)
    assert place(url, read_only=True) == without
    assert place(url) not in (first, without)
    assert place(as_writer) == place(url)


def test_restores_differ_even_on_servers_that_are_alike_in_every_number(postgres, url, schema):
    places = [place(url)]
    dump = run(postgres, "pg_dump", f"--schema={schema}", "-Fc")
    port = None
    for _ in range(2):
        with contextlib.closing(Postgres(port=port)) as server:
            port = server.port
            run(server, "pg_restore", input=dump)
            places.append(place(f"{server.url}?schema={schema}", read_only=True))
    assert len(set(places)) == 3


def test_a_database_made_from_a_template_differs(own_server):
    admin = own_server.new_url()
    original, copy = (admin.replace("/postgres?", f"/{name}?") for name in ("original", "staging"))
    sql(admin, "CREATE DATABASE original")
    first = place(original)
    sql(admin, "CREATE DATABASE staging TEMPLATE original")
    assert place(copy) != first == place(original)


@pytest.mark.usefixtures("postgres")  # skips it where there is no PostgreSQL
def test_a_promoted_base_backup_differs_even_on_the_same_port():
    with contextlib.ExitStack() as stack:
        original = stack.enter_context(contextlib.closing(Postgres()))
        first = place(url := original.new_url())
        clone = stack.enter_context(contextlib.closing(Postgres(standby_of=original)))
        original.stop()
        clone.stop()
        clone.port = original.port
        clone.start()
        standby = place(url, read_only=True)
        clone.promote()
        assert len({first, standby, place(url)}) == 3
