"""The settings table.

`id` is the store's name in a bucket, and `values` is the bucket's URL. `key_check` tells a wrong
key from damage. `merged` is the position up to which pages have been merged. `rotating` is the
range of tokens whose keys a change of the host's key has yet to rotate. With a bucket, `place`
is the original database's, `has_marker` and `has_shed` say whether the marker and any value are
there, and `has_unsealed_objects` is set while objects from format 1 may remain. On PostgreSQL,
`statistics_file` is set while the server's statistics may hold format 1's salt.
"""

from ebbstore.projections.view import Sql


def read(sql: Sql) -> dict[str, str]:
    return dict(sql.all("SELECT name, value FROM settings"))


def put(sql: Sql, **values: str) -> None:
    upsert = "INSERT INTO settings VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = ?"
    sql.many(upsert, [(name, value, value) for name, value in values.items()])


def trial_write(sql: Sql) -> None:
    """Changes nothing. Getting the lock would not show that the disk takes writes."""
    put(sql, trial="")
    sql.run("DELETE FROM settings WHERE name = 'trial'")
