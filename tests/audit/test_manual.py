"""The reference tables in the manual are in step with the code, and its queries run."""

import dataclasses
import re
import sqlite3
from contextlib import closing

import pytest

from ebbstore import events
from tests.audit.history import chat
from tests.support import ROOT, sql

EXPORTED = [getattr(events, name) for name in events.__all__]


PAGE = (ROOT / "docs/reference/events-and-views.md").read_text()


def section(text, heading):
    return text.partition(f"# {heading}\n")[2].partition("\n#")[0]


def rows(text):
    """For each row of a table, the `names` in each of its cells."""
    lines = [line for line in text.splitlines() if line.startswith("| `")]
    return [[re.findall(r"`([^`]+)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def fields(event_type):
    return {field.name for field in dataclasses.fields(event_type)}


def test_the_manual_lists_every_event_with_its_topic_and_fields():
    groups = {name: set(names) for (name,), names, *_ in rows(section(PAGE, "Shared fields"))}
    assert groups["Event"] == fields(events.Event)
    listed = {}
    for (name,), (topic,), names, *_ in rows(section(PAGE, "Events")):
        listed[name] = (topic, groups["Event"].union(*(groups.get(n, {n}) for n in names)))
    assert listed == {e.__name__: (e.TOPIC, fields(e)) for e in EXPORTED if "TOPIC" in vars(e)}


def test_every_event_that_the_log_can_hold_is_exported():
    def family(base):
        return {base}.union(*map(family, base.__subclasses__()))

    ours = {e for e in family(events.Event) if e.__module__.startswith("ebbstore.")}
    assert {e for e in ours if "TOPIC" in vars(e)} <= set(EXPORTED)


@pytest.mark.sqlite_only
def test_the_manual_lists_every_view_with_its_columns(store, url):
    with closing(sqlite3.connect(url)) as connection:
        tables = "SELECT name FROM sqlite_master WHERE type = 'table'"
        facts = {"settings", "events", "blobs", "parts", "segments", "usage", "scrubs"}
        facts |= {"pages", "secrets", "freed", "salts"}
        views = {
            table: [row[1] for row in connection.execute(f"PRAGMA table_xinfo({table})")]
            for table in {name for (name,) in connection.execute(tables)} - facts
        }
    assert {table: columns for (table,), columns, _ in rows(section(PAGE, "Views"))} == views


def test_each_query_in_the_manual_finds_something(store, url):
    chat(store)
    store.submissions.admit("chat", "running")
    store.submissions.claim("worker")
    store.conversations.pin("held")
    store.outputs.record("held", bytes(50_000), tool="read")
    queries = re.search(r"```sql\n(.*?)```", PAGE, re.DOTALL)[1].split("\n\n")
    assert len(queries) >= 5
    for query in queries:
        assert sql(url, query), query
