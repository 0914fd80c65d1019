"""Reads and changes a store's tables behind its back."""

import contextlib
import sqlite3

from tests.harness import inside
from tests.servers import PgBouncer, is_postgres


@contextlib.contextmanager
def raw(url):
    """Gives `run(statement, *params)` on the store's own tables, to inspect or tamper with them.

    Every raw statement that changes a store goes through `run`.
    """
    if is_postgres(url):
        import psycopg

        address, _, schema = PgBouncer.bypass(url).partition("?schema=")
        connection = psycopg.connect(address, autocommit=True, options=f"-c search_path={schema}")
    else:
        connection = sqlite3.connect(url, isolation_level=None, timeout=30)

    def run(statement, *params):
        cursor = connection.execute(
            statement.replace("?", "%s") if is_postgres(url) else statement, params
        )
        if cursor.description:
            return cursor.fetchall()
        inside.forget_aggregates()
        return []

    with contextlib.closing(connection):
        yield run


def sql(url, statement, *params):
    with raw(url) as run:
        return run(statement, *params)


def forge(store, work):
    """Runs `work(sql)` with the store's own keys, and makes the store forget what it has read."""
    inside.database(store).write(work)
    inside.caches(store).clear()
