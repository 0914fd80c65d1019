"""A scripted turn, and what a user sees of it."""

from contextlib import suppress

from agents import Agent, GuardrailFunctionOutput, function_tool, output_guardrail
from openai.types.responses import Response, ResponseCompletedEvent

from ebbstore import Suspended
from ebbstore.demo.scripted_model import Scripted, call
from ebbstore.integrations.openai_agents import EbbSession, at_most_once, run_turn

QUIET = {"tracing_disabled": True}
CARD = "4111-1111"
LOG = "".join(f"line {n}\n" for n in range(10_000))
ANSWER = "Let me look.\n\nI will deploy.\n\nAll done."
HISTORY = [
    *("go", "Let me look.", "read_log()", "send_email()", "result", "result"),
    *("I will deploy.", "deploy()", "result", "All done."),
]


@output_guardrail
def no_cards(context, agent, output):
    return GuardrailFunctionOutput(None, tripwire_triggered=CARD in str(output))


class RateLimit(Exception):
    pass


class Unstreamed(Scripted):
    """Sends each response in one event, so that it may hold a hosted server's items."""

    async def stream_response(self, *args, **options):
        response = Response.model_construct(
            id="r", output=(await self.get_response(*args, **options)).output
        )
        yield ResponseCompletedEvent.model_construct(type="response.completed", response=response)


def results(items):
    """Those of the last turn."""
    start = max(n for n, item in enumerate(items) if item.get("role") == "user")
    return [item["output"] for item in items[start:] if "output" in item]


def ops_agent(happen):
    """It reads and mails at once, and then deploys. `happen` hears of each thing, and may raise."""

    @function_tool
    async def read_log() -> str:
        happen("read_log")
        return LOG

    @at_most_once
    @function_tool
    async def send_email() -> str:
        happen("send_email")
        return "sent"

    @function_tool(needs_approval=True)
    async def deploy() -> dict:
        happen("deploy")
        return {"version": 2}

    def reply(items):
        happen(f"model {(done := len(results(items)))}")
        return {
            0: ["Let me look.", call("read_log"), call("send_email")],
            2: ["I will deploy.", call("deploy")],
            3: "All done.",
        }[done]

    return Agent(name="ops", model=Scripted(reply), tools=[read_log, send_email, deploy])


def scripted(*replies, seen=None, **options):
    """An agent whose nth reply follows n results."""

    def reply(items):
        if seen is not None:
            seen.append(items)
        return replies[len(results(items))]

    return Agent(**{"name": "bot", "model": Scripted(reply)} | options)


async def work(store, agent, **options):
    """One claim, as a worker that retries a RateLimit handles it. The result, if it ended."""
    attempt = await store.submissions.claim("worker")
    with suppress(Suspended):
        try:
            run = await run_turn(attempt, agent, **{"run_config": QUIET} | options)
        except RateLimit:
            await attempt.requeue()
        else:
            await attempt.complete()
            return run
    return None


async def finish(store, id, agent, answer=True, **options):
    run = None
    while not (submission := await store.submissions.get(id)).state.settled:
        for wait in submission.waits:
            await store.submissions.signal(id, wait.name, answer)
        run = await work(store, agent, **options)
    return run


async def turn(store, agent, message="go", answer=True, **options):
    id = (await store.submissions.admit("chat", message)).id
    return await finish(store, id, agent, answer, **options)


def brief(item):
    if content := item.get("content"):
        return content if isinstance(content, str) else content[0]["text"]
    return f"{item['name']}()" if "name" in item else "result" if "output" in item else item["type"]


async def history(store, conversation="chat"):
    return [brief(item) for item in await EbbSession(store, conversation).get_items()]


async def next_prompt(store):
    """What the model reads in a further turn, with each result in full."""
    seen = []
    await turn(store, scripted("Ok.", seen=seen), "next")
    return [item.get("output") or brief(item) for item in seen[0]]


async def chunks(store, id):
    """What a client holds in the end."""
    found, stream = [], (await store.submissions.get(id)).stream_id
    while stream:
        found[:0] = [chunk async for chunk in store.streams.follow(stream)]
        stream = (await store.streams.get(stream)).follows
    return found


async def check_whole_and_once(store, id):
    """The turn of `ops_agent` looks as if nothing had gone wrong."""
    assert (await store.submissions.get(id)).state == "completed"
    assert await history(store) == HISTORY
    streamed = await chunks(store, id)
    assert "".join(chunk.data for chunk in streamed if chunk.type == "text") == ANSWER
    assert [chunk.type for chunk in streamed if chunk.type != "text"] == [
        *("tool_call", "tool_call", "tool_result", "tool_result"),
        *("tool_call", "approval_request", "approval", "tool_result"),
    ]
    entries = await store.conversations.timeline("chat")
    assert "".join(entry.value for entry in entries if entry.kind == "stream") == ANSWER
    names = [e.tool or e.role for e in entries if e.kind in ("message", "output")]
    shown = sorted(name for name in names if name not in ("session", "function_call"))
    assert shown == ["approval", "approval_request", "deploy", "read_log", "send_email"], shown
    assert [entry.id for entry in entries if entry.kind == "submission"] == [id]
