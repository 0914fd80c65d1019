"""What the adapter refuses, and requests that race. These need no Node."""

import asyncio
import json

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from ebbstore import AsyncStore, InvalidInput, Limits
from ebbstore.integrations.ai_sdk import chat_messages, chat_response, read_chat, resume_response
from tests.ai_sdk.pages import INTERRUPTED, said

pytestmark = pytest.mark.anyio


def body(*parts, text="Q", message_id="m1", role="user", **more):
    message = {"id": message_id, "role": role, "parts": parts or [{"type": "text", "text": text}]}
    return {"id": "chat", "messages": [message], **more}


def file(url="data:,hi", **more):
    return {"type": "file", "url": url, "mediaType": "text/plain", **more}


async def read(data, media_type=b"application/json; charset=utf-8", **options):
    async def receive():
        encoded = data if isinstance(data, bytes) else json.dumps(data).encode()
        return {"type": "http.request", "body": encoded}

    scope = {"type": "http", "headers": [(b"content-type", media_type)]}
    return await read_chat(Request(scope, receive), **options)


async def post(store, data, **options):
    return await chat_response(store, await read(data), **options)


async def refusal(call):
    with pytest.raises(HTTPException) as refused:
        await call
    return f"{refused.value.status_code} {refused.value.detail}"


async def chunks(response):
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    await response({"type": "http", "method": "GET"}, asyncio.Event().wait, send)
    lines = b"".join(sent).decode().split("\n\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not JSON"),
        (b"\xff{", "not JSON"),
        pytest.param(b"[" * 100_000, "not JSON", id="deep"),
        ([], "The body must be an object"),
        (body(id=None), "id must be"),
        (body(id=""), "id must not be empty"),
        (body(trigger=[]), "trigger must be"),
        (body(messages={}), "messages must be an array"),
        (body(messages=[]), "messages must not be empty"),
        (body(messages=["hi"]), "The last message must be an object"),
        (body(role="system"), "must be the user's"),
        (body(role="assistant"), "or answer an approval"),
        (body(message_id=7), "message's id must be"),
        (body(messages=[{"id": "1", "role": "user", "content": "Q"}]), "parts must be an array"),
        (body("Q"), "Each part must be an object"),
        (body({"type": "tool-pay"}), '"text" or "file"'),
        (body(text=None), "text must be a string"),
        (body(text=""), "no text and no file"),
        (body(file(None)), "url must be a string"),
        (body(file("/uploads/a,b.png")), "fetches nothing"),
        (body(file("data:text/plain")), "must be a data: URL"),
        (body(file("data:;base64,a$b=")), "cannot be decoded"),
        (body(file("data:,\udcff")), "cannot be decoded"),
        (body(file(mediaType=1)), "mediaType must be"),
        (body(file(filename=["x"])), "filename must be"),
    ],
)
async def test_a_bad_body_is_refused_by_name(data, reason):
    refused = await refusal(read(data))
    assert refused.startswith("400") and reason in refused


async def test_a_form_and_a_large_body_are_refused():
    assert (await refusal(read(body(), b"text/plain"))).startswith("415")
    assert await refusal(read(body(), max_bytes=9)) == "413 The body has more than 9 bytes."


async def test_only_the_last_message_is_admitted_with_the_hosts_options(astore):
    texts = [{"type": "text", "text": text} for text in "ab"]
    data = body(*texts, file("data:,a%20b", mediaType=""), model="small")
    data["messages"].insert(0, {"id": "0", "role": "system", "parts": texts})
    chat = await read(data)
    meta = {"model": chat.body["model"]}
    await chat_response(astore, chat, conversation="ada/chat", queue="gpu", meta=meta)
    (entry,) = await astore.conversations.timeline("ada/chat")
    submission = await astore.submissions.get(entry.id)
    (ref,) = submission.attachments
    assert (entry.value, entry.meta["model"], submission.queue) == ("a\n\nb", "small", "gpu")
    assert (await astore.values.read(ref), ref.media_type) == (b"a b", "application/octet-stream")


async def test_stale_and_contradicting_messages_are_refused(astore):
    await post(astore, body())
    await post(astore, body(message_id="m2"))
    assert "409 This message's id" in await refusal(post(astore, body(text="Other")))
    await post(astore, body(text="Edited", messageId="m1"))
    for stale in (body(), body(message_id="m2", trigger="regenerate-message")):
        assert "409 This message has since" in await refusal(post(astore, stale))
    await astore.messages.append("chat", "user", "Imported")
    id = (await chat_messages(astore, "chat"))[-1]["id"]
    edit = body(message_id=id, messageId=id)
    assert "409 Only a message" in await refusal(post(astore, edit))
    assert said(await chat_messages(astore, "chat")) == ["Edited", "", "Imported"]
    await astore.conversations.erase("chat")
    assert (await refusal(post(astore, body()))).startswith("410")


async def test_a_chat_whose_erasure_was_interrupted_refuses_at_once(astore, store):
    def interrupt(*_):
        raise KeyboardInterrupt

    await astore.conversations.take("chat", "ada")
    await post(astore, body())
    with pytest.raises(KeyboardInterrupt):
        store.conversations.erase_owner("ada", progress=interrupt)
    for data in body(message_id="m2"), body(text="Edited", messageId="m1"):
        assert (await refusal(post(astore, data))).startswith("410")


async def test_an_erased_chat_has_no_history_and_nothing_to_resume(astore):
    await post(astore, body())
    await astore.conversations.erase("chat")
    assert await chat_messages(astore, "chat") == []
    assert (await resume_response(astore, "chat")).status_code == 204


async def test_an_edit_that_is_refused_rewinds_nothing(url):
    async with AsyncStore(url, limits=Limits(attachments=1)) as store:
        await post(store, body())
        assert (await refusal(post(store, body(file(), file(), messageId="m1")))).startswith("413")
        assert said(await chat_messages(store, "chat")) == ["Q"]


async def test_regenerating_a_message_that_never_arrived_admits_it(astore):
    await post(astore, body(trigger="regenerate-message"))
    await post(astore, body())
    assert len(await astore.submissions.list()) == 1


@pytest.mark.parametrize("call", ["rewind", "commit"])
async def test_two_requests_that_replace_one_turn_share_an_answer(astore, url, monkeypatch, call):
    again = body(trigger="regenerate-message")
    await post(astore, body())
    owner, name = (
        (astore.conversations, "rewind") if call == "rewind" else (astore.submissions, "admit")
    )
    original = getattr(owner, name)

    async def overtaken(*args, **options):
        result = await original(*args, **options)
        if len(await astore.submissions.list()) == 1:
            async with AsyncStore(url, scheduler=False) as other:
                await post(other, again)
        return result

    monkeypatch.setattr(owner, name, overtaken)
    await post(astore, again)
    assert [each.state for each in await astore.submissions.list()] == ["aborted", "queued"]
    assert said(await chat_messages(astore, "chat")) == ["Q"]


async def test_the_history_and_edits_reach_past_a_page(astore):
    await post(astore, body())
    async with astore.batch():
        for n in range(150):
            await astore.messages.append("chat", "assistant", str(n))
    assert said(await chat_messages(astore, "chat", limit=120)) == [*map(str, range(30, 150))]
    await post(astore, body(text="Edited", messageId="m1"))
    assert said(await chat_messages(astore, "chat")) == ["Edited"]


async def test_an_errors_text_is_sent_on_request(astore):
    response = await post(astore, body(), reveal_error=True)
    await (await astore.submissions.claim("worker")).fail("No credit")
    assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
    assert (await chunks(response))[-1] == {"type": "error", "errorText": "No credit"}


async def test_a_store_that_closes_interrupts_the_answer(astore):
    response = await post(astore, body())
    await astore.close()
    assert await chunks(response) == [{"type": "error", "errorText": INTERRUPTED}]


async def test_wrong_arguments_are_named(astore, store):
    with pytest.raises(InvalidInput, match="store must be an AsyncStore"):
        await resume_response(store, "chat")
    with pytest.raises(InvalidInput, match="or read_chat returns"):
        await chat_response(astore, body())
    assert (await refusal(resume_response(astore, "x" * 300))).startswith("413")
