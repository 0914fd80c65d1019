import asyncio
from contextlib import asynccontextmanager

from fastapi import Body, Depends, FastAPI, Request
from fastapi.responses import PlainTextResponse

from ebbstore import AsyncStore, Conflict, Erased, InvalidInput, LimitExceeded, NotFound, Worker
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
STATUS = {InvalidInput: 400, NotFound: 404, Conflict: 409, Erased: 410, LimitExceeded: 413}
for refusal, status in STATUS.items():
    app.add_exception_handler(refusal, lambda _, e, s=status: PlainTextResponse(str(e), s))


def signed_in():  # put your own sign-in here
    return "ada"


@app.post("/chats/{chat}")  # one key, one answer
async def send(chat: str, text: str = Body(), key: str = Body(), user: str = Depends(signed_in)):
    await store.conversations.take(chat, user)  # raises Conflict if it is another user's
    return {"id": (await store.submissions.admit(chat, text, key=key)).id}


@app.get("/answers/{id}")
async def watch(id: str, request: Request, user: str = Depends(signed_in)):  # for EventSource
    await store.conversations.take((await store.submissions.get(id)).conversation, user)
    return await submission_response(store, request, id)
