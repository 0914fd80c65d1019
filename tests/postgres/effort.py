_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
    WHERE relnamespace = current_schema()::regnamespace
"""


def rows_read(session, work):
    """How many rows and index entries of the store the server visits for `work`."""
    (before,) = session.one(_READ)
    work(session)
    return session.one(_READ)[0] - before
