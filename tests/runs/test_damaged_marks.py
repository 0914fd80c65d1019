"""A damaged row of `keys` or `steps` neither repeats work nor gives another's result."""

import pytest

from ebbstore import StoreCorrupt
from tests.runs.support import again, never, start
from tests.support import sql


def flip(url, table, column):
    """One bit of the column, in the row of the first of the table's events."""
    first = f"position = (SELECT min(position) FROM {table})"
    ((old,),) = sql(url, f"SELECT {column} FROM {table} WHERE {first}")
    if isinstance(old, int):
        new = old ^ 1
    else:
        new = old.title() if isinstance(old, str) else bytes([old[0] ^ 1]) + old[1:]
    sql(url, f"UPDATE {table} SET {column} = ? WHERE {first}", new)


@pytest.mark.parametrize("column", ["token", "key_hash", "position"])
def test_a_keyed_write(store, url, column):
    store.messages.append("chat", "user", "hello")
    first, _ = (store.messages.append("chat", "user", "pay", key=key) for key in "ab")
    flip(url, "keys", column)
    with pytest.raises(StoreCorrupt, match="rebuild"):
        store.messages.append("chat", "user", "pay", key="a")
    store.audit.rebuild()
    assert store.messages.append("chat", "user", "pay", key="a") == first


@pytest.mark.parametrize("column", ["submission", "kind", "name_hash", "position"])
def test_a_step(store, url, column):
    attempt = start(store)
    for name in "ab":
        attempt.step(name, name.upper)
    flip(url, "steps", column)
    attempt = again(store, attempt)
    if column in ("submission", "position"):  # a replay takes kinds and names from the events
        with pytest.raises(StoreCorrupt, match="rebuild"):
            attempt.step("a", never)
        store.audit.rebuild()
    assert attempt.step("a", never) == "A"
    store.audit.rebuild()


@pytest.mark.sqlite_only
def test_the_second_word_alone_changes_no_answer(store, url):
    attempt = start(store)
    message = attempt.append("assistant", "paid", key="a")
    attempt.step("a", lambda: "A")
    sql(url, "DELETE FROM prefixes")
    attempt = again(store, attempt)
    assert (attempt.append("assistant", "paid", key="a"), attempt.step("a", never)) == (
        message,
        "A",
    )
    assert {problem.kind for problem in store.audit.verify().problems} == {"view"}
    store.audit.rebuild()
