import asyncio

import pytest

from ebbstore import AsyncStore
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.database import watcher


@pytest.mark.anyio
@pytest.mark.parametrize("writer", ["the same store", "another store"])
async def test_a_chunk_costs_no_look_at_idle_followers_who_still_wake(url, monkeypatch, writer):
    looks, progress = [], segments.extents

    def counting(sql, entries):
        looks.append(len(entries))
        return progress(sql, entries)

    monkeypatch.setattr(segments, "extents", counting)
    monkeypatch.setattr(watcher, "_BATCH", 10)
    async with AsyncStore(url) as store, AsyncStore(url) as other:
        writing = store if writer == "the same store" else other
        busy, *idle = await asyncio.gather(*(writing.streams.start(str(n)) for n in range(60)))
        waiting = [asyncio.ensure_future(anext(store.streams.follow(each.id))) for each in idle]
        follower = store.streams.follow(busy.id)
        await busy.append("first")
        await anext(follower)
        watching = store._engine.transactions.watcher
        while len(watching._waiting) < len(idle) or watching._hinted:
            await asyncio.sleep(0.01)
        with monkeypatch.context() as no_sweep:
            no_sweep.setattr(watcher.Watcher, "_sweep", lambda *_: None)
            no_sweep.setattr(watcher, "_LIVELY", 3600)
            watching._lively[busy._chunks.started.entry] = float("inf")
            await asyncio.sleep(0.05)
            looks.clear()
            for _ in range(5):
                await busy.append("more")
                await asyncio.wait_for(anext(follower), 30)
            assert max(looks) == 1
        await idle[-1].append("at last")
        assert (await asyncio.wait_for(waiting.pop(), 30)).data == "at last"
        for each in waiting:
            each.cancel()
