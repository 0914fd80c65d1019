"""What each framework's run_turn does, with its real model class against a provider."""

import asyncio
import json
import re
import subprocess
import sys
from collections import Counter
from datetime import timedelta

import pytest

from ebbstore import Attachment, Conflict, Retry, Worker
from tests.support import ROOT
from tests.turns.driving import (
    ANSWER,
    LOG,
    STORY,
    cancel,
    finish,
    next_prompt,
    ops,
    ops_script,
    page,
    parts,
    shown,
    start,
    turn,
    work,
)
from tests.turns.frameworks import FRAMEWORKS, Tool
from tests.turns.provider import STALL, TooMany, call, results, story

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only]


async def parked(store, handler):
    id = (await store.submissions.admit("chat", "go")).id
    await work(store, handler)
    return await store.submissions.get(id)


@pytest.mark.parametrize("refused_at", [None, 0, 2, 3])
async def test_a_429_repeats_only_that_request(astore, provider, handler_with, refused_at):
    asked, happened = Counter(), []

    def script(messages):
        asked[done := len(results(messages))] += 1
        if done == refused_at and asked[done] == 1:
            raise TooMany
        return ops_script(messages)

    provider.script, handler = script, handler_with(ops(happened.append))
    done = await turn(astore, handler)
    assert sorted(happened) == ["deploy", "read_log", "send_email"]
    assert asked == Counter([0, 2, 3] + [refused_at] * (refused_at is not None))
    text, typed = await parts(astore, done.id)
    assert text == ANSWER and await astore.submissions.answer(done.id) == "All done."
    assert [part.type for part in typed] == [
        *("tool_call", "tool_call", "tool_result", "tool_result"),
        *("tool_call", "approval_request", "approval", "tool_result"),
    ]
    assert json.loads(typed[4].data["arguments"]) == {"version": 1}
    assert (typed[-1].data["tool"], typed[-1].data["output"]) == ("deploy", "version 1")
    assert await next_prompt(astore, handler, provider) == STORY


async def test_a_worker_needs_no_other_handler(astore, provider, handler_with):
    provider.script, retry = ops_script, Retry(on=(Exception,), first=timedelta(0))
    async with Worker(astore, handler_with(ops(lambda _: None)), retry=retry):
        id = (await astore.submissions.admit("chat", "go")).id
        async for submission in astore.submissions.follow(id):
            if submission.waiting_for:
                await astore.submissions.signal(id, submission.waiting_for, True)
    assert (submission.state, submission.attempts) == ("completed", 1)
    assert await page(astore) == [("user", "go"), ("assistant", ANSWER)]


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.__name__)
def test_a_kill_at_any_commit_repeats_only_what_was_in_progress(provider, tmp_path, framework):
    provider.script = ops_script
    command = [
        sys.executable,
        "-m",
        "tests.turns.kills",
        framework.__name__,
        provider.url,
        tmp_path,
    ]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert ended.returncode == 0, ended.stderr
    assert int(ended.stdout) > 15


@pytest.mark.parametrize(
    ("answer", "told", "version"),
    [
        ({"approved": False, "reason": "Not on a Friday."}, "Not on a Friday.", 1),
        ({"approved": True, "arguments": {"version": 7}}, "version 7", 7),
        ({"approved": True, "arguments": {"version": "new"}}, "", "new"),
        ({"approved": True, "arguments": "version 7"}, "no JSON object", 1),
    ],
    ids=["rejected", "changed", "invalid", "malformed"],
)
@pytest.mark.parametrize("retried", [False, True])
async def test_the_history_has_what_an_approval_let_run(
    astore, provider, handler_with, answer, told, version, retried
):
    def script(messages):
        if results(messages) and retried and len(provider.requests) == 2:
            raise TooMany
        return "Done." if results(messages) else ["Going.", call("deploy", version=1)]

    happened, provider.script = [], script
    handler = handler_with(ops(happened.append))
    done = await turn(astore, handler, answer=answer)
    assert happened == ["deploy"] * (version == 7)
    text, typed = await parts(astore, done.id)
    assert text == "Going.\n\nDone."
    assert [p.type for p in typed] == ["tool_call", "approval_request", "approval", "tool_result"]
    assert ("output" in typed[-1].data) == (version == 7)
    await next_prompt(astore, handler, provider)
    for request in provider.requests[-2:]:
        (made,) = [each for m in request["messages"] for each in m.get("tool_calls") or ()]
        assert json.loads(made["function"]["arguments"]) == {"version": version}
        assert told in story(request["messages"])[3]


async def test_two_approvals_are_asked_together(astore, provider, handler_with):
    provider.replies([call("deploy", version=1), call("deploy", version=2)], None, "Done.")
    waiting = await parked(astore, handler := handler_with(ops(lambda _: None)))
    requests = [
        p.data for p in (await parts(astore, waiting.id))[1] if p.type == "approval_request"
    ]
    assert {each["signal"] for each in requests} == {wait.name for wait in waiting.waits}
    for request in requests:
        await astore.submissions.signal(waiting.id, request["signal"], "2" in request["arguments"])
        await work(astore, handler)
    assert [each == "version 2" for each in results(provider.prompt)] == [False, True]
    assert "version 1" not in results(provider.prompt)


@pytest.mark.parametrize("change", ["relaxed", "stricter"])
async def test_a_deploy_changes_nothing_that_was_asked_or_done(
    astore, provider, handler_with, change
):
    happened, provider.script = [], ops_script
    tools = ops(happened.append)
    waiting = await parked(astore, handler_with(tools))
    later = [each._replace(asks=change == "stricter") for each in tools]
    await finish(astore, waiting.id, handler_with(later), False)
    assert sorted(happened) == ["read_log", "send_email"] and len(provider.requests) == 3
    assert [p.type for p in (await parts(astore, waiting.id))[1]].count("approval_request") == 1


async def test_a_finished_call_needs_its_tool_no_more(astore, provider, handler_with):
    happened, provider.script = [], ops_script
    waiting = await parked(astore, handler_with(tools := ops(happened.append)))
    await finish(astore, waiting.id, handler := handler_with(tools[2:]))
    assert len(happened) == 3 == len(provider.requests)
    assert "read_log" not in str(provider.requests[-1]["tools"])
    expected = STORY.copy()
    if handler_with.func.__name__ == "pydantic":  # which tells the model when tools leave
        expected.insert(
            -1, "The following tool(s) are no longer available: `read_log`, `send_email`"
        )
    assert await next_prompt(astore, handler, provider) == expected


async def test_the_next_message_works_after_a_stop_at_an_approval(astore, provider, handler_with):
    provider.script = ops_script
    waiting = await parked(astore, handler := handler_with(ops(lambda _: None)))
    await astore.submissions.abort(waiting.id)
    prompt = await next_prompt(astore, handler, provider)
    assert prompt[:7] == STORY[:7] and "version 1" not in prompt
    assert await next_prompt(astore, handler, provider) == [*prompt, "next", "Ok."]


def hanging(once):
    began, runs = asyncio.Event(), []

    async def pay() -> str:
        runs.append(1)
        if len(runs) == 1:
            began.set()
            await asyncio.Event().wait()
        return "paid"

    return Tool(pay, once=once), began, runs


@pytest.mark.parametrize("once", [False, True])
async def test_a_call_that_was_cut_off_runs_again_unless_it_is_marked(
    astore, provider, handler_with, once
):
    pay, began, runs = hanging(once)
    provider.replies(call("pay"), "Done.")
    id = (await astore.submissions.admit("chat", "go")).id
    attempt, running = await start(astore, handler := handler_with([pay]))
    await began.wait()
    await cancel(running)
    await attempt.requeue()
    await finish(astore, id, handler)
    assert (len(runs), len(provider.requests)) == (1 if once else 2, 2)
    assert ("may or may not" if once else "paid") in results(provider.prompt)[0]


async def stop(store, clock, attempt, running, how):
    await store.conversations.abort("chat")
    if how == "stop":
        await cancel(running)
        await attempt.fail("stopped")
    else:  # its handler gets no chance to write
        clock.advance(minutes=2)
        await store.submissions.reconcile()
        await cancel(running)


@pytest.mark.parametrize("how", ["stop", "crash"])
async def test_the_next_turn_has_a_finished_result_and_a_doubt(
    astore, clock, provider, handler_with, how
):
    pay, began, _ = hanging(once=True)
    provider.replies(call("read_log"), ["Paying.", call("pay")])
    await astore.submissions.admit("chat", "go")
    attempt, running = await start(astore, handler := handler_with([*ops(lambda _: None), pay]))
    await began.wait()
    await stop(astore, clock, attempt, running, how)
    *prompt, doubt = await next_prompt(astore, handler, provider)
    assert prompt == ["go", "read_log()", "logged", "Paying.", "pay()"]
    assert "may or may not" in doubt


@pytest.mark.parametrize("how", ["stop", "crash"])
@pytest.mark.parametrize("then", ["next", "later", "edit", "retry"])
async def test_a_stopped_answer_keeps_its_text(astore, clock, provider, handler_with, how, then):
    provider.replies(["Looking.", call("read_log")], ["High", " tide", STALL])
    id = (await astore.submissions.admit("chat", "go")).id
    attempt, running = await start(astore, handler := handler_with(ops(lambda _: None)))
    await shown(astore, id, "High tide")
    await stop(astore, clock, attempt, running, how)
    expected = ["go", "Looking.", "read_log()", "logged", "High tide"]
    if then == "later":
        clock.advance(days=1)
        await astore.tick()
    elif then == "edit":
        provider.replies("Ok.")
        await astore.conversations.rewind("chat", to=(await turn(astore, handler, "typo")).id)
    elif then == "retry":
        provider.replies(None, "Low tide.")
        await finish(astore, (await astore.submissions.retry(id)).id, handler)
        expected[-1] = "Low tide."
    assert await page(astore) == [("user", "go"), ("assistant", f"Looking.\n\n{expected[-1]}")]
    assert await next_prompt(astore, handler, provider) == expected


@pytest.mark.parametrize("stopped", ["reminder", "question"])
async def test_a_stopped_answer_keeps_its_text_beside_a_delayed_turn(
    astore, clock, provider, handler_with, stopped
):
    handler, due = handler_with(ops(lambda _: None)), clock() + timedelta(hours=1)
    reminder = await astore.submissions.admit("chat", "reminder", not_before=due)
    question = await astore.submissions.admit("chat", "question")
    expected = []
    for name, each in ("question", question), ("reminder", reminder):
        if name == stopped:
            provider.replies(["High", " tide", STALL])
            attempt, running = await start(astore, handler)
            await shown(astore, each.id, "High tide")
            await astore.submissions.abort(each.id)
            await cancel(running)
            await attempt.fail("stopped")
        else:
            provider.replies("Done.")
            await finish(astore, each.id, handler)
        expected += name, "High tide" if name == stopped else "Done."
        clock.advance(hours=1)
    assert await next_prompt(astore, handler, provider) == expected


async def test_attachments_and_follow_ups_are_the_input(astore, provider, handler_with):
    files = [Attachment(b"\x89PNG", "image/png"), Attachment(b"a,b", "text/csv", "a.csv")]
    await astore.submissions.admit("chat", "Look", attachments=files)
    secret = await astore.submissions.admit("chat", "My key is SECRET")
    await astore.submissions.admit("chat", "And here")
    attempt, handler = await astore.submissions.claim("worker"), handler_with()
    await attempt.join()
    await handler(attempt)
    await attempt.complete()
    prompt = json.dumps(provider.prompt)
    assert re.search(r"Look.*data:image/png;base64,iVBORw==.*a,b.*SECRET.*And here", prompt)
    await astore.conversations.retract("chat", secret.id)
    prompt = str(await next_prompt(astore, handler, provider))
    assert "SECRET" not in prompt and "Look" in prompt and "And here" in prompt


async def test_a_large_result_is_a_preview_that_the_model_can_read_on(
    astore, provider, handler_with
):
    async def look() -> str:
        return LOG

    def script(messages):
        match results(messages):
            case []:
                return call("look")
            case [preview]:
                handle = re.search(r'is "(\w+)"', preview)[1]
                return call("search_output", handle=handle, text="line 5000\n")
        return "Done."

    provider.script, handler = script, handler_with([Tool(look)])
    done = await turn(astore, handler)
    preview, found = results(provider.prompt)
    assert len(preview) < 4400 and "line 5001, offset" in found
    assert preview in await next_prompt(astore, handler, provider)
    assert (await astore.stats()).value_bytes < 1.2 * len(LOG)
    assert (await parts(astore, done.id))[1][1].data["output"].endswith("line 9999\n")


@pytest.mark.parametrize("which", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize("restored", [None, 0, -1])
async def test_an_answer_that_waited_is_retracted_and_restored_whole(
    astore, provider, handler_with, which, restored
):
    provider.script = ops_script
    await turn(astore, handler := handler_with(ops(lambda _: None)))
    streams = [e.id for e in await astore.conversations.timeline("chat") if e.kind == "stream"]
    assert len(streams) == 2
    await astore.conversations.retract("chat", streams[which])
    if restored is not None:
        await astore.conversations.restore("chat", streams[restored])
    said = "" if restored is None else ANSWER
    assert await page(astore) == [("user", "go"), ("assistant", said)]
    prompt = await next_prompt(astore, handler, provider)
    assert "\n\n".join(each for each in prompt if each in ANSWER) == said


@pytest.mark.parametrize("answer", [True, False, {"approved": True, "arguments": {"version": 2}}])
@pytest.mark.parametrize("left", [2, 0], ids=["others stay", "none stays"])
async def test_a_tool_that_awaits_approval_may_be_removed(
    astore, provider, handler_with, answer, left
):
    happened, provider.script = [], ops_script
    waiting = await parked(astore, handler_with(tools := ops(happened.append)))
    done = await finish(astore, waiting.id, handler := handler_with(tools[:left]), answer)
    assert (done.state, len(provider.requests)) == ("completed", 3)
    assert sorted(happened) == ["read_log", "send_email"]
    assert "deploy" not in str(provider.requests[-1].get("tools"))
    text, typed = await parts(astore, done.id)
    assert text == ANSWER and "error" in typed[-1].data
    assert [p.type for p in typed[4:]] == [
        "tool_call",
        "approval_request",
        "approval",
        "tool_result",
    ]
    prompt = await next_prompt(astore, handler, provider)
    assert (prompt[:8], prompt[-1]) == (STORY[:8], "All done.")


@pytest.mark.parametrize("entry", ["id", "stream_id"])
async def test_a_turn_that_waits_keeps_its_words(astore, provider, handler_with, entry):
    happened, provider.script = [], ops_script
    waiting = await parked(astore, handler := handler_with(ops(happened.append)))
    before = await page(astore)
    with pytest.raises(Conflict, match="Abort the turn first"):
        await astore.conversations.retract("chat", getattr(waiting, entry))
    assert await page(astore) == before
    await finish(astore, waiting.id, handler)
    assert sorted(happened) == ["deploy", "read_log", "send_email"]
    await astore.conversations.retract("chat", getattr(waiting, entry))
    assert await page(astore) != before
