"""An agent's turn through EbbSession, beside the SDK's SQLiteSession."""

import itertools
import random
from contextlib import ExitStack
from functools import partial

import pytest
from agents import SQLiteSession

from benchmarks import history
from benchmarks.figures import faster, no_slower
from benchmarks.history import TRANSCRIPTS
from ebbstore import AsyncStore, Store
from ebbstore.integrations.openai_agents import EbbSession
from tests.harness import faults

TURN = 6
SOURCES = ["real", "generated"] if TRANSCRIPTS.is_dir() else ["generated"]


def real(entries):
    """A transcript's items over and over, with new texts and call ids each time."""
    for copy in itertools.count():
        for item in history.as_items(entries, copy):
            yield {**item, "call_id": f"{item['call_id']}-{copy}"} if "call_id" in item else item


def generated():
    """Turns of a question, two calls with their results, and an answer. Few results are long."""
    draw = random.Random(0)

    def text(usual):
        length = min(int(usual * draw.lognormvariate(0, 1.3)) + 1, history.OUTPUT_CHARACTERS)
        return history.output(draw.randrange(9999))[:length]

    for turn in itertools.count():
        yield {"role": "user", "content": text(100)}
        for id in f"call-{turn}-a", f"call-{turn}-b":
            call = {"name": "read_file", "arguments": f'{{"path": "{id}.py"}}'}
            yield {"type": "function_call", "call_id": id, **call}
            yield {"type": "function_call_output", "call_id": id, "output": text(800)}
        yield {"role": "assistant", "content": text(300)}


def take(items, count):
    return list(itertools.islice(items, count))


class Places:
    def __init__(self, folder, run):
        self._ours, self._theirs, self._run = folder / "ebb.db", folder / "sessions.db", run
        self._store = AsyncStore(self._ours)
        self.open = {
            "ours": lambda name: EbbSession(self._store, name),
            "sdk": lambda name: SQLiteSession(name, self._theirs),
        }

    def fill(self, name, items):
        for open_session in self.open.values():
            session = open_session(name)
            for start in range(0, len(items), TURN):
                self._run(session.add_items(items[start : start + TURN]))
            session.close()

    def reopen(self):
        self.close()
        self._store = self._run(AsyncStore(self._ours).__aenter__())

    def close(self):
        self._run(self._store.close())


@pytest.fixture
def places(tmp_path, run):
    places = Places(tmp_path, run)
    yield places
    places.close()


def race_turns(bench, places, run, histories, rounds):
    """A round is a turn in each of `histories`, which maps a name to its length and its items."""
    items = {name: take(more, n + TURN * (rounds + 1)) for name, (n, more) in histories.items()}

    def before(name, number):
        return histories[name][0] + TURN * number

    async def turns(side, number):
        results = {}
        for name in histories:
            session, start = places.open[side](name), before(name, number)
            results[name] = session, await session.get_items()
            await session.add_items(items[name][start : start + TURN])
        return results

    def check(side, number, results):
        for name, (session, found) in results.items():
            assert found == items[name][: before(name, number)]
            session.close()

    for name in histories:
        places.fill(name, items[name][: before(name, 0)])
    sides = {side: lambda n, side=side: partial(run, turns(side, n)) for side in places.open}
    times = bench.race(sides, rounds, check)
    return times["ours"], times["sdk"]


@pytest.mark.skipif(not TRANSCRIPTS.is_dir(), reason="needs real transcripts")
def test_a_turn_on_real_histories(bench, places, run):
    histories = {name: (len(each), real(each)) for name, each in history.transcripts().items()}
    times = race_turns(bench, places, run, histories, 11)  # few, since each makes them longer
    bench.report(faster("A turn on each of four real histories", "SQLiteSession", *times, 1.2))


@pytest.fixture
def long(bench, source):
    entries = [entry for each in history.transcripts().values() for entry in each]
    return bench.size(2000, 30), real(entries) if source == "real" else generated()


@pytest.mark.parametrize("source", SOURCES)
def test_a_turn_on_a_long_history(bench, places, run, long, source):
    times = race_turns(bench, places, run, {"long": long}, 15)
    bench.report(faster(f"A turn on 2,000 {source} items", "SQLiteSession", *times, 4))


@pytest.mark.parametrize("source", SOURCES)
def test_the_first_read_of_a_long_history(bench, places, run, long, source):
    items, sessions = take(long[1], long[0]), {}
    places.fill("long", items)

    def first_read(side, number):
        if side == "ours":
            places.reopen()
        sessions[side] = places.open[side]("long")
        return partial(run, sessions[side].get_items())

    def check(side, number, found):
        assert found == items
        sessions[side].close()

    times = bench.race({side: partial(first_read, side) for side in places.open}, 15, check)
    work = f"2,000 {source} items, first read of a freshly opened store"
    target = 0.7 if source == "real" else None
    bench.report(faster(work, "SQLiteSession", times["ours"], times["sdk"], target))


def test_a_warm_read_of_ten_times_the_items(bench, places, run):
    longest = take(generated(), bench.size(20_000, 60))
    items = {"long": longest, "short": longest[: len(longest) // 10]}
    for name, each in items.items():
        session = places.open["ours"](name)
        for start in range(0, len(each), 100 * TURN):
            run(session.add_items(each[start : start + 100 * TURN]))

    def read(name, number):
        return partial(run, places.open["ours"](name).get_items())

    def check(name, number, found):
        assert found == items[name]

    times = bench.race({name: partial(read, name) for name in items}, 15, check)
    work = "A warm read of 20,000 items"
    bench.report(no_slower(work, "ourselves at 2,000", times["long"], times["short"], 15))


@pytest.mark.parametrize(("length", "limit"), [(1.1, 0.25), (2, 0.65)])
def test_a_history_past_the_cache(bench, tmp_path, monkeypatch, length, limit):
    """A read should pay for the share that does not fit. Over a cliff it would pay for all."""
    for name in ("history cache bytes", "page cache bytes"):
        faults.set_limit(monkeypatch, name, faults.get_limit(name) // bench.size(16, 512))
    converted = 0

    def convert(entry):
        nonlocal converted
        converted += 1
        return entry.value

    def texts(count):
        return [
            f"{n:6} {history.output(n)[:1500].encode('ascii', 'replace').decode()}"
            for n in range(count)
        ]

    def filled(path, count):
        store = stack.enter_context(Store(path, scheduler=False))
        with store.batch():
            for text in texts(count):
                store.messages.append("chat", "user", text)
        return store

    def read(store):
        return partial(store.conversations.map, "chat", convert, shared=True)

    def cold(number):
        return read(stack.enter_context(Store(tmp_path / "ebb.db", scheduler=False)))

    def check(name, number, found):
        assert found == expected

    with ExitStack() as stack:
        too_many = faults.get_limit("history cache bytes") // 1500
        probe = read(filled(tmp_path / "probe.db", too_many))
        probe(), probe()
        fitting = 2 * too_many - converted  # those that the second read did not convert again
        assert 0 < fitting < too_many
        expected = texts(int(fitting * length))
        store = filled(tmp_path / "ebb.db", len(expected))
        times = bench.race({"warm": lambda _: read(store), "cold": cold}, 9, check)
    work = f"A warm read of {length} times what the cache holds"
    bench.report(no_slower(work, "its first read", times["warm"], times["cold"], limit))
