import asyncio
from contextlib import asynccontextmanager

from fastapi import Body, FastAPI, Request
from fastapi.responses import PlainTextResponse

from ebbstore import AsyncStore, Conflict, Erased, InvalidInput, LimitExceeded, Worker
from ebbstore.web import submission_response

store = AsyncStore("chat.db")


async def answer(attempt):  # runs again, from the start, if its process dies
    prompt = await store.values.read(attempt.submission.message)
    stream = await attempt.stream()
    for word in prompt.split():  # your model's tokens go here
        await stream.append(word + " ")
        await asyncio.sleep(0.05)


@asynccontextmanager
async def lifespan(app):  # a deploy lets running answers finish and leaves the rest queued
    async with store, Worker(store, answer, concurrency=8):
        yield


app = FastAPI(lifespan=lifespan)
for refusal, status in {InvalidInput: 400, Conflict: 409, Erased: 410, LimitExceeded: 413}.items():
    app.add_exception_handler(refusal, lambda _, e, s=status: PlainTextResponse(str(e), s))


@app.post("/chats/{chat}")
async def send(chat: str, text: str = Body(), key: str = Body()):  # one key, one answer
    return {"id": (await store.submissions.admit(chat, text, key=key)).id}


@app.get("/answers/{id}")
async def watch(id: str, request: Request):  # for EventSource; check your user's access here
    return await submission_response(store, request, id)
