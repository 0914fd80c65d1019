"""A chat that was forked, or exported and imported, goes on as it would have where it was."""

import pytest

from ebbstore.integrations.ai_sdk import chat_messages
from tests.turns.driving import (
    STORY,
    cancel,
    next_prompt,
    ops,
    ops_script,
    page,
    shown,
    start,
    turn,
    work,
)
from tests.turns.provider import STALL, results, story

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only]
REMOVED = "[This message was removed.]"


@pytest.fixture
def handler(handler_with, provider):
    provider.script = ops_script
    return handler_with(ops(lambda _: None))


async def waiting(store, handler):
    id = (await store.submissions.admit("chat", "go")).id
    await work(store, handler)
    return await store.submissions.get(id)


async def stopped_after_its_calls(store, handler, provider):
    sent = await waiting(store, handler)
    provider.script = lambda told: ["Half", STALL] if len(results(told)) == 3 else ops_script(told)
    await store.submissions.signal(sent.id, sent.waiting_for, True)
    attempt, running = await start(store, handler)
    async for now in store.submissions.follow(sent.id):
        if now.stream_id != sent.stream_id:
            break
    await shown(store, sent.id, "Half")
    await store.conversations.abort("chat")
    await cancel(running)
    await attempt.fail("stopped")
    return sent


async def test_a_fork_knows_what_a_stopped_turn_did(astore, handler, provider):
    await stopped_after_its_calls(astore, handler, provider)
    await astore.conversations.fork("chat", "copy")
    assert await next_prompt(astore, handler, provider) == [*STORY[:-1], "Half"]
    later = (await astore.submissions.list(conversation="chat", state="completed"))[0]
    await astore.conversations.fork("chat", "edited", before=later.id)
    for name in "copy", "edited":
        assert await next_prompt(astore, handler, provider, name) == [*STORY[:-1], "Half"]


async def test_an_import_knows_what_a_stopped_turn_did(astore, handler, provider, imported):
    await stopped_after_its_calls(astore, handler, provider)
    async with imported() as new:
        prompt = await next_prompt(new, handler, provider)
        assert prompt == [*STORY[:-1], "Half"]
        assert await next_prompt(new, handler, provider) == [*prompt, "next", "Ok."]


async def test_an_import_keeps_the_half_answer_of_a_turn_that_was_running(
    astore, handler, provider, imported
):
    provider.replies(["Half", STALL])
    sent = await astore.submissions.admit("chat", "go")
    _, running = await start(astore, handler)
    await shown(astore, sent.id, "Half")
    async with imported() as new:
        await cancel(running)
        assert await page(new) == [("user", "go"), ("assistant", "Half")]
        assert await next_prompt(new, handler, provider) == ["go", "Half"]


@pytest.mark.parametrize("kept", [0, 1, 2])
async def test_an_imported_turn_is_edited_as_its_original_is(
    astore, handler, provider, imported, kept
):
    await turn(astore, handler)
    for _ in range(2):
        await next_prompt(astore, handler, provider)
    async with imported() as new:
        told = []
        for store in astore, new:
            turns = await store.submissions.list(conversation="chat")
            await store.conversations.rewind("chat", to=turns[kept].id)
            told.append((await page(store), await next_prompt(store, handler, provider)))
    assert told[1] == told[0]
    assert len(told[1][0]) == 2 * kept
    assert told[1][1] == [[], STORY, [*STORY, "next", "Ok."]][kept]


@pytest.mark.parametrize("days", [0, 8])
async def test_an_imported_page_has_its_answers_parts(astore, clock, handler, imported, days):
    async def parts(store):
        return [each["parts"] for each in await chat_messages(store, "chat", reveal_tools=True)]

    def names(messages):
        return [(p["type"], p.get("text"), p.get("input"), p.get("output")) for p in messages[1]]

    await turn(astore, handler)
    clock.advance(days=days)
    await astore.tick()
    async with imported() as new:
        assert names(await parts(new)) == names(await parts(astore))
        assert ("tool-deploy", None, {"version": 1}, "version 1") in names(await parts(new))


async def test_a_search_of_an_import_finds_no_placeholder(astore, handler, imported):
    done = await turn(astore, handler)
    plain = await astore.messages.append("chat", "user", "Hunter2")
    await astore.conversations.redact("chat", done.id, done.stream_id, plain.id)
    async with imported() as new:
        assert await new.conversations.search("removed", outputs=True) == []
        assert (await page(new))[0] == ("user", REMOVED)


async def test_a_redaction_does_not_hide_that_a_stopped_turn_did_something(
    astore, handler, provider
):
    sent = await stopped_after_its_calls(astore, handler, provider)
    await astore.conversations.redact("chat", sent.id)
    prompt = await next_prompt(astore, handler, provider)
    assert prompt[0] == REMOVED
    assert "version 1" in prompt or any("may have taken effect" in each for each in prompt)


@pytest.mark.parametrize("is_stopped", [False, True])
async def test_an_import_of_a_turn_at_its_approval_goes_on(
    astore, handler, provider, imported, is_stopped
):
    sent = await waiting(astore, handler)
    if is_stopped:
        await astore.submissions.abort(sent.id)
    async with imported() as new:
        prompt = await next_prompt(new, handler, provider)  # so each call has a result
        assert prompt[:7] == STORY[:7] and "version 1" not in prompt


@pytest.mark.parametrize("how", ["retract", "redact"])
@pytest.mark.parametrize("words", ["go", "Let me look.", "All done."])
async def test_an_imported_message_takes_its_copies_along(
    astore, handler, provider, imported, how, words
):
    await turn(astore, handler)
    async with imported() as new:
        (hit,) = await new.conversations.search(words)
        assert hit.entry.kind in ("submission", "stream")
        await getattr(new.conversations, how)("chat", hit.entry.id)
        prompt = await next_prompt(new, handler, provider)
        assert words not in prompt and ("go" in prompt or "All done." in prompt)
        if how == "retract":
            await new.conversations.restore("chat", hit.entry.id)
            assert words in await next_prompt(new, handler, provider)


async def test_a_redacted_answer_keeps_its_role_and_its_results(astore, handler, provider):
    done = await turn(astore, handler)
    await astore.conversations.redact("chat", done.stream_id)
    await next_prompt(astore, handler, provider)
    assert [message["role"] for message in provider.prompt].count("user") == 2
    told = story(provider.prompt)
    assert {"logged", "sent", "version 1", "deploy()"} <= {*told} and "All done." not in told


async def test_an_answer_that_is_restored_after_a_further_turn_has_its_results(
    astore, handler, provider
):
    await turn(astore, handler)
    streams = [e.id for e in await astore.conversations.timeline("chat") if e.kind == "stream"]
    await astore.conversations.retract("chat", *streams)
    assert "All done." not in await next_prompt(astore, handler, provider)
    await astore.conversations.restore("chat", *streams)
    assert await next_prompt(astore, handler, provider) == [*STORY, "next", "Ok."]
