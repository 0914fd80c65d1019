"""Reading and writing a history that is mostly tool outputs."""

import hashlib
from contextlib import ExitStack, closing
from functools import partial

import pytest

from benchmarks import history
from benchmarks.figures import digest, faster
from benchmarks.history import TRANSCRIPTS, Inline, Sessions, write_singly, write_store
from ebbstore import Store
from ebbstore.importers import import_file
from tests.harness import faults, inside
from tests.support import drain


def contents(items):
    return digest(item["content"] for item in items)


@pytest.fixture
def histories(bench):
    """One for each round and one to warm up, so that none is read twice."""
    return [history.fixture(copy) for copy in range(bench.size(32, 2))]


def race_reads(bench, folder, histories, state, check_ours, **options):
    """The scheduler is off, or it might merge what is to be read unmerged."""

    def open_both():
        store = stack.enter_context(Store(folder / "ebb.db", scheduler=False))
        return store, stack.enter_context(closing(Inline(folder / "inline.db")))

    def check(name, number, result):
        values = [value for _, value in histories[number]]
        if name == "ours":
            check_ours(result, values)
        else:
            assert [item["content"] for item in result] == values

    with ExitStack() as stack:
        store, inline = open_both()
        write = write_store if state == "written" else write_singly
        for copy, entries in enumerate(histories):
            write(store, str(copy), entries)
            inline.write(str(copy), entries)
        if state == "merged":
            drain(store)
        assert bool(inside.read(store, faults.real("prepare merge"))) == (state != "merged")
        if state != "written":
            stack.close()
            store, inline = open_both()
        sides = {
            "ours": lambda number: partial(store.conversations.timeline, str(number), **options),
            "inline": lambda number: partial(inline.read, str(number)),
        }
        times = bench.race(sides, len(histories) - 1, check)
    return times["ours"], times["inline"]


PREVIEWS = {
    "unmerged": ("Previews, not yet merged, in a newly opened store", 6),
    "merged": ("Previews, merged, in a newly opened store", 12),
    "written": ("Previews, in the store that wrote them", 8),
}


@pytest.mark.parametrize("state", PREVIEWS)
def test_previews(bench, tmp_path, histories, state):
    def check(entries, values):
        for entry, value in zip(entries, values, strict=True):
            assert entry.ref.sha256 == hashlib.sha256(value.encode()).hexdigest()
            assert entry.ref.preview.startswith(value[:500])

    work, target = PREVIEWS[state]
    times = race_reads(bench, tmp_path, histories, state, check)
    bench.report(faster(work, "inline", *times, target))


def test_every_value(bench, tmp_path, histories):
    def check(entries, values):
        assert [entry.value for entry in entries] == values

    times = race_reads(bench, tmp_path, histories, "written", check, full=True, budget=None)
    bench.report(faster("Every value, in the store that wrote them", "inline", *times, 1.5))


def test_four_large_outputs(bench, tmp_path):
    def four(number):
        return [("tool", history.output(4 * number + n)) for n in range(4)]

    def check(name, number, result):
        if name == "ours":
            assert all(o.ref.matches(v) for o, (_, v) in zip(result, four(number), strict=True))

    sides = {
        "ours": lambda n: partial(write_store, store, "c", four(n)),
        "inline": lambda n: partial(inline.write, "c", four(n)),
    }
    with Store(tmp_path / "ebb.db") as store, closing(Inline(tmp_path / "inline.db")) as inline:
        times = bench.race(sides, 300, check)
        stored = store.conversations.timeline("c", limit=10_000, full=True, budget=None)
        assert digest(entry.value for entry in stored) == contents(inline.read("c"))
        assert store.stats().values == len(stored), "equal values are stored once, and flatter us"
    slow = bench.again(times)
    row = faster("Four large outputs in a batch", "inline", times["ours"], times["inline"], 0.6)
    bench.report(row.with_slow_syncs(slow["ours"], slow["inline"], 0.7))


@pytest.mark.skipif(not TRANSCRIPTS.is_dir(), reason="needs real transcripts")
def test_real_transcripts(bench, tmp_path):
    ours, theirs = tmp_path / "ebb.db", tmp_path / "sessions.db"
    files, expected = sorted(TRANSCRIPTS.glob("*.json*")), {}
    with Store(ours) as store, closing(Sessions(theirs)) as sessions:
        timeline = partial(store.conversations.timeline, limit=10_000)
        for file in files:
            import_file(store, file)
            entries = timeline(file.stem, full=True, budget=None)
            sessions.write(file.stem, [(entry.role or "tool", entry.value) for entry in entries])
            expected[file.stem] = {
                "ours": digest(entry.ref.sha256 for entry in entries),
                "sdk": digest(entry.value for entry in entries),
            }

        def check(name, number, results):
            for file, result in zip(files, results, strict=True):
                found = digest(e.ref.sha256 for e in result) if name == "ours" else contents(result)
                assert found == expected[file.stem][name]

        sides = {
            "ours": lambda _: lambda: [timeline(file.stem) for file in files],
            "sdk": lambda _: lambda: [sessions.read(file.stem) for file in files],
        }
        times = bench.race(sides, 80, check)
    work = "Four real transcripts"
    bench.report(faster(f"{work}: timelines", "SQLiteSession", times["ours"], times["sdk"]))
