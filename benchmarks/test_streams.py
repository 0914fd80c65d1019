"""Token streams: how many chunks become durable, and how soon a follower sees one."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, closing
from functools import partial

import pytest

from benchmarks import history
from benchmarks.figures import bounded, digest, faster, no_slower, percentile
from benchmarks.peers import in_tasks, in_threads
from ebbstore import AsyncStore, Store
from tests.support import python

STREAMS = 100


class Batching:
    """One commit, of one row, for every ten chunks of a stream."""

    def __init__(self, path):
        self._connection = history.connect(path)
        self._connection.execute(
            "CREATE TABLE chunks (stream TEXT, seq INTEGER, data TEXT, PRIMARY KEY (stream, seq))"
        )
        self._lock = threading.Lock()

    def write(self, stream):
        name, chunks = stream
        for seq in range(0, len(chunks), 10):
            self._commit(name, seq, chunks)
        return name

    def write_in_turn(self, streams):
        for seq in range(0, len(streams[0][1]), 10):
            for name, chunks in streams:
                self._commit(name, seq, chunks)
        return [name for name, _ in streams]

    def _commit(self, name, seq, chunks):
        row = (name, seq, json.dumps(chunks[seq : seq + 10]))
        with self._lock, self._connection:
            self._connection.execute("INSERT INTO chunks VALUES (?, ?, ?)", row)

    def read(self, name):
        query = "SELECT data FROM chunks WHERE stream = ? ORDER BY seq"
        return [c for (data,) in self._connection.execute(query, (name,)) for c in json.loads(data)]

    def close(self):
        self._connection.close()


@pytest.mark.parametrize("source", ["threads", "one thread"], ids=["threads", "one_thread"])
def test_concurrent_streams(bench, tmp_path, source):
    length = bench.size(1000, 20)
    # With slow syncs the peer would take 11 s a round. Its time goes by the commit, so it scales.
    counts = {"ours": STREAMS, "theirs": STREAMS // 10 if bench.slow else STREAMS}

    def streams(name, number):
        texts = (history.output(number * STREAMS + n) for n in range(counts[name]))
        tokens = ([text[4 * n : 4 * n + 4] for n in range(length)] for text in texts)
        return [(f"{number}.{n}", chunks) for n, chunks in enumerate(tokens)]

    def write(stream):
        with store.streams.start(stream[0]) as writer:
            for chunk in stream[1]:
                writer.append(chunk)
        return writer.id

    def write_in_turn(streams):
        with ExitStack() as stack:
            writers = [stack.enter_context(store.streams.start(name)) for name, _ in streams]
            for seq in range(length):
                for writer, (_, chunks) in zip(writers, streams, strict=True):
                    writer.append(chunks[seq])
        return [writer.id for writer in writers]

    def side(name, write, write_in_turn):
        if source == "threads":
            return lambda number: partial(in_threads, write, streams(name, number), STREAMS)
        return lambda number: partial(write_in_turn, streams(name, number))

    def check(name, number, ids):
        read = (
            peer.read if name == "theirs" else lambda id: [c.data for c in store.streams.read(id)]
        )
        assert digest(map(read, ids)) == digest(chunks for _, chunks in streams(name, number))

    with Store(tmp_path / "ebb.db") as store, closing(Batching(tmp_path / "peer.db")) as peer:
        sides = {
            "ours": side("ours", write, write_in_turn),
            "theirs": side("theirs", peer.write, peer.write_in_turn),
        }
        times = bench.race(sides, bench.size(7, 1, slow=5), check)
    times["theirs"] = [each * STREAMS / counts["theirs"] for each in times["theirs"]]
    work, beside = (
        f"{STREAMS} token streams from {source}, in chunks",
        "a commit for every 10 chunks",
    )
    target = 8 if source == "threads" else 6
    row = faster(work, beside, times["ours"], times["theirs"], target, items=STREAMS * length)
    if source == "one thread":
        slow = bench.again(times)
        row = row.with_slow_syncs(slow["ours"], slow["theirs"], 17)
    bench.report(row)


def test_a_chunk_beside_idle_followers(bench, tmp_path, run):
    stack, idle = AsyncExitStack(), []

    async def followed(store, conversation):
        """A stream whose follower has caught up."""
        writer = await store.streams.start(conversation)
        feed = store.streams.follow(writer.id)
        await pass_on(writer, feed, "first")
        return writer, feed

    async def pass_on(writer, feed, text):
        following = asyncio.ensure_future(anext(feed))
        await writer.append(text)
        await writer.flush()
        return await following

    async def prepare(name, followers):
        store = await stack.enter_async_context(AsyncStore(tmp_path / name))
        others = await in_tasks(partial(followed, store), [*map(str, range(followers))], 64)
        idle.extend((writer, asyncio.ensure_future(anext(feed))) for writer, feed in others)
        writer, feed = await followed(store, "live")

        def side(number):
            # At a model's pace. Back to back, the watcher pauses for half of either side's chunks.
            run(asyncio.sleep(0.005))
            return partial(run, pass_on(writer, feed, str(number)))

        return side

    async def wake_all():
        """They were following all along."""
        for writer, waiting in idle:
            assert not waiting.done()
            await writer.append("last")
        assert all([(await waiting).data == "last" for _, waiting in idle])

    def check(name, number, chunk):
        assert chunk.data == str(number)

    try:
        sides = {
            "idle": run(prepare("idle", bench.size(5000, 10))),
            "none": run(prepare("none", 0)),
        }
        run(asyncio.sleep(bench.size(1, 0.05)))  # for the followers to come to rest
        times = bench.race(sides, 300, check)
        run(wake_all())
    finally:
        run(stack.aclose())
    work = "A chunk to its follower, beside 5,000 idle followers"
    bench.report(no_slower(work, "ourselves beside none", times["idle"], times["none"], 1.1))


def delays(store, id):
    """The monotonic clock is the same in every process of a machine."""
    return [time.monotonic() - float(chunk.data) for chunk in store.streams.follow(id)]


FOLLOWER = """
    import json, sys, time
    from ebbstore import Store
    with Store(sys.argv[1]) as store:
        chunks = store.streams.follow(sys.argv[2])
        print(flush=True)
        print(json.dumps([time.monotonic() - float(chunk.data) for chunk in chunks]))
"""


@pytest.mark.parametrize(("where", "limit"), [("the same", 25), ("another", 50)])
def test_chunk_to_follower(bench, tmp_path, where, limit):
    path, count = tmp_path / "ebb.db", bench.size(1000, 5)

    def emit(writer):
        with writer:
            for n in range(count):
                time.sleep(0.003 + n % 17 / 1000)  # uneven, so that it cannot keep step with a poll
                writer.append(str(time.monotonic()))

    def measure():
        with Store(path) as store, ThreadPoolExecutor() as pool:
            writer = store.streams.start("c")
            if where == "the same":
                following = pool.submit(delays, store, writer.id)
                emit(writer)
                return following.result()
            with python(FOLLOWER, path, writer.id) as follower:
                follower.stdout.readline()
                emit(writer)
                return json.loads(follower.stdout.read())

    seen = bench.once(measure)
    assert len(seen) == count
    work = f"Chunk to follower in {where} process, p99"
    bench.report(bounded(work, percentile(seen, 0.99) * 1e3, "ms", limit))
