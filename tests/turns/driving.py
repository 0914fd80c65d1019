"""Drives turns by hand, as a worker would, and looks at them as a page does."""

import asyncio
from contextlib import suppress

from ebbstore import LeaseLost, Suspended
from ebbstore.integrations.ai_sdk import chat_messages
from tests.turns.frameworks import Tool
from tests.turns.provider import call, results, story

LOG = "".join(f"line {n}\n" for n in range(10_000))
ANSWER = "Let me look.\n\nI will deploy.\n\nAll done."
STORY = [
    *("go", "Let me look.", "read_log()", "send_email()", "logged", "sent"),
    *("I will deploy.", "deploy()", "version 1", "All done."),
]


def ops(happen):
    """The script and the tools of a turn that reads and mails at once, and then deploys."""

    async def read_log() -> str:
        happen("read_log")
        return "logged"

    async def send_email() -> str:
        happen("send_email")
        return "sent"

    async def deploy(version: int) -> str:
        happen("deploy")
        return f"version {version}"

    return [Tool(read_log), Tool(send_email, once=True), Tool(deploy, asks=True)]


def ops_script(messages):
    if story(messages)[-1] == "next":
        return "Ok."
    return {
        0: ["Let me", " look.", call("read_log"), call("send_email")],
        2: ["I will deploy.", call("deploy", version=1)],
        3: "All done.",
    }[len(results(messages))]


def is_429(error):
    return getattr(error, "status_code", None) == 429


async def work(store, handler):
    """One claim. A 429 is retried."""
    attempt = await store.submissions.claim("worker")
    try:
        await handler(attempt)
    except* Suspended:
        pass
    except* Exception as errors:
        if not all(map(is_429, errors.exceptions)):
            raise
        await attempt.requeue()
    else:
        await attempt.complete()


async def finish(store, id, handler, answer=True):
    while not (submission := await store.submissions.get(id)).state.settled:
        for wait in submission.waits:
            await store.submissions.signal(id, wait.name, answer)
        await work(store, handler)
    return submission


async def turn(store, handler, message="go", answer=True, conversation="chat", **options):
    id = (await store.submissions.admit(conversation, message, **options)).id
    return await finish(store, id, handler, answer)


async def start(store, handler):
    attempt = await store.submissions.claim("worker")
    return attempt, asyncio.create_task(handler(attempt))


async def cancel(running):
    running.cancel()
    with suppress(asyncio.CancelledError, LeaseLost):
        await running


async def shown(store, id, text):
    """Waits until a client has this text of the submission's answer."""
    async for submission in store.submissions.follow(id):
        if submission.stream_id:
            break
    said = ""
    async for chunk in store.streams.follow(submission.stream_id):
        said += chunk.data if chunk.type == "text" else ""
        if said.endswith(text):
            return


async def next_prompt(store, handler, provider, conversation="chat"):
    provider.replies("Ok.")
    assert (await turn(store, handler, "next", conversation=conversation)).state == "completed"
    *before, asked = story(provider.prompt)
    assert asked == "next"
    return before


async def parts(store, id):
    """The text and the other chunks that a client holds in the end."""
    found, stream = [], (await store.submissions.get(id)).stream_id
    while stream:
        ((record, some),) = await store.streams.parts([stream])
        found, stream = some + found, record.follows
    text = "".join(part.data for part in found if part.type == "text")
    return text, [part for part in found if part.type != "text"]


async def page(store):
    """The texts on a page, by message."""
    return [
        (message["role"], "".join(p["text"] for p in message["parts"] if p["type"] == "text"))
        for message in await chat_messages(store, "chat")
    ]
