"""A chat that was forked, or exported and imported, goes on as it would have where it was."""

import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from ebbstore import AsyncStore, Store
from ebbstore.importers import import_file
from tests.turns.driving import (
    STORY,
    cancel,
    next_prompt,
    ops,
    ops_script,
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


@pytest.fixture
def imported(url, tmp_path):
    @asynccontextmanager
    async def imported():
        export = [sys.executable, "-m", "ebbstore", "export", url, "chat", "-o", "chat.jsonl"]
        subprocess.run(export, cwd=tmp_path, check=True, capture_output=True)
        with Store(tmp_path / "new.db") as new:
            first = import_file(new, tmp_path / "chat.jsonl")
            again = import_file(new, tmp_path / "chat.jsonl")
            assert again.already == first.messages + first.outputs
        async with AsyncStore(tmp_path / "new.db") as new:
            yield new
            assert (await new.audit.verify()).ok

    return imported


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
        assert prompt[: len(STORY) - 1] == STORY[:-1]
        assert await next_prompt(new, handler, provider) == [*prompt, "next", "Ok."]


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
        assert hit.entry.meta["imported_from"] in ("submission", "stream")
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
