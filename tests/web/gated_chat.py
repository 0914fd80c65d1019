"""The example chat. After the word "wait", its model stops until the file CHAT_GATE exists."""

import asyncio
import os
from pathlib import Path

import app as chat
import assistant
from fastapi import Request
from starlette.routing import Route

from ebbstore.demo.scripted_model import Scripted, call
from ebbstore.web import stream_response


class Gated(Scripted):
    async def stream_response(self, *args, **options):
        async for event in super().stream_response(*args, **options):
            yield event
            while getattr(event, "delta", "").strip() == "wait" and not GATE.exists():
                await asyncio.sleep(0.05)


def reply(items):
    """The script's own words, up to its speech. Asked "aloud", it announces three calls first."""
    said = assistant.reply(items)
    if "aloud" in str([item for item in items if item.get("role") == "user"][-1]):
        script = [
            ["First.", call("search", query="1")],
            ["May I?", call("send_email", to="ada", text="hi")],
            ["Again.", call("search", query="2")],
        ]
        said = [*script, said][sum("output" in item for item in items)]
    return said.partition(" of this chat")[0] if isinstance(said, str) else said


async def stream(request: Request):
    return await stream_response(chat.store, request, request.path_params["id"])


GATE = Path(os.environ["CHAT_GATE"])
assistant.agent.model = Gated(reply)
app = chat.app
app.router.routes.insert(0, Route("/streams/{id}", stream))
