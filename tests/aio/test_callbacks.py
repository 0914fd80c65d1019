"""Whatever a progress callback or the clock does, the store neither hangs nor loses its writer."""

import asyncio
import threading
from contextlib import nullcontext

import pytest

from ebbstore import AsyncStore, InvalidInput, StorageError, Store
from tests.aio.fixtures import until
from tests.support import noise

pytestmark = pytest.mark.anyio

OPERATIONS = {
    "fork": lambda s, _, progress: s.conversations.fork("chat", "copy", progress=progress),
    "rebuild": lambda s, _, progress: s.audit.rebuild(progress=progress),
    "backup": lambda s, folder, progress: s.backup(folder / "copy.db", progress=progress),
    "compact": lambda s, _, progress: s.compact(progress=progress),
    "erase": lambda s, _, progress: s.conversations.erase("chat", progress=progress),
    "verify": lambda s, _, progress: s.audit.verify(progress=progress),
}
USES = {
    "read": lambda store: store.conversations.timeline("chat"),
    "write": lambda store: store.messages.append("log", "user", "step"),
    "stage": lambda store: store.outputs.record("log", noise(5 * 2**20), tool="t"),
    "erase": lambda store: store.conversations.erase("nobody"),
    "compact": lambda store: store.compact(),
    "rebuild": lambda store: store.audit.rebuild(),
}
REFUSED = {
    "fork": set(USES) - {"read"},
    "rebuild": set(USES),
    "backup": {"erase", "compact", "rebuild"},
}


@pytest.fixture(autouse=True)
def history(store):
    store.messages.append("chat", "user", "hello")
    store.conversations.update("nobody")


def trying(uses, call):
    """A callback that tries each use once, and a list of those that were refused."""
    left, refused = list(uses), []

    def progress(*_):
        while left:
            name = left.pop()
            try:
                call(USES[name])
            except InvalidInput as error:
                assert "progress callback" in str(error)
                refused.append(name)

    return progress, left, refused


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("through", ["the same store", "another store"])
def test_a_callback_that_uses_the_store_is_served_or_refused(
    store, open_store, tmp_path, operation, through
):
    used = store if through == "the same store" else open_store()
    progress, left, refused = trying(USES, lambda use: use(used))
    OPERATIONS[operation](store, tmp_path, progress)
    assert (left, set(refused)) == ([], REFUSED.get(operation, set()))
    USES["write"](used)
    assert store.audit.verify().ok


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("through", ["its own loop", "the host's loop"])
async def test_so_is_one_that_waits_for_a_coroutine(astore, tmp_path, operation, through):
    loop, uses = asyncio.get_running_loop(), {"read", "write", "erase"}

    def call(use):
        if through == "its own loop":
            return asyncio.run(use(astore))
        return asyncio.run_coroutine_threadsafe(use(astore), loop).result(20)

    progress, left, refused = trying(uses, call)
    await OPERATIONS[operation](astore, tmp_path, progress)
    assert (left, set(refused)) == ([], REFUSED.get(operation, set()) & uses)


@pytest.mark.sqlite_only
async def test_a_write_that_a_callback_hands_to_the_loop_and_leaves_goes_through(astore):
    loop, started, writes = asyncio.get_running_loop(), threading.Event(), []

    async def write():
        loop.call_soon(started.set)
        await USES["write"](astore)

    def progress(*_):
        writes.append(asyncio.run_coroutine_threadsafe(write(), loop))
        started.wait(20)

    await astore.conversations.fork("chat", "copy", progress=progress)
    await asyncio.wrap_future(writes[0])
    assert len(await astore.conversations.timeline("log")) == 1


@pytest.mark.sqlite_only
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("use", ["write", "close", "open", "wait"])
def test_a_refusal_that_the_callback_lets_out_undoes_the_fork(store, url, use, batched):
    waiting = store.submissions.admit("queue", "work")
    call = {
        "write": lambda: USES["write"](store),
        "close": store.close,
        "open": lambda: Store(url),
        "wait": lambda: store.submissions.wait(waiting.id),
    }[use]
    with (
        pytest.raises(InvalidInput, match="callback of a fork"),
        store.batch() if batched else nullcontext(),
    ):
        store.conversations.fork("chat", "copy", progress=lambda *_: call())
    assert store.conversations.get("copy") is None
    USES["write"](store)


@pytest.mark.parametrize("operation", OPERATIONS)
async def test_whatever_a_callback_raises_reaches_its_caller_alone(astore, tmp_path, operation):
    for error in (asyncio.CancelledError, SystemExit, KeyboardInterrupt, StopIteration):

        def progress(*_, error=error):
            raise error

        async def run(progress=progress):
            try:
                await OPERATIONS[operation](astore, tmp_path, progress)
            except BaseException as caught:
                return type(caught)

        async with asyncio.timeout(20):
            raised, _ = await asyncio.gather(run(), USES["write"](astore))
            # Python lets no coroutine raise StopIteration.
            assert raised is (RuntimeError if error is StopIteration else error)
            await USES["write"](astore)
    assert len(await astore.conversations.timeline("log")) == 8
    assert await astore.conversations.get("copy") is None


@pytest.mark.sqlite_only
@pytest.mark.parametrize("thread", ["ebb-writer", "ebb-flusher"])
async def test_a_clock_that_raises_anything_ends_no_thread(url, clock, thread):
    faults = []

    def faulty():
        if faults and threading.current_thread().name == thread:
            raise faults.pop()
        return clock()

    async with asyncio.timeout(20), AsyncStore(url, clock=faulty, scheduler=False) as store:
        writer = await store.streams.start("chat")
        await store.streams.get(writer.id)
        faults.append(SystemExit())
        if thread == "ebb-writer":
            with pytest.raises(SystemExit):
                await USES["write"](store)
        await writer.append("chunk")

        async def flushed():
            return (await store.streams.get(writer.id)).chunk_count

        assert (await until(flushed), faults) == (1, [])


@pytest.mark.sqlite_only
async def test_a_writer_thread_that_cannot_start_fails_the_write_and_is_tried_again(
    astore, monkeypatch
):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    async with asyncio.timeout(20):
        with monkeypatch.context() as patch, pytest.raises(StorageError, match="thread"):
            patch.setattr(threading.Thread, "start", refuse)
            await USES["write"](astore)
        await USES["write"](astore)
