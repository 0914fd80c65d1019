"""A chat whose answers survive a reload, a double send and the death of a process.

Run it with `python examples/chat/app.py`. It has no accounts, so it listens on loopback only,
and a chat's random id is all that guards it.
"""

import argparse
import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI, File, Form, HTTPException, Request, Response, UploadFile
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles

import ebbstore
from ebbstore import AsyncAttempt, AsyncStore, Attachment, Entry, Ref, Submission, Worker
from ebbstore.web import submission_response

HERE = Path(__file__).parent
# Short, so that the answer of a killed process restarts while you watch.
LEASE = timedelta(seconds=3)
STATUS = {
    ebbstore.InvalidInput: 400,
    ebbstore.NotFound: 404,
    ebbstore.Conflict: 409,
    ebbstore.Erased: 410,
    ebbstore.ValueExpired: 410,
    ebbstore.LimitExceeded: 413,
}

store = AsyncStore(os.environ.get("CHAT_STORE", "chat.db"))


async def model(prompt: str, files: list[str]) -> AsyncIterator[str]:
    """Stands in for a language model."""
    attached = f"You attached {', '.join(files)}.\n\n" if files else ""
    reply = (
        f"You said: {prompt}\n\n{attached}I am a script, so I have no opinion on that. But each "
        "of these words was on disk before you saw it. Reload the page while I talk, and I carry "
        "on where I was. Kill my process, and another one starts this answer again. The search "
        "above returned too much to keep for ever: in a week only its preview will be left."
    )
    for token in re.findall(r"\s*\S+", reply):
        yield token
        await asyncio.sleep(0.06)


def search(prompt: str) -> str:
    """Stands in for a tool with a large output."""
    return "".join(f"result {n:4} of 2000 for {prompt[:40]!r}\n" for n in range(1, 2001))


async def answer(attempt: AsyncAttempt) -> None:
    submission = attempt.submission
    prompt = str(await store.values.read(submission.message))
    # With a key, a second attempt does not record the output twice.
    await attempt.record(
        search(prompt), tool="search", key=f"search {submission.id}", meta={"turn": submission.id}
    )
    # The attempt's outcome ends the stream, in the same commit.
    stream = await attempt.stream()
    async for token in model(prompt, [ref.name or "a file" for ref in submission.attachments]):
        await stream.append(token)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with store, Worker(store, answer, concurrency=8, lease=LEASE):
        yield


async def refuse(request: Request, error: Exception) -> Response:
    status = next(code for kind, code in STATUS.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, status)


app = FastAPI(lifespan=lifespan, openapi_url=None)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
for kind in STATUS:
    app.add_exception_handler(kind, refuse)


async def entries(chat: str) -> AsyncIterator[Entry]:
    last = None
    while page := await store.conversations.timeline(chat, after=last):
        for last in page:
            yield last


async def own_submission(chat: str, id: str) -> Submission:
    submission = await store.submissions.get(id)
    if submission.conversation != chat:
        raise HTTPException(404, "This chat has no such message.")
    return submission


async def describe(submission: Submission) -> dict[str, object]:
    return {
        "id": submission.id,
        "text": await store.values.read(submission.message),
        "files": [{"name": ref.name, "size": ref.size} for ref in submission.attachments],
    }


async def download(ref: Ref, media_type: str, disposition: str) -> Response:
    headers = {
        "Content-Disposition": disposition,
        "Content-Length": str(ref.size),
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(await store.values.open(ref), 200, headers, media_type)


@app.get("/chats/{chat}/messages")
async def messages(chat: str) -> list[dict[str, object]]:
    ids = [entry.id async for entry in entries(chat) if entry.kind == "submission"]
    return [await describe(await store.submissions.get(id)) for id in ids]


@app.put("/chats/{chat}/messages/{key}")
async def send(
    chat: str,
    key: str,
    text: Annotated[str, Form()],
    files: Annotated[list[UploadFile], File(default_factory=list)],
) -> dict[str, object]:
    attachments = [
        Attachment(file.file, file.content_type or Attachment.media_type, file.filename or None)
        for file in files
    ]
    text = text.replace("\r\n", "\n")  # a form sends each line break as CRLF
    admitted = await store.submissions.admit(chat, text, attachments=attachments, key=key)
    return await describe(admitted)


@app.get("/chats/{chat}/messages/{id}/answer")
async def watch(chat: str, id: str, request: Request) -> Response:
    await own_submission(chat, id)
    return await submission_response(store, request, id)


@app.get("/chats/{chat}/messages/{id}/files/{number}")
async def attachment(chat: str, id: str, number: int) -> Response:
    refs = (await own_submission(chat, id)).attachments
    if not 0 <= number < len(refs):
        raise HTTPException(404, "This message has no such file.")
    # Never shown under its own media type, or an uploaded page would run as this site.
    disposition = f"attachment; filename*=UTF-8''{quote(refs[number].name or 'file', safe='')}"
    return await download(refs[number], Attachment.media_type, disposition)


@app.get("/chats/{chat}/outputs")
async def outputs(chat: str) -> list[dict[str, object]]:
    """Previews come from the log, so this loads no output."""
    return [
        {
            "id": entry.id,
            "turn": entry.meta["turn"],
            "tool": entry.tool,
            "size": entry.ref.size,
            "preview": entry.ref.preview,
            "expired": entry.expired,
        }
        async for entry in entries(chat)
        if entry.kind == "output" and entry.ref and entry.meta
    ]


@app.get("/chats/{chat}/outputs/{id}")
async def full_output(chat: str, id: str) -> Response:
    output = await store.outputs.get(id)
    if output.conversation != chat:
        raise HTTPException(404, "This chat has no such output.")
    return await download(output.ref, "text/plain", "inline")


@app.post("/chats/{chat}/abort", status_code=204)
async def abort(chat: str) -> None:
    await store.conversations.abort(chat)


@app.delete("/chats/{chat}", status_code=204)
async def delete(chat: str) -> None:
    await store.conversations.erase(chat)


app.mount("/", StaticFiles(directory=HERE / "page", html=True))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="CHAT_STORE names the store.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=2, help="how many processes to run")
    options = parser.parse_args()
    uvicorn.run("app:app", host="127.0.0.1", port=options.port, workers=options.workers)
