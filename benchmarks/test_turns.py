"""Whole turns of the Agents SDK, beside its own session, with and without DBOS."""

import importlib
import json
import uuid
from contextlib import ExitStack, asynccontextmanager, contextmanager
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
from benchmarks.turns import ANSWER, CHATS, TOKENS, Load, Script, Side, race_turns, worker_on
from ebbstore.integrations.openai_agents import EbbSession, run_turn
from tests.postgres.proxy import slow_link

DURABLE = "DBOS and that session"
everywhere = pytest.mark.parametrize(
    "where", ["SQLite", "PostgreSQL over 2 ms"], ids=["sqlite", "postgresql"]
)


class Scripted(agents.Model):
    def __init__(self, script):
        self._script = script

    def _reply(self, items):
        results = 0
        for item in reversed(items):
            if item.get("role") == "user":
                break
            results += item.get("type") == "function_call_output"
        wanted = self._script.wanted(item["content"], results)
        calls = [function_call("read_page", {"page": p}, call_id=id) for id, p in wanted.items()]
        return calls or [assistant_message(ANSWER, item_id=f"answer_{items[-1]['call_id']}")]

    async def get_response(self, system_instructions, input, *_, **__):
        return agents.ModelResponse(self._reply(input), agents.Usage(), None)

    async def stream_response(self, system_instructions, input, *_, **__):
        reply = self._reply(input)
        tokens = TOKENS if reply[0].type == "message" else []
        place = {"item_id": reply[0].id, "output_index": 0, "content_index": 0, "logprobs": []}
        for number, token in enumerate(tokens):
            yield responses.ResponseTextDeltaEvent(
                type="response.output_text.delta", delta=token, sequence_number=number, **place
            )
        yield responses.ResponseCompletedEvent.model_construct(
            type="response.completed",
            response=responses.Response.model_construct(id="reply", output=reply, usage=None),
            sequence_number=len(tokens),
        )


def agent_with(script, tool):
    agents.set_tracing_disabled(True)
    return agents.Agent(name="reader", model=Scripted(script), tools=[agents.function_tool(tool)])


async def told(session):
    def one(item):
        match item.get("type"), item.get("role"):
            case "function_call", _:
                return "call", item["call_id"], json.loads(item["arguments"])
            case "function_call_output", _:
                return "result", item["call_id"], item["output"]
            case _, "assistant":
                return "assistant", item["content"][0]["text"]
        return item["role"], item["content"]

    return list(map(one, await session.get_items()))


def ours(script, folder, url, followed=False):
    return worker_on(
        f"{url}?schema=ebb" if url else folder / "ebb.db",
        partial(run_turn, agent=agent_with(script, script.tool())),
        lambda store, chat: told(EbbSession(store, chat)),
        followed=followed,
    )


@asynccontextmanager
async def with_sdk_sessions(take_turn, sessions, path, url):
    """A peer's side. It finds each chat's session open, in `sessions`."""
    engine = url and create_async_engine(url.replace("://", "+asyncpg://"), pool_size=20)

    @contextmanager
    def opened(chat):
        name = f"{path.stem} {chat}"  # the peers share a table on PostgreSQL
        if engine:
            sessions[chat] = SQLAlchemySession(name, engine=engine)
        else:
            sessions[chat] = agents.SQLiteSession(name, path)
        try:
            yield
        finally:
            if not engine:
                sessions[chat].close()

    try:
        if engine:
            await SQLAlchemySession("first", engine=engine, create_tables=True).get_items()
        yield Side(take_turn, lambda chat: told(sessions[chat]), opened)
    finally:
        if engine:
            await engine.dispose()


def session_alone(script, folder, url):
    agent, sessions = agent_with(script, script.tool()), {}

    async def take_turn(chat, text):
        result = agents.Runner.run_streamed(agent, text, session=sessions[chat])
        async for _ in result.stream_events():
            pass

    return with_sdk_sessions(take_turn, sessions, folder / "alone.db", url)


@asynccontextmanager
async def session_in_dbos(script, folder, url):
    DBOS(config=dbos_config(url or f"sqlite:///{folder / 'dbos.db'}"))
    importlib.reload(dbos_runner)  # its step is registered on import, perhaps with an earlier DBOS
    agent, sessions = agent_with(script, DBOS.step()(script.tool())), {}

    @DBOS.workflow()
    async def take_turn(chat, text):
        await dbos_runner.DBOSRunner.run(agent, text, session=sessions[chat])

    try:
        DBOS.launch()
        async with with_sdk_sessions(take_turn, sessions, folder / "durable.db", url) as side:
            yield side
    finally:
        DBOS.destroy(destroy_registry=True)


@pytest.fixture
def compare(bench, tmp_path, request, where):
    """`peers` maps a name to its side and its targets, without and with slow syncs."""

    def compare(work, script, load, peers=None, ours=ours):
        peers, url = peers or {DURABLE: (session_in_dbos, 1, 1)}, None
        with ExitStack() as stack:
            if where != "SQLite":
                server = request.getfixturevalue("postgres")
                direct = new_database(server, f"turns_{uuid.uuid4().hex}")
                url = stack.enter_context(slow_link(direct, NEAR_LINK))
            kinds = {"ours": ours} | {name: kind for name, (kind, *_) in peers.items()}
            sides = {name: kind(script, tmp_path, url) for name, kind in kinds.items()}
            rounds = bench.size(7, 1) if load.chats == 1 else bench.size(3, 1, slow=2)
            times = race_turns(bench, sides, script, load, rounds)
        slow = None if url else bench.again(times)
        title, items = f"Whole agent turns, {work}, {where}", load.chats * load.turns
        for peer, (_, target, slow_target) in peers.items():
            row = faster(title, peer, times["ours"], times[peer], target, items=items)
            bench.report(
                row.with_slow_syncs(slow["ours"], slow[peer], slow_target) if slow else row
            )

    return compare


@everywhere
def test_whole_turns(bench, compare, where):
    peers = {
        "the SDK's session": (session_alone, 0.9 if where == "SQLite" else 1, 1.3),
        DURABLE: (session_in_dbos, 2, 4),
    }
    compare(f"{CHATS} chats", Script(), Load(bench.size(CHATS, 2), bench.size(5, 2)), peers)


@everywhere
def test_one_chat_alone(bench, compare):
    compare("one chat", Script(), Load(1, bench.size(5, 2)))


@cache
def real_outputs():
    entries = [entry for each in history.transcripts().values() for entry in each]
    return [item["output"] for item in history.as_items(entries, 0) if "output" in item]


def real_output(page):
    return f"{page}: {real_outputs()[page % len(real_outputs())]}"


@everywhere
def test_after_many_turns(bench, compare):
    """Each side takes the earlier turns itself. Real results are used where there are any."""
    kind, script = ("real", Script(result=real_output)) if real_outputs() else ("8 KB", Script())
    load = Load(1, bench.size(3, 1), earlier=bench.size(200, 2))
    compare(f"one chat after 200 turns with {kind} results", script, load)


@everywhere
@pytest.mark.parametrize(
    ("how", "calls", "chats"),
    [("at once", (8,), CHATS), ("in a row", (1,) * 8, CHATS // 2)],
    ids=["parallel", "serial"],
)
def test_eight_tool_calls(bench, compare, how, calls, chats):
    compare(f"{chats} chats, eight calls {how}", Script(calls), Load(bench.size(chats, 2), 1))


@everywhere
def test_followed_answers(bench, compare):
    """DBOS's runner cannot stream, so only our side has followers to serve."""
    load = Load(bench.size(CHATS, 2), bench.size(3, 2))
    compare(f"{CHATS} chats, each followed", Script(), load, ours=partial(ours, followed=True))
