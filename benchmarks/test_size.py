"""What a store takes on disk: the closed file after the ticks have caught up, with no compact."""

import asyncio
import random
import uuid
from datetime import timedelta

import pytest

from benchmarks import history
from benchmarks.figures import bounded, smaller
from benchmarks.history import TRANSCRIPTS, Inline, as_items, transcripts, write_store
from ebbstore import AsyncStore, Store
from ebbstore.integrations.openai_agents import EbbSession
from tests.support import Clock, drain, sql

EVENT_RESIDUE, CONVERSATION_RESIDUE = 64, 300


def caught_up(path, clock):
    with Store(path, clock=clock, scheduler=False) as store:
        drain(store)
        assert store.audit.verify().ok
    return path.stat().st_size


@pytest.fixture
def empty(tmp_path):
    return caught_up(tmp_path / "empty.db", Clock())


def test_an_empty_store(bench, empty):
    bench.report(bounded("An empty store", bench.once(lambda: empty / 1000), "KB", 200))


@pytest.mark.parametrize("copies", [1, 8])
def test_large_outputs(bench, tmp_path, copies):
    ours, theirs, clock = tmp_path / "ebb.db", tmp_path / "inline.db", Clock()
    histories = [history.fixture(copy) for copy in range(bench.size(copies, 1))]

    def measure():
        inline = Inline(theirs)
        with Store(ours, clock=clock) as store:
            for copy, entries in enumerate(histories):
                write_store(store, str(copy), entries)
                inline.write(str(copy), entries)
            assert store.stats().values == 72 * len(histories)
        inline.close()
        retained = caught_up(ours, clock)
        clock.advance(days=8)
        with Store(ours, clock=clock, scheduler=False) as store:
            assert drain(store) == (72 * len(histories), 0)
        return retained, caught_up(ours, clock)

    retained, expired = bench.once(measure)
    held = "1 history" if copies == 1 else f"{copies} histories"
    inline = theirs.stat().st_size
    bench.report(smaller(f"File size while retained, {held}", "inline", retained, inline, 0.33))
    bench.report(smaller(f"File size after expiry, {held}", "inline", expired, inline, 0.05))


@pytest.mark.skipif(not TRANSCRIPTS.is_dir(), reason="needs real transcripts")
def test_real_histories(bench, tmp_path):
    from agents import SQLiteSession

    ours, theirs, histories = tmp_path / "ebb.db", tmp_path / "sessions.db", {}
    for name, entries in transcripts().items():
        for copy in range(bench.size(5, 1)):
            histories[f"{name} {copy}"] = list(as_items(entries, copy))

    async def write():
        async with AsyncStore(ours) as store:
            for name, items in histories.items():
                for session in EbbSession(store, name), SQLiteSession(name, theirs):
                    for start in range(0, len(items), 6):
                        await session.add_items(items[start : start + 6])
                    assert await session.get_items() == items
                    session.close()

    bench.once(lambda: asyncio.run(write()))
    sizes = caught_up(ours, None), theirs.stat().st_size
    bench.report(smaller("20 real histories, six items a call", "SQLiteSession", *sizes, 0.5))


def take_turn(store, conversation, draw):
    def text(length):
        start = draw.randrange(len(history.corpus()) - 10 * length)
        return " ".join(history.corpus()[start : start + 10 * length].split()).ljust(length)[
            :length
        ]

    store.submissions.admit(conversation, text(35), key=str(uuid.UUID(int=draw.getrandbits(128))))
    attempt, answer = store.submissions.claim("worker"), text(120)
    with attempt.stream() as stream:
        for start in range(0, 120, 4):
            stream.append(answer[start : start + 4])
    attempt.complete()


@pytest.mark.parametrize("turns_each", [20, 5, 1])
def test_a_turn_and_its_erasure(bench, tmp_path, empty, turns_each):
    path, clock, draw = tmp_path / "ebb.db", Clock(), random.Random(turns_each)
    turns = bench.size(1000, 20)
    names = [str(uuid.UUID(int=draw.getrandbits(128))) for _ in range(turns // turns_each)]

    def ticking():
        """Real times differ in every digit, and those take room."""
        clock.advance(microseconds=draw.randrange(200_000))
        return clock()

    def measure():
        with Store(path, clock=ticking, scheduler=False) as store:
            for turn in range(turns):
                take_turn(store, names[turn % len(names)], draw)
        clock.advance(days=1)
        kept = caught_up(path, clock)
        with Store(path, clock=clock, scheduler=False) as store:
            events = sum(store.conversations.erase(name).events + 1 for name in names)
        return kept, caught_up(path, clock), events

    kept, erased, events = bench.once(measure)
    each = f"{turns_each} in each conversation"
    bench.report(bounded(f"A turn, {each}", (kept - empty) / turns, "B", 1300))
    allowed = events * EVENT_RESIDUE + len(names) * CONVERSATION_RESIDUE
    beside = "64 B an event, and 300 B"
    bench.report(smaller(f"Those turns erased, {each}", beside, erased - empty, allowed, 1))


@pytest.mark.parametrize("database", ["SQLite", "PostgreSQL"])
def test_a_year_with_idle_conversations_erased(bench, tmp_path, request, database):
    """Each week brings ten conversations of five turns, and erases those idle for four weeks."""
    clock, draw, weeks = Clock(), random.Random(0), bench.size(52, 6)
    on_server = database == "PostgreSQL"
    url = request.getfixturevalue("postgres").new_url() if on_server else tmp_path / "ebb.db"

    def week(number):
        with Store(url, clock=clock, scheduler=False) as store:
            for name in (f"{number} {n}" for n in range(bench.size(10, 1))):
                store.outputs.record(name, history.output(draw.randrange(9999)), tool="read_file")
                for _ in range(5):
                    take_turn(store, name, draw)
                    clock.advance(minutes=1)
            clock.advance(weeks=1)
            drain(store)
            idle = store.conversations.list(idle_since=clock() - timedelta(weeks=4))
            events = sum(store.conversations.erase(each.id).events + 1 for each in idle)
            drain(store)
            if on_server:
                sql(url, "VACUUM")  # as autovacuum would, in a real week
            size = store.stats().file_bytes
        return size, events * EVENT_RESIDUE + len(idle) * CONVERSATION_RESIDUE

    sizes, residues = zip(*bench.once(lambda: list(map(week, range(weeks)))), strict=True)
    half = weeks // 2
    work, grown = f"Growth in the second half of a year, {database}", sizes[-1] - sizes[half - 1]
    bench.report(smaller(work, "the erased events' residue", grown, sum(residues[half:]), 1))
