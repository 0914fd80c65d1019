"""Whole agent turns, beside the Agents SDK's own session, with and without DBOS."""

import asyncio
import importlib
import json
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import cache, partial

import agents
import pytest
from agents.extensions.memory import SQLAlchemySession
from agents.testing import assistant_message, function_call
from dbos import DBOS
from dbos_openai_agents import runner as dbos_runner
from openai.types import responses
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks import history
from benchmarks.figures import NEAR_LINK, faster
from benchmarks.peers import dbos_config, new_database
from ebbstore import AsyncStore, Worker
from ebbstore.integrations.openai_agents import EbbSession, run_turn
from tests.postgres.proxy import slow_link

CHATS = 32
ANSWER = [f"token{n} " for n in range(60)]


def source(page):
    """8 KB, and different for each page."""
    return f"{page}: {history.output(page)[:8000]}"


async def read_page(page: int) -> str:
    return source(page)


class Scripted(agents.Model):
    """Asks for the page that the question names, and answers once it has it."""

    def _reply(self, items):
        last = items[-1]
        if "call_id" in last:
            return assistant_message("".join(ANSWER), item_id=f"answer_{last['call_id']}")
        page = int(last["content"].split()[-1])
        return function_call("read_page", {"page": page}, call_id=f"call_{page}")

    async def get_response(self, system_instructions, input, *_, **__):
        return agents.ModelResponse([self._reply(input)], agents.Usage(), None)

    async def stream_response(self, system_instructions, input, *_, **__):
        reply = self._reply(input)
        tokens = ANSWER if reply.type == "message" else []
        place = {"item_id": reply.id, "output_index": 0, "content_index": 0, "logprobs": []}
        for number, token in enumerate(tokens):
            yield responses.ResponseTextDeltaEvent(
                type="response.output_text.delta", delta=token, sequence_number=number, **place
            )
        yield responses.ResponseCompletedEvent.model_construct(
            type="response.completed",
            response=responses.Response.model_construct(id="reply", output=[reply], usage=None),
            sequence_number=len(tokens),
        )


def agent_with(tool):
    return agents.Agent(name="reader", model=Scripted(), tools=[agents.function_tool(tool)])


def question(page):
    return f"Please explain page {page}"


def require_turns(items, pages):
    assert len(items) == 4 * len(pages)
    for turn, page in enumerate(pages):
        asked, call, result, answer = items[4 * turn : 4 * turn + 4]
        assert (asked["content"], json.loads(call["arguments"])) == (question(page), {"page": page})
        assert (result["call_id"], result["output"]) == (call["call_id"], source(page))
        assert answer["content"][0]["text"] == "".join(ANSWER)


@asynccontextmanager
async def ours(folder, url):
    """Each side gives its way to take a turn, and its way to open a session."""
    handle = partial(run_turn, agent=agent_with(read_page))

    async def take_turn(chat, text):
        submission = await store.submissions.admit(chat, text)
        assert (await store.submissions.wait(submission.id)).state == "completed"

    async with (
        AsyncStore(f"{url}?schema=ebb" if url else folder / "ebb.db") as store,
        Worker(store, handle, concurrency=CHATS),
    ):
        yield take_turn, partial(EbbSession, store)


@asynccontextmanager
async def sdk_sessions(path, url):
    if url:
        engine = create_async_engine(url.replace("://", "+asyncpg://"), pool_size=20)
        try:
            await SQLAlchemySession("first", engine=engine, create_tables=True).get_items()
            yield cache(partial(SQLAlchemySession, engine=engine))
        finally:
            await engine.dispose()
    else:
        yield cache(partial(agents.SQLiteSession, db_path=path))


@asynccontextmanager
async def session_alone(folder, url):
    agent = agent_with(read_page)

    async def take_turn(chat, text):
        result = agents.Runner.run_streamed(agent, text, session=session_of(chat))
        async for _ in result.stream_events():
            pass

    async with sdk_sessions(folder / "alone.db", url) as session_of:
        yield take_turn, session_of


@asynccontextmanager
async def session_in_dbos(folder, url):
    DBOS(config=dbos_config(url or f"sqlite:///{folder / 'dbos.db'}"))
    importlib.reload(dbos_runner)  # its step is registered on import, perhaps with an earlier DBOS
    agent = agent_with(DBOS.step()(read_page))

    @DBOS.workflow()
    async def take_turn(chat, text):
        await dbos_runner.DBOSRunner.run(agent, text, session=session_of(chat))

    try:
        DBOS.launch()
        async with sdk_sessions(folder / "durable.db", url) as session_of:
            yield take_turn, session_of
    finally:
        DBOS.destroy(destroy_registry=True)


def on_its_own_loop(stack, side):
    """DBOS replaces its loop's thread pool, which must not touch the other sides."""
    run = stack.enter_context(asyncio.Runner()).get_loop().run_until_complete
    entered = AsyncExitStack()
    stack.callback(lambda: run(entered.aclose()))
    return run, *run(entered.enter_async_context(side))


@pytest.mark.parametrize("where", ["SQLite", "PostgreSQL over 2 ms"], ids=["sqlite", "postgresql"])
def test_whole_turns(bench, tmp_path, request, where):
    chats, turns, url = bench.size(CHATS, 2), bench.size(5, 2), None
    agents.set_tracing_disabled(True)

    def plan(name, number):
        """The pages that each chat asks for. One turn is enough to warm up."""
        firsts = {f"{name} {number}.{n}": (number * chats + n) * turns for n in range(chats)}
        return {chat: range(n, n + (turns if number else 1)) for chat, n in firsts.items()}

    async def converse(take_turn, chat, pages):
        for page in pages:
            await take_turn(chat, question(page))

    async def all_at_once(take_turn, planned):
        await asyncio.gather(*(converse(take_turn, *each) for each in planned.items()))

    def side(name, number):
        (run, take_turn, session_of), planned = sides[name], plan(name, number)
        for chat in planned:
            session_of(chat)  # the peers' sessions are opened off the clock, and kept
        return partial(run, all_at_once(take_turn, planned))

    def check(name, number, _):
        run, _, session_of = sides[name]
        for chat, pages in plan(name, number).items():
            session = session_of(chat)
            require_turns(run(session.get_items()), pages)
            if isinstance(session, agents.SQLiteSession):
                session.close()

    with ExitStack() as stack:
        if where != "SQLite":
            direct = new_database(request.getfixturevalue("postgres"), "turns")
            url = stack.enter_context(slow_link(direct, NEAR_LINK))
        kinds = {"ours": ours, "session": session_alone, "DBOS": session_in_dbos}
        sides = {name: on_its_own_loop(stack, kind(tmp_path, url)) for name, kind in kinds.items()}
        rounds = bench.size(3, 1, slow=2)
        times = bench.race({name: partial(side, name) for name in sides}, rounds, check)
    slow = None if url else bench.again(times)
    work = f"Whole agent turns, {CHATS} chats, {where}"
    peers = {
        "session": ("the SDK's session", 1 if url else 0.9, 1.3),
        "DBOS": ("DBOS and that session", 2, 4),
    }
    for peer, (beside, target, slow_target) in peers.items():
        row = faster(work, beside, times["ours"], times[peer], target, items=chats * turns)
        bench.report(row.with_slow_syncs(slow["ours"], slow[peer], slow_target) if slow else row)
