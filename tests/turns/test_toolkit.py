"""The toolkit, as the author of an adapter uses it."""

from datetime import timedelta

import pytest

from ebbstore import AsyncStore, NewEntry, Retention, ValueExpired
from ebbstore.toolkit import Bridge, Histories, History, Turn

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


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("text", ["é" * 3000, "x" * 9000], ids=["wide", "long"])
async def test_an_answer_has_only_the_preview_of_an_expired_result(url, clock, text, is_stored):
    retention = Retention(outputs=timedelta(minutes=1), expire_over=4096)
    async with AsyncStore(url, clock=clock, retention=retention, scheduler=False) as store:
        await store.submissions.admit("chat", "go")
        await (turn := Turn(attempt := await store.submissions.claim("worker"))).begin()
        await turn.write([NewEntry(text, tool="cat")])
        await turn.answer.result("c", text, is_stored=is_stored)
        await turn.answer.end()
        await attempt.complete()
        for minutes in 2, 60:  # with its chunks, and after them
            clock.advance(minutes=minutes)
            _, output, stream = await store.conversations.timeline("chat")
            ((_, (part,)),) = await store.streams.parts([stream.id])
            assert output.expired and part.data["output"] == output.ref.preview


async def test_a_history_reads_a_notice_that_0_2_0_imported_as_expired(astore):
    known = {"kind": "text", "media_type": "text/plain", "name": None, "size": 9000}
    notice = known | {"expired": True, "sha256": "0" * 64, "preview": "The start"}
    await astore.outputs.record("chat", notice, tool="cat", meta=META | {"preview_only": True})
    with pytest.raises(ValueExpired) as raised:
        await Histories(Bridge(astore), Messages).use("chat", Messages.values)
    assert raised.value.ref.preview == "The start"
