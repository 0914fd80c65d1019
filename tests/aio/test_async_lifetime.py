"""An AsyncStore at the top of a module, and the threads that its calls share."""

import asyncio
import os

import pytest

from ebbstore import AsyncStore, Attachment, StorageError, StoreClosed
from ebbstore.integrations.openai_agents import EbbSession
from tests.aio.fixtures import CancelAt, StalledFile
from tests.support import output_of

pytestmark = pytest.mark.anyio

FORKED = """
    import asyncio, os, sys
    from ebbstore import AsyncStore

    store = AsyncStore(sys.argv[1])

    async def write():
        await store.messages.append("chat", "user", "hello")
        print(len(await store.conversations.timeline("chat")), flush=True)
        await store.close()

    if os.fork():
        os.wait()
    asyncio.run(write())
"""


def test_a_fork_before_first_use_leaves_each_process_its_own_store(url):
    assert output_of(FORKED, url).split() == ["1", "2"]


async def test_a_failed_opening_is_tried_again(tmp_path):
    store = AsyncStore(tmp_path / "later" / "agent.db")
    with pytest.raises(StorageError):
        await store.messages.append("chat", "user", "hello")
    (tmp_path / "later").mkdir()
    await store.messages.append("chat", "user", "hello")
    assert (await store.stats()).events == 1
    await store.close()


async def test_its_block_can_be_entered_again_and_old_writers_stay_closed(url):
    store = AsyncStore(url)
    async with store:
        writer = await store.streams.start("chat")
    async with store:
        assert (await store.streams.get(writer.id)).state == "streaming"
        with pytest.raises(StoreClosed):
            await writer.append("late")


async def test_a_relative_path_opens_the_same_file_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with AsyncStore("agent.db") as store:
        session = EbbSession(store, "chat")
        await session.add_items([{"role": "user", "content": "one"}])
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    async with store:
        await session.add_items([{"role": "user", "content": "two"}])
        assert len(await session.get_items()) == 2


@pytest.mark.sqlite_only
async def test_stalled_files_hold_up_only_other_files_which_can_be_cancelled(astore):
    files = [StalledFile(b"picture") for _ in range(33)]
    admits = [
        asyncio.create_task(astore.submissions.admit("chat", "see", attachments=[Attachment(file)]))
        for file in files
    ]
    for file in files[:-1]:
        await file.stalled()
    async with asyncio.timeout(10):
        await astore.messages.append("chat", "user", {"not": "a file"})
        admits[-1].cancel()
        await asyncio.wait([admits.pop()])
    for file in files:
        file.go.set()
    await asyncio.gather(*admits)
    assert not files[-1].reached.is_set()


@pytest.mark.sqlite_only
async def test_a_cancelled_read_of_a_value_skips_nothing(astore):
    data = os.urandom(2**20)
    file = await astore.values.open((await astore.outputs.record("chat", data, tool="t")).ref)
    first = await file.read(10)
    assert await CancelAt(file.read(1000), 0, late=True).run()
    assert first + await file.read() == data
