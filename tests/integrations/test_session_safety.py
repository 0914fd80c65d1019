"""Compaction, stale approvals, encryption and what comes between two attempts."""

import base64
import json
import random

import pytest
from agents import RunConfig, Runner
from agents.extensions.memory.encrypt_session import EncryptedSession

from ebbstore import AsyncStore, Conflict, Erased, InvalidInput, LimitExceeded, Limits, Stale
from ebbstore.integrations.core import session_items
from ebbstore.integrations.openai_agents import EbbSession
from tests.harness.faults import inject
from tests.integrations.items import BIG, call, result, user
from tests.integrations.test_session_runner import (
    READ,
    Bot,
    claim,
    compacting,
    once_settled,
    outline,
    say,
)

pytestmark = pytest.mark.anyio
ALWAYS = {"should_trigger_compaction": lambda _: True}


@pytest.mark.parametrize("automatic", [False, True])
async def test_compaction_neither_clears_nor_adds_on_its_own(astore, automatic):
    """This fails if the SDK's private hooks move, since the SDK then falls back on those two."""

    class NeverCleared(EbbSession):
        async def clear_session(self):
            raise AssertionError

    session = NeverCleared(astore, "chat")
    await session.add_items([user("I keep bees")])
    if automatic:
        await Bot(say("Noted.")).run("and hens", compacting(session, **ALWAYS))
    else:
        await compacting(session).run_compaction({"force": True})
    assert outline(await session.get_items()) == ["go", "compaction"]


async def test_a_compaction_that_fails_in_the_middle_changes_nothing(url):
    async with AsyncStore(url, limits=Limits(value=1000), scheduler=False) as store:
        session = EbbSession(store, "chat")
        await session.add_items([user("I keep bees")])
        before = await store.conversations.timeline("chat")
        with pytest.raises(LimitExceeded):
            await session._atomic_replace_items([user("short"), user(BIG)])
        assert await store.conversations.timeline("chat") == before


async def test_compaction_runs_under_a_limit_and_keeps_what_it_did_not_see(astore):
    session = EbbSession(astore, "chat", session_settings={"limit": 4})
    await session.add_items([user(str(n)) for n in range(10)])
    await Bot(say("Hello.")).run("hi", compacting(session, **ALWAYS))
    assert outline(await session.get_items(100)) == [*"012345", "go", "compaction"]


@pytest.mark.parametrize("automatic", [False, True])
@pytest.mark.parametrize("preview_over", [None, 10_000])
async def test_compaction_gives_way_to_a_message_that_came_meanwhile(
    astore, automatic, preview_over
):
    session = EbbSession(astore, "chat", preview_over=preview_over)
    wrapped = compacting(session, during=lambda: session.add_items([user("cancel")]), **ALWAYS)
    await Bot(say("Hello.")).run("hi", wrapped if automatic else session)
    if not automatic:
        await wrapped.run_compaction({"force": True})
    assert outline(await session.get_items()) == ["hi", "message", "cancel"]


@pytest.mark.sqlite_only
async def test_a_limit_sends_no_result_without_its_call(astore):
    session, bot = EbbSession(astore, "chat", session_settings={"limit": 2}), Bot(say("Ok."))
    await session.add_items([call("a"), result("a"), user("one")])
    await bot.run("two", session)
    assert outline(bot.sent) == ["one", "two"]


@pytest.mark.parametrize("between", ["add", "clear", "compact"])
async def test_a_retry_respects_what_another_writer_did_since(astore, session, between):
    await session.add_items([user("old")])
    await astore.submissions.admit("chat", "go")
    attempt, fenced = await claim(astore)
    await Bot(say("One.")).run("go", compacting(fenced, **ALWAYS))
    await attempt.requeue()
    if between == "add":
        await session.add_items([user("aside")])
    elif between == "clear":
        await session.clear_session()
    else:
        await compacting(session).run_compaction({"force": True})
    before = {"add": ["old", "aside"], "clear": [], "compact": ["old"]}[between]
    assert outline(await session.get_items()) == before
    bot = Bot(say("Two."))
    await bot.run("again", (await claim(astore))[1])
    assert outline(bot.sent) == [*before, "again"]
    assert outline(await once_settled(astore)) == [*before, "again", "message"]


@pytest.mark.parametrize("ending", ["complete", "fail"])
async def test_an_attempts_edits_are_its_own_until_it_settles(astore, session, ending):
    before = [user("old"), call("a"), result("a", BIG)]
    await session.add_items(before)
    await astore.submissions.admit("chat", "go")
    attempt, fenced = await claim(astore)
    for edit in (fenced.pop_item, lambda: fenced.add_items([user("new")]), fenced.clear_session):
        await edit()
        assert await session.get_items() == before
        assert await session.get_items(2) == before[1:]
    await fenced.add_items([user("mine")])
    with pytest.raises(Conflict, match="has not settled"):
        await session.pop_item()
    await (attempt.complete() if ending == "complete" else attempt.fail("down"))
    assert await session.get_items() == await session.get_items(2) == [user("mine")]


async def test_a_successor_replaces_the_failed_submissions_items(astore):
    old = await astore.submissions.admit("chat", "go")
    attempt, fenced = await claim(astore)
    await fenced.add_items([user("go"), call("a")])
    await attempt.fail("down")
    await astore.submissions.retry(old.id)
    await Bot(say("Ok.")).run("go", (await claim(astore))[1])
    assert outline(await once_settled(astore)) == ["go", "message"]


@pytest.mark.sqlite_only
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_resume_has_the_question_that_was_never_saved(astore, session, streamed):
    await session.add_items([user("old")])
    await astore.submissions.admit("chat", "email Bob")
    await (await astore.submissions.claim("worker")).requeue()
    bot = Bot(say("Ok."))
    await bot.run([], (await claim(astore, resume=True))[1], streamed)
    assert outline(bot.sent) == ["old", "email Bob"]
    assert outline(await once_settled(astore)) == ["old", "email Bob", "message"]


@pytest.mark.sqlite_only
@pytest.mark.parametrize("cause", ["overtaken", "removed"])
async def test_an_approval_that_the_conversation_has_left_behind_is_refused(session, cause):
    bot = Bot(READ, say("I will not."), approval=True)
    state = await bot.approved(await bot.run("go", session))
    await (bot.run("do NOT", session) if cause == "overtaken" else session.clear_session())
    with pytest.raises(Conflict, match=cause):
        await session.resume_from(state)


def encrypted(session):
    return EncryptedSession("chat", session, "k" * 32)


@pytest.mark.sqlite_only
async def test_under_the_sdks_encryption_a_retry_stores_the_input_once(astore, session):
    await astore.submissions.admit("chat", "go")
    for _ in range(2):
        attempt, fenced = await claim(astore)
        await Bot(say("Ok.")).run("go", encrypted(fenced))
        await attempt.requeue()
    await once_settled(astore)
    assert outline(await encrypted(session).get_items()) == ["go", "message"]


@pytest.mark.sqlite_only
async def test_what_cannot_work_under_the_sdks_encryption_points_to_the_stores_key(astore, session):
    bot = Bot(READ, approval=True)
    state = await bot.approved(await bot.run("go", encrypted(session)))
    for refused in (
        lambda: encrypted(session).resume_from(state),
        lambda: encrypted(session).output("call-1"),
        lambda: encrypted(EbbSession(astore, "chat", preview_over=9)).add_items([user("hi")]),
    ):
        with pytest.raises(InvalidInput, match="key="):
            await refused()


@pytest.mark.sqlite_only
async def test_a_run_of_your_own_previews_results_in_the_turn_that_made_them(astore):
    session, bot = EbbSession(astore, "chat", preview_over=10_000), Bot(READ, say("Ok."))
    config = RunConfig(tracing_disabled=True, call_model_input_filter=session.preview_results)
    await Runner.run(bot.agent, "go", session=session, run_config=config)
    assert len(bot.sent[2]["output"]) < 4400 and (await session.get_items())[2] == bot.sent[2]
    await compacting(session).run_compaction({"force": True})
    assert await astore.values.read((await session.output("call-1")).ref) == BIG


@pytest.mark.sqlite_only
@pytest.mark.parametrize("imported", [False, True])
async def test_an_expired_image_is_a_placeholder_and_never_base64(astore, session, clock, imported):
    picture = base64.b64encode(random.Random(1).randbytes(60_000)).decode()
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{picture}"}
    item = result("a", [image, {"type": "input_text", "text": "The gate is open."}, image])
    if imported:  # or stored by 0.1.0
        packed = session_items.pack(item)
        await astore.outputs.record("chat", packed.value, tool="look", meta=packed.meta)
    else:
        await session.add_items([item])
    clock.advance(days=8)
    parts = (await session.get_items())[0]["output"]
    assert len(json.dumps(parts)) < 500 and "has expired" in parts[0]["text"]
    if not imported:
        texts = [part["text"] for part in parts[1:]]
        assert texts == ["[An image, expired]", "The gate is open.", "[An image, expired]"]


@pytest.mark.sqlite_only
async def test_a_pop_that_always_loses_gives_up(astore, session, monkeypatch):
    def taken(*_):
        raise Stale("Another writer came first.")

    await session.add_items([user("hi")])
    inject(monkeypatch, "conditional append", taken)
    with pytest.raises(Conflict, match="fewer writers"):
        await session.pop_item()


@pytest.mark.sqlite_only
async def test_a_conversation_that_is_being_erased_refuses_each_write(astore, session):
    def interrupt(*_):
        raise OSError

    await astore.conversations.take("chat", "ada")
    await session.add_items([user("hi")])
    with pytest.raises(OSError):
        await astore.conversations.erase_owner("ada", progress=interrupt)
    for write in (session.pop_item, session.clear_session, lambda: session.add_items([user("x")])):
        with pytest.raises(Erased):
            await write()
