"""The history fixture, and the three places that it is written to."""

import asyncio
import functools
import json
import os
import sqlite3
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from ebbstore import Store
from ebbstore.importers import import_file
from tests import support

TRANSCRIPTS = Path(os.environ.get("EBBSTORE_TRANSCRIPTS") or support.TRANSCRIPTS)
OUTPUT_CHARACTERS = 65_536
TURNS = 12
OUTPUTS_PER_TURN = 6


@functools.cache
def corpus():
    """The standard library's source, without its tests, whose data would flatter compression."""
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    files = [p for p in sorted(root.rglob("*.py")) if not skipped & set(p.relative_to(root).parts)]
    return "".join(path.read_text("utf-8", "replace") for path in files)


def output(number):
    """The corpus holds fewer windows than are needed, so each lap starts a little further on."""
    start = number * OUTPUT_CHARACTERS % (len(corpus()) - OUTPUT_CHARACTERS)
    return corpus()[start : start + OUTPUT_CHARACTERS]


def fixture(copy):
    """95 entries of (role, text): 12 questions, 72 outputs and 11 answers."""
    entries = []
    for turn in range(TURNS):
        first = (copy * TURNS + turn) * OUTPUTS_PER_TURN
        entries.append(("user", f"Question {turn} of history {copy}: what do these modules do?"))
        entries += [("tool", output(first + n)) for n in range(OUTPUTS_PER_TURN)]
        entries.append(("assistant", f"Answer {turn}: " + "they parse and they format. " * 8))
    return entries[:-1]


@functools.cache
def transcripts():
    """The entries of each real transcript, by name. Empty without them."""
    found = {}
    with TemporaryDirectory() as folder, Store(Path(folder, "imported.db")) as store:
        timeline = functools.partial(store.conversations.timeline, full=True, budget=None)
        for file in sorted(TRANSCRIPTS.glob("*.json*")):
            import_file(store, file)
            found[file.stem] = timeline(file.stem, limit=10_000)
    return found


def as_items(entries, copy):
    """Each copy's outputs differ, since equal values would be stored once, and flatter us."""
    for entry in entries:
        value, call_id = entry.value, (entry.meta or {}).get("call_id", "")
        text = value if isinstance(value, str) else json.dumps(value)
        if entry.kind == "output":
            yield {"type": "function_call_output", "call_id": call_id, "output": f"{copy} {text}"}
        elif isinstance(value, dict) and value.get("type") == "tool_use":
            call = {"call_id": value["id"], "name": value["name"]}
            yield {"type": "function_call", **call, "arguments": json.dumps(value["input"])}
        else:
            yield {"role": entry.role, "content": f"{copy} {text}"}


def write_singly(store, conversation, entries):
    return [
        store.outputs.record(conversation, value, tool="read_file")
        if role == "tool"
        else store.messages.append(conversation, role, value)
        for role, value in entries
    ]


def write_store(store, conversation, entries):
    with store.batch():
        return write_singly(store, conversation, entries)


def connect(path):
    connection = sqlite3.connect(path, check_same_thread=False)
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
    return connection


class Inline:
    """A plain table of JSON rows."""

    def __init__(self, path):
        self.connection = connect(path)
        self.connection.executescript(
            "CREATE TABLE IF NOT EXISTS entries"
            " (id INTEGER PRIMARY KEY, conversation TEXT, data TEXT);"
            "CREATE INDEX IF NOT EXISTS entries_by_conversation ON entries (conversation, id);"
        )

    def write(self, conversation, entries):
        rows = [(conversation, json.dumps({"role": r, "content": v})) for r, v in entries]
        with self.connection:
            self.connection.executemany("INSERT INTO entries VALUES (NULL, ?, ?)", rows)

    def read(self, conversation):
        query = "SELECT data FROM entries WHERE conversation = ? ORDER BY id"
        return [json.loads(data) for (data,) in self.connection.execute(query, (conversation,))]

    def close(self):
        self.connection.close()


class Sessions:
    """The OpenAI Agents SDK's SQLiteSession, one for each conversation, in one file."""

    def __init__(self, path):
        self._path = path
        self._sessions = {}
        self._runner = asyncio.Runner()

    def write(self, conversation, entries):
        from agents import SQLiteSession

        session = self._sessions[conversation] = SQLiteSession(conversation, self._path)
        items = [{"role": role, "content": value} for role, value in entries]
        self._runner.get_loop().run_until_complete(session.add_items(items))

    def read(self, conversation):
        return self._runner.get_loop().run_until_complete(self._sessions[conversation].get_items())

    def close(self):
        for session in self._sessions.values():
            session.close()
        self._runner.close()
