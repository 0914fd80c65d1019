"""What every adapter's history does, since they are all one history."""

import asyncio
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from ebbstore import AsyncStore, Erased, InvalidInput, LeaseLost, Store, Worker
from ebbstore.importers import import_file
from tests.turns import adapters
from tests.turns.driving import LOG

pytestmark = pytest.mark.anyio
MIDDLE = LOG.splitlines()[5000]


@pytest.fixture(params=adapters.ADAPTERS, ids=lambda each: each.__name__)
def kind(request, provider):
    provider.script = adapters.script
    return lambda store, *thread: request.param(store, provider.url, *thread)


@pytest.fixture
def chat(kind, astore):
    return kind(astore)


async def admit(chat, text):
    return (await chat.store.submissions.admit(await chat.conversation(), text)).id


async def work(chat):
    await chat.handle(attempt := await chat.store.submissions.claim("worker"))
    await attempt.complete()


async def say(chat, *texts):
    ids = []
    for text in texts:
        ids.append(await admit(chat, text))
        await work(chat)
    return ids


async def said(chat):
    """The questions and the answers."""
    return re.findall(r"(?:re: )?(?:look )?#\w+", await chat.text())


def dialogue(*texts):
    return [line for text in texts for line in (text, f"re: {text}")]


async def test_an_edit_keeps_the_turn_during_which_it_was_typed(chat, astore):
    await admit(chat, "#first")
    typo = await admit(chat, "#typo")
    await work(chat)
    await work(chat)
    await astore.conversations.rewind("p/chat", to=typo)
    await say(chat, "#second")
    assert await said(chat) == dialogue("#first", "#second")


async def test_a_handler_whose_turn_was_rewound_writes_nothing_more(chat, astore):
    await say(chat, "#first")
    errors, ended = [], asyncio.Event()

    async def handle(attempt):
        try:
            await asyncio.shield(late(attempt))
        finally:
            await ended.wait()

    async def late(attempt):
        await astore.conversations.rewind("p/chat", to=attempt.submission.id)
        try:
            await chat.handle(attempt)
        except* LeaseLost as lost:
            errors.append(lost)
        finally:
            ended.set()

    async with Worker(astore, handle):
        await admit(chat, "#typo")
        await ended.wait()
    assert errors and await said(chat) == dialogue("#first")


async def test_a_retracted_question_reaches_no_model_until_it_is_restored(chat, astore, kind):
    _, secret, _ = await say(chat, "#first", "#secret", "#third")
    await astore.conversations.retract("p/chat", secret)
    without = [*dialogue("#first"), "re: #secret", *dialogue("#third")]
    await astore.conversations.fork("p/chat", "p/copy")
    assert await said(chat) == without == await said(kind(astore, "p/copy"))
    await say(chat, "#fourth")
    assert await said(chat) == without + dialogue("#fourth")
    await astore.conversations.restore("p/chat", secret)
    assert await said(chat) == dialogue("#first", "#secret", "#third", "#fourth")


async def test_a_fork_goes_its_own_way_and_outlives_its_source(chat, astore, kind):
    _, second = await say(chat, "look #first", "#second")
    await astore.conversations.fork("p/chat", "p/copy", before=second)
    await say(copy := kind(astore, "p/copy"), "#other")
    assert await said(chat) == dialogue("look #first", "#second")
    await astore.conversations.erase("p/chat")
    assert await said(copy) == dialogue("look #first", "#other") and MIDDLE in await copy.text()


@pytest.mark.parametrize("paused", [False, True])
async def test_a_large_result_expires_unless_the_chat_is_paused(chat, astore, clock, paused):
    await say(chat, "look #first")
    assert MIDDLE in await chat.text()
    if paused:
        await astore.conversations.pause("p/chat")
    clock.advance(days=8)
    await say(chat, "#second")
    await astore.tick()
    text = await chat.text()
    assert (MIDDLE in text, "has expired" in text) == (paused, not paused)
    assert await said(chat) == dialogue("look #first", "#second")
    assert (await astore.conversations.get("p/chat")).paused == paused


async def test_a_deleted_thread_begins_anew_and_an_erased_one_ends(chat, astore):
    await say(chat, "#first")
    await chat.delete()
    assert await said(chat) == []
    await say(chat, "#second")
    assert await said(chat) == dialogue("#second")
    await astore.conversations.erase(await chat.conversation())
    assert await said(chat) == []
    with pytest.raises(Erased):
        await chat.say("#third")


@pytest.mark.sqlite_only
async def test_an_export_is_imported_whole(chat, astore, kind, url, clock, tmp_path):
    await say(chat, "#gone")
    await chat.delete()
    await astore.conversations.update(await chat.conversation(), owner="ada")
    _, secret, _ = await say(chat, "look #first", "#secret", "#third")
    await astore.conversations.retract(await chat.conversation(), secret)
    clock.advance(days=8)
    await astore.tick()
    export = [sys.executable, "-m", "ebbstore", "export", url, "--owner", "ada", "-o", "ada.jsonl"]
    subprocess.run(export, cwd=tmp_path, check=True, capture_output=True)
    with Store(tmp_path / "new.db") as new:
        import_file(new, tmp_path / "ada.jsonl")
    async with AsyncStore(tmp_path / "new.db") as new:
        moved = kind(new)
        assert await said(moved) == await said(chat)
        assert "has expired" in await moved.text()
        await say(moved, "#fourth")
        assert await said(moved) == await said(chat) + dialogue("#fourth")


async def test_two_stores_take_turns(chat, kind, url, clock):
    async with AsyncStore(url, clock=clock, scheduler=False) as other:
        writers, texts = [chat, kind(other)], [f"#{number}" for number in range(5)]
        for number, text in enumerate(texts):
            await say(writers[number % 2], text)
        assert [await said(each) for each in writers] == [dialogue(*texts)] * 2


async def everything(store):
    entries = await store.conversations.timeline("p/chat", hidden=True, full=True, limit=1000)
    return repr([*entries, *[event async for event in store.audit.replay()]])


async def test_a_search_finds_each_thing_once_and_no_bookkeeping(chat, astore):
    await say(chat, "look #first", "#second")
    search = astore.conversations.search
    assert [hit.excerpt for hit in await search("#SECOND")] == ["re: #second", "#second"]
    assert len(await search(MIDDLE, outputs=True)) == 1 and not await search(MIDDLE)
    for word in "assistant", "user", "p/chat", "removed", "2027":
        assert not await search(word)


async def test_a_redacted_text_is_nowhere_and_the_chat_goes_on(chat, astore, kind):
    await say(chat, "#first", "#secret", "#third")
    for hit in await astore.conversations.search("#secret"):
        await astore.conversations.redact("p/chat", hit.entry.id)
    assert "#secret" not in await everything(astore)
    assert "was removed" in await chat.text()
    await say(chat, "#fourth")
    expected = dialogue("#first", "#third", "#fourth")
    assert await said(chat) == expected == await said(kind(astore))
    assert (await astore.audit.verify()).ok


async def test_a_redacted_result_stays_paired_with_its_call(chat, astore):
    await say(chat, "look #first")
    (hit,) = await astore.conversations.search(MIDDLE, outputs=True)
    await astore.conversations.redact("p/chat", hit.entry.id)
    assert "line 1" not in await everything(astore)
    await say(chat, "#second")  # the provider refuses a call with no result
    assert await said(chat) == dialogue("look #first", "#second")
    assert "was removed" in await chat.text()


async def test_any_message_can_be_redacted_also_outside_a_turn(kind, astore):
    if (chat := kind(astore)).handle.__func__ is adapters.Adapter.handle:
        await chat.say("look #secret")
    else:
        await say(chat, "look #secret")
    for entry in await astore.conversations.timeline("p/chat"):
        with suppress(InvalidInput):  # a framework's own record
            await astore.conversations.redact("p/chat", entry.id)
    assert "#secret" not in await everything(astore)
    await say(chat, "#second")
    assert await said(chat) == dialogue("#second")


async def test_notes_reach_no_model(chat, astore):
    await say(chat, "#first")
    for entry in await astore.conversations.timeline("p/chat"):
        await astore.conversations.annotate("p/chat", entry.id, {"rating": "#note"})
    await say(chat, "#second")
    assert await said(chat) == dialogue("#first", "#second")
