"""Whatever a file holds, it imports whole and repeatably, or is refused with nothing written."""

import json
from contextlib import closing
from itertools import count

import pytest
from agents import SQLiteSession
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ebbstore import EbbstoreError
from ebbstore.importers import import_file
from ebbstore.integrations.core import session_items
from tests.importers.samples import (
    CHAT,
    CLAUDE,
    ITEMS,
    PNG_BASE64,
    ROLLOUT,
    TREE,
    answer,
    entries,
    lines,
    save,
)
from tests.integrations.items import call, result, user
from tests.support import raw

pytestmark = pytest.mark.sqlite_only
quick = settings(
    max_examples=120, derandomize=True, database=None, deadline=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
numbers = count()

WORDS = [
    "role",
    "content",
    "type",
    "message",
    "messages",
    "timestamp",
    "uuid",
    "name",
    "id",
    "tool_calls",
    "tool_call_id",
    "text",
    "function",
    "tool_use_id",
    "source",
    "data",
    "media_type",
    "image_url",
    "url",
    "user",
    "assistant",
    "system",
    "tool",
    "image",
    "tool_use",
    "tool_result",
    "base64",
    "output",
    "call_id",
    "function_call_output",
    "shell_call_output",
]
ODD = ["", "\x00", "\udc80", "n" * 5000, "0001-01-01T00:00:00+09:00", f"data:;base64,{PNG_BASE64}"]
texts = st.sampled_from(WORDS) | st.sampled_from(ODD) | st.text(max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=6,
)
edits = st.lists(
    st.tuples(st.integers(0, 2**16), st.binary(max_size=4), st.integers(0, 8)), max_size=4
)


@st.composite
def altered(draw, samples):
    """A sample with one of its values, at any depth, replaced."""
    records = node = json.loads(json.dumps(draw(st.sampled_from(samples))))
    while True:
        key = draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        child = node[key]
        if not (child and isinstance(child, dict | list)) or draw(st.integers(0, 5)) == 5:
            node[key] = draw(values)
            return records
        node = child


def edited(data, edits):
    for at, insert, remove in edits:
        at %= len(data)
        data = data[:at] + insert + data[at + remove :]
    return data


def check(store, path, **options):
    """Gives the entries, or None if the file was refused."""
    name, events = f"fuzz-{next(numbers)}", store.stats().events
    try:
        report = import_file(store, path, conversation=name, **options)
    except EbbstoreError as error:
        assert str(error).startswith(str(path)) and str(error).isprintable()
        assert store.stats().events == events
        return None
    found = [entry for each in report.conversations for entry in entries(store, each)]
    added = report.messages + report.outputs
    assert len(found) == added - report.retracted
    again = import_file(store, path, conversation=name, **options)
    assert (again.messages, again.outputs, again.already) == (0, 0, added)
    return found


@quick
@given(records=altered([CLAUDE, CHAT, ITEMS, ROLLOUT, TREE]) | st.lists(values, max_size=3))
def test_records_of_any_shape(store, tmp_path, records):
    check(store, save(tmp_path, "".join(json.dumps(each) + "\n" for each in records)))


@quick
@given(
    text=st.sampled_from([lines(CLAUDE), json.dumps(CHAT, indent=1)]),
    edits=edits,
    skip=st.booleans(),
)
def test_damaged_bytes(store, tmp_path, text, edits, skip):
    check(store, save(tmp_path, edited(text.encode(), edits)), skip_damaged=skip)


@quick
@given(content=texts | st.lists(values, max_size=3) | st.dictionaries(texts, values, max_size=3))
def test_any_result_reads_back_equal(store, tmp_path, content):
    (output,) = check(store, save(tmp_path, json.dumps([answer("c", content)])))
    assert json.dumps(output.value) == json.dumps(content)


TURN = [user("hi"), call("a"), result("a", [{"type": "input_text", "text": "ok"}], id="f")]


def database(folder, items):
    path = folder / f"{next(numbers)}.db"
    with closing(SQLiteSession("s", path)), raw(path) as run:
        run("PRAGMA synchronous = OFF")
        for item in items:
            insert = "INSERT INTO agent_messages (session_id, message_data) VALUES ('s', ?)"
            run(insert, json.dumps(item))
    return path


@settings(quick, max_examples=60)
@given(items=altered([TURN]))
def test_any_session_item_is_stored_exactly(store, tmp_path, items):
    found = check(store, database(tmp_path, items))
    stored = [session_items.unpack(entry.meta, entry.value) for entry in found]
    assert json.dumps(stored) == json.dumps([item for item in items if isinstance(item, dict)])


def test_damaged_databases(store, tmp_path):
    whole = database(tmp_path, TURN).read_bytes()
    used = [at for at, byte in enumerate(whole) if byte]

    @quick
    @given(st.lists(st.tuples(st.sampled_from(used), st.integers(0, 255)), max_size=3))
    def flip(changes):
        data = bytearray(whole)
        for at, byte in changes:
            data[at] = byte
        check(store, save(tmp_path, bytes(data), "damaged.db"))

    flip()
