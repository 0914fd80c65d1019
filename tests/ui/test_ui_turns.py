"""How a conversation that `run_turn` wrote reads in the ui."""

import asyncio
import re
from contextlib import closing
from datetime import UTC, datetime
from html import unescape

import pytest

from ebbstore import AsyncStore
from ebbstore.report.figures import measure
from ebbstore.ui import pages
from tests.integrations.turns import LOG, ops_agent, scripted, turn
from tests.support import noise
from tests.turns import adapters
from tests.turns.provider import Provider
from tests.ui.test_ui_pages import walk


@pytest.fixture
def run(url, values, store):
    async def run(agent, **options):
        async with AsyncStore(url, values=values, scheduler=False) as opened:
            await turn(opened, agent, **options)
        return store.submissions.list()[-1].id

    return lambda agent, **options: asyncio.run(run(agent, **options))


def said(html):
    html = re.sub("<dl>.*?</dl>", "", html, flags=re.DOTALL)
    rows = re.findall(r'class="(?:said|words)">(.*?)</(?:span|div)>', html, re.DOTALL)
    return [" ".join(unescape(re.sub("<.*?>", "", row)).split()) for row in rows if row]


def test_the_timeline_says_each_thing_once_and_in_words(run, ui, monkeypatch):
    run(ops_agent(lambda _: None), answer={"approved": False, "reason": "Not today."})
    html = ui.get("conversation", name="chat").text
    rows = said(html)
    assert rows[:2] == ["go", "read_log()"] and rows[2].startswith("line 0")
    assert rows[3:5] == ["send_email()", "sent"]
    assert rows[5:8] == ["deploy()", "Let me look. I will deploy.", "deploy()"]  # and its request
    assert "deploy was rejected. Not today." in rows
    assert rows.count("All done.") == 1 and all(row and "{" not in row for row in rows)
    assert "Left out: 4 " in html and "Attempt 1, resumed" in html

    monkeypatch.setattr(pages, "ROWS", 1)  # so that some pages have only what is left out
    paged = walk(ui, "Later", "conversation", name="chat", after=0)
    alone = [row.removeprefix("deploy(): ") for row in rows]  # a call is on another page
    assert sorted(row for page in paged for row in said(page)) == sorted(alone)


def test_the_attempts_show_what_the_model_said_and_called(run, ui):
    rows = said(ui.get("submission", id=run(ops_agent(lambda _: None))).text)
    assert {"model:1 Let me look. read_log() send_email()", "model:3 All done."} < set(rows)
    assert {"approval_request deploy()", "approval deploy was approved."} < set(rows)
    assert not [row for row in rows if row.startswith("session") or "call_id" in row]


@pytest.mark.sqlite_only
def test_a_long_response_shows_its_start(run, ui):
    rows = said(ui.get("submission", id=run(scripted("So: " + noise(9000)))).text)
    assert rows[0].startswith("model:1 So: ")


def test_a_result_expires_once_in_the_chart(run, store):
    run(ops_agent(lambda _: None))
    counted = measure(store, 0, 2**62, datetime.now(UTC), lambda *_: None)
    week = counted.upcoming["within 7 days"]
    assert (week.count, week.stored) == (1, len(LOG))


def test_bytes_by_tool_has_a_row_for_each_tool_and_none_for_a_call(run, ui):
    run(ops_agent(lambda _: None))
    rows = re.findall(r'in (\d+) calls?"><b>(.*?)</b>', ui.get().text)
    counts = {"read_log": 1, "send_email": 1, "deploy": 1, "model:…": 3}
    assert {tool: int(n) for n, tool in rows} == counts | {"decisions:…": 1, "stream:…": 1}


def test_a_live_answer_shows_a_call_by_its_name(ui, store):
    with store.streams.start("chat") as writer:
        writer.emit("tool_call", {"call_id": "c" * 200, "tool": "ls", "arguments": '{"depth": 2}'})
    assert "[tool_call: ls(depth=2)]" in ui.get("chunks", id=writer.id).text


@pytest.mark.anyio
@pytest.mark.parametrize("adapter", adapters.ADAPTERS, ids=lambda each: each.__name__)
async def test_every_adapters_turn_reads_as_a_dialogue(url, values, ui, adapter):
    with closing(Provider()) as provider:
        provider.script = adapters.script
        async with AsyncStore(url, values=values, scheduler=False) as store:
            name = await (chat := adapter(store, provider.url)).conversation()
            await store.submissions.admit(name, "look there")
            await chat.handle(attempt := await store.submissions.claim("worker"))
            await attempt.complete()
    html = ui.get("conversation", name=name).text
    rows = [row[:14] for row in said(html) if row != "look()"]  # a graph's calls are packed
    assert rows == ["look there", "line 0 line 1 ", "re: look there"]
    assert set(re.findall(r"</span>\s*<b>(\w+)</b>", html)) == {"user", "assistant", "look"}
