"""The toolkit, as the author of an adapter uses it."""

import pytest

from ebbstore import AsyncStore
from ebbstore.toolkit import Bridge, Histories, History

pytestmark = pytest.mark.anyio
META = {"loop": True}


class Messages(History):
    MARK = "loop"

    async def values(self):
        return [await self.read(entry) for entry in self.entries]


async def by_an_attempt(store):
    await store.submissions.admit("chat", "go")
    await (await store.submissions.claim("worker")).append("user", "two", meta=META)


async def in_a_batch(store):
    async with store.batch():
        await store.messages.append("chat", "user", "two", meta=META)


WRITES = {
    "message": lambda store: store.messages.append("chat", "user", "two", meta=META),
    "output": lambda store: store.outputs.record("chat", "two", tool="look", meta=META),
    "attempt": by_an_attempt,
    "batch": in_a_batch,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_a_history_follows_any_write_with_its_mark(astore, url, clock, write, is_elsewhere):
    histories = Histories(Bridge(astore), Messages)
    await astore.messages.append("chat", "user", "one", meta=META)
    assert await histories.use("chat", Messages.values) == ["one"]
    async with AsyncStore(url, clock=clock, scheduler=False) as other:
        await write(other if is_elsewhere else astore)
    assert await histories.use("chat", Messages.values) == ["one", "two"]
