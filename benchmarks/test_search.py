"""Searching one owner's chats, beside a plain table that holds nothing else."""

import json
from contextlib import closing
from functools import partial
from itertools import count, islice

from benchmarks import history
from benchmarks.figures import faster
from ebbstore import NewEntry, Store
from tests.support import drain

NEEDLE = "Secret-7"  # LIKE is about twice as quick for a text whose first letter is rare
RARE = 1000  # one entry in so many has it
CROWD = 1000  # events in each of the others' conversations


def chats():
    """Real transcripts where there are any. Each copy differs, or it would be stored once."""
    real = [
        [("tool" if e.kind == "output" else e.role, e.value) for e in entries if e.value]
        for entries in history.transcripts().values()
    ]
    for copy in count():
        for role, value in real[copy % len(real)] if real else history.fixture(copy):
            text = value if isinstance(value, str) else json.dumps(value, default=repr)
            yield f"chat {copy}", role, f"{copy} {text}"


def fill(store, table, entries, others):
    """Returns the ids of the entries that have the needle, newest first."""
    by_chat, ids = {}, []
    for number, (name, role, text) in enumerate(islice(chats(), entries)):
        marked = f"{text} {NEEDLE}" if number % RARE == 7 else text
        by_chat.setdefault(name, []).append((role, marked))
    crowds = range(others // CROWD)
    for number, (name, own) in enumerate(by_chat.items()):
        store.conversations.update(name, owner="ann")
        written = history.write_store(store, name, own)
        ids += [it.id for it, (_, text) in zip(written, own, strict=True) if NEEDLE in text]
        table.write(name, own)
        for other in crowds[number :: len(by_chat)]:
            store.conversations.update(f"other {other}", owner=f"owner {other}")
            said = [NewEntry(NEEDLE, role="user")] * (CROWD - 1)
            store.conversations.append(f"other {other}", said)
    drain(store)
    assert store.stats().events >= entries + others
    return ids[::-1]


def test_searching_an_owner_s_chats(bench, tmp_path):
    entries, others = bench.size(10_000, 100), bench.size(1_000_000, CROWD)
    query = "SELECT id, data FROM entries WHERE data LIKE ? ORDER BY id DESC LIMIT 100"

    def search(store, _):
        return partial(store.conversations.search, NEEDLE.lower(), owner="ann", outputs=True)

    def first_search(number):
        """In a new store, which has no page in memory."""
        readers.append(Store(tmp_path / "store.db", read_only=True))
        return search(readers[-1], number)

    def like(_):
        return lambda: table.connection.execute(query, (f"%{NEEDLE.lower()}%",)).fetchall()

    def check(side, _, found):
        if side == "LIKE":
            assert len(found) == len(expected) > 0
        else:
            assert [hit.entry.id for hit in found] == expected
        while readers:
            readers.pop().close()

    with (
        Store(tmp_path / "store.db", scheduler=False) as store,
        closing(history.Inline(tmp_path / "plain.db")) as table,
    ):
        expected, readers = fill(store, table, entries, others), []
        sides = {"first": first_search, "again": partial(search, store), "LIKE": like}
        times = bench.race(sides, bench.size(9, 1), check)
    for side in "first", "again":
        work = f"Search {entries:,} entries of one owner, beside {others:,} events ({side})"
        bench.report(faster(work, "LIKE, on just those", times[side], times["LIKE"], 0.5))
