"""The example chat, with a model that stops in mid-answer until the file CHAT_GATE exists."""

import asyncio
import os
from pathlib import Path

from fastapi import Request
from starlette.routing import Route

from ebbstore.web import stream_response, submission_response
from examples.chat import app as chat

FIRST, SECOND = [f"{n} " for n in range(20)], [f"\r\n{n}" for n in range(20)]


async def model(prompt, files):
    for token in [prompt, *FIRST]:
        yield token
    while not os.path.exists(os.environ["CHAT_GATE"]):
        await asyncio.sleep(0.01)
    for token in SECOND:
        yield token


async def stream(request: Request):
    return await stream_response(chat.store, request, request.path_params["id"])


async def noting_the_process(*args):
    Path(os.environ["CHAT_GATE"]).with_name("sender").write_text(str(os.getpid()))
    return await submission_response(*args)


chat.model, chat.submission_response = model, noting_the_process
app = chat.app
app.router.routes.insert(0, Route("/streams/{id}", stream))
