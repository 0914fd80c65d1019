import asyncio

import pytest

from ebbstore import AsyncStore
from tests.harness import inside
from tests.harness.faults import inject, real, set_limit


@pytest.mark.anyio
@pytest.mark.parametrize("writer", ["the same store", "another store"])
async def test_a_chunk_costs_no_look_at_idle_followers_who_still_wake(url, monkeypatch, writer):
    looks, progress = [], real("stream extents")

    def counting(sql, entries):
        looks.append(len(entries))
        return progress(sql, entries)

    inject(monkeypatch, "stream extents", counting)
    set_limit(monkeypatch, "watcher batch", 10)
    async with AsyncStore(url) as store, AsyncStore(url) as other:
        writing = store if writer == "the same store" else other
        busy, *idle = await asyncio.gather(*(writing.streams.start(str(n)) for n in range(60)))
        waiting = [asyncio.ensure_future(anext(store.streams.follow(each.id))) for each in idle]
        follower = store.streams.follow(busy.id)
        await busy.append("first")
        await anext(follower)
        while not inside.watches_settled(store, len(idle)):
            await asyncio.sleep(0.01)
        with monkeypatch.context() as no_sweep:
            inject(no_sweep, "watcher sweep", lambda *_: None)
            set_limit(no_sweep, "watcher lively", 3600)
            inside.keep_lively(store, busy)
            await asyncio.sleep(0.05)
            looks.clear()
            for _ in range(5):
                await busy.append("more")
                await asyncio.wait_for(anext(follower), 30)
            assert max(looks, default=1) == 1 and (looks or writer == "the same store")
        await idle[-1].append("at last")
        assert (await asyncio.wait_for(waiting.pop(), 30)).data == "at last"
        for each in waiting:
            each.cancel()
