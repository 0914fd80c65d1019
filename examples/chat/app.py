"""A chat whose answers survive a reload, a double send and the death of a process.

Run it with `python examples/chat/app.py`. It has no sign-in, so it listens on loopback only.
"""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import uvicorn
from assistant import agent
from fastapi import Cookie, Depends, FastAPI, File, Form, Request, Response, UploadFile
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles

import ebbstore
from ebbstore import AsyncAttempt, AsyncStore, Attachment, NotFound, Ref, Submission, Worker
from ebbstore.integrations.openai_agents import run_turn
from ebbstore.web import conversation_response, stream_response

# Short, so that the answer of a killed process restarts while you watch.
LEASE = timedelta(seconds=3)
# Set CHAT_REVEAL_TOOLS=1 only if users may read all that the tools are given and return.
REVEAL_TOOLS = os.environ.get("CHAT_REVEAL_TOOLS") == "1"
STATUS = {
    ebbstore.InvalidInput: 400,
    ebbstore.NotFound: 404,
    ebbstore.Conflict: 409,
    ebbstore.Erased: 410,
    ebbstore.ValueExpired: 410,
    ebbstore.LimitExceeded: 413,
    ebbstore.StorageError: 503,
}

store = AsyncStore(os.environ.get("CHAT_STORE", "chat.db"))


async def answer(attempt: AsyncAttempt) -> None:
    await run_turn(attempt, agent, run_config={"tracing_disabled": True})


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with store, Worker(store, answer, concurrency=8, lease=LEASE):
        yield


async def refuse(request: Request, error: Exception) -> Response:
    status = next(code for kind, code in STATUS.items() if isinstance(error, kind))
    detail = str(error) if status < 500 else "The store is away."  # its text may name a path
    return JSONResponse({"detail": detail}, status)


app = FastAPI(lifespan=lifespan, openapi_url=None)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
for kind in STATUS:
    app.add_exception_handler(kind, refuse)

# The page makes up a random name for its browser. Put your own sign-in here.
User = Annotated[str, Cookie(alias="chat_user", min_length=1)]


async def own_chat(chat: str, user: User) -> str:
    """Let only its owner reach a chat. The first to ask for one, even to read, becomes that."""
    try:
        await store.conversations.take(chat, user)
    except ebbstore.Conflict:
        raise NotFound("You have no such chat.") from None
    return chat


Chat = Annotated[str, Depends(own_chat)]


async def own_turn(chat: Chat, id: str) -> Submission:
    turn = await store.submissions.get(id)
    if turn.conversation != chat:
        raise NotFound("This chat has no such message.")
    return turn


Turn = Annotated[Submission, Depends(own_turn)]


@app.get("/chats")
async def chats(user: User) -> list[dict[str, str | None]]:
    """The most recent chats. One that was only opened has no title, and is left out."""
    found, last = list[dict[str, str | None]](), None
    while len(found) < 100 and (
        page := await store.conversations.list(owner=user, order="recent", after=last)
    ):
        found += [{"id": chat.id, "title": chat.title} for chat in page if chat.title]
        last = page[-1]
    return found


@app.get("/chats/{chat}/events")
async def events(chat: Chat, request: Request) -> Response:
    return await conversation_response(store, request, chat, reveal_tools=REVEAL_TOOLS)


@app.get("/chats/{chat}/streams/{id}")
async def chunks(chat: Chat, id: str, request: Request) -> Response:
    """An answer's text and calls in the order in which they came, even long after its end."""
    if (await store.streams.get(id)).conversation != chat:
        raise NotFound("This chat has no such answer.")
    return await stream_response(store, request, id)


@app.put("/chats/{chat}/messages/{key}")
async def send(
    chat: Chat,
    key: str,  # one key, one answer, however often it is sent
    files: Annotated[list[UploadFile], File(default_factory=list)],
    keep: Annotated[list[int], Form(default_factory=list)],  # files of the one that it replaces
    text: Annotated[str, Form()] = "",
    replaces: Annotated[str, Form()] = "",
) -> dict[str, str]:
    text = text.replace("\r\n", "\n").strip()  # a form sends each line break as CRLF
    attachments = [
        Attachment(file.file, file.content_type or Attachment.media_type, file.filename or None)
        for file in files
    ]
    async with store.batch():
        if replaces:
            old = await own_turn(chat, replaces)
            attachments[:0] = [
                Attachment(await store.values.read(ref), ref.media_type, ref.name)
                for number, ref in enumerate(old.attachments)
                if number in keep
            ]
            # If this edit is a repeat, a second rewind would hide what the first one sent.
            shown = await store.conversations.timeline(chat, after=old.position - 1, limit=1)
            if shown and shown[0].id == old.id:
                await store.conversations.rewind(chat, to=old.id)
        if not text and not attachments:
            raise ebbstore.InvalidInput("Write a message or choose a file first.")
        found = await store.conversations.get(chat)
        if found and not found.title:
            title = text or attachments[0].name or "A file"
            await store.conversations.update(chat, title=title[:60])
        turn = await store.submissions.admit(
            chat, text, attachments=attachments, key=key, meta={"key": key}
        )
    return {"id": turn.id}


@app.post("/chats/{chat}/messages/{id}/stop")
async def stop(turn: Turn) -> None:
    await store.submissions.abort(turn.id)


@app.post("/chats/{chat}/messages/{id}/approval")
async def decide(
    turn: Turn, signal: Annotated[str, Form()], approved: Annotated[bool, Form()]
) -> None:
    await store.submissions.signal(turn.id, signal, approved)


@app.delete("/chats/{chat}")
async def delete(chat: str, user: User) -> None:
    with suppress(ebbstore.Erased):  # the request is a repeat
        await store.conversations.erase(await own_chat(chat, user))


@app.get("/chats/{chat}/messages/{id}/files/{number}")
async def attachment(turn: Turn, number: int) -> Response:
    if not 0 <= number < len(turn.attachments):
        raise NotFound("This message has no such file.")
    ref = turn.attachments[number]
    # Never shown under its own media type, or an uploaded page would run as this site.
    disposition = f"attachment; filename*=UTF-8''{quote(ref.name or 'file', safe='')}"
    return await download(ref, Attachment.media_type, disposition)


@app.get("/chats/{chat}/outputs/{id}")
async def full_output(chat: Chat, id: str) -> Response:
    output = await store.outputs.get(id)
    if output.conversation != chat or not REVEAL_TOOLS:
        raise NotFound("This chat has no such output.")
    return await download(output.ref, "text/plain", "inline")


async def download(ref: Ref, media_type: str, disposition: str) -> Response:
    headers = {
        "Content-Disposition": disposition,
        "Content-Length": str(ref.size),
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(await store.values.open(ref), 200, headers, media_type)


app.mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="CHAT_STORE names the store.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=2, help="how many processes to run")
    options = parser.parse_args()
    # By default uvicorn kills a process whose imports take five seconds, as on a busy machine.
    uvicorn.run(
        "app:app", port=options.port, workers=options.workers, timeout_worker_healthcheck=60
    )
