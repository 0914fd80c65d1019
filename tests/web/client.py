"""A client that reads a response as the HTML standard tells EventSource to."""

import asyncio
import json
import re
from typing import NamedTuple

from starlette.requests import Request


class Event(NamedTuple):
    name: str
    data: object
    id: str


class Parser:
    def __init__(self):
        self.last_id = self._id = self._name = self._rest = ""
        self._data = []

    def feed(self, data):
        *lines, self._rest = re.split("\r\n|\r|\n", self._rest + data.decode(errors="replace"))
        for line in lines:
            field, _, value = line.partition(":")
            value = value.removeprefix(" ")
            if field == "data":
                self._data.append(value)
            elif field == "event":
                self._name = value
            elif field == "id":
                self._id = value
            elif not line:
                self.last_id, name, data = self._id, self._name, self._data
                self._name, self._data = "", []
                if data:
                    yield Event(name or "message", json.loads("\n".join(data)), self.last_id)


class Connection:
    """Runs a response as an ASGI server would. It is sent only as fast as it is read."""

    def __init__(self, response, scope):
        self.status, self.headers = response.status_code, response.headers
        self.parser = Parser()
        self._bodies, self._gone = asyncio.Queue(), asyncio.Event()

        async def receive():
            await self._gone.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            if message.get("more_body"):
                self._bodies.put_nowait(message["body"])
                await self._bodies.join()

        self._serving = asyncio.create_task(response(scope, receive, send))
        self._serving.add_done_callback(lambda _: self._bodies.put_nowait(None))

    async def take(self, count=None):
        """The next events, by default all up to the response's end."""
        events = []
        async with asyncio.timeout(20):
            while count is None or len(events) < count:
                if (body := await self._bodies.get()) is None:
                    await self._serving
                    break
                self._bodies.task_done()
                events += self.parser.feed(body)
        return events

    async def read(self, count=None):
        return [event[:2] for event in await self.take(count)]

    async def close(self):
        self._gone.set()
        await asyncio.wait_for(self._serving, 20)


async def connect(respond, store, id, cursor=None, **options):
    headers = [] if cursor is None else [(b"last-event-id", cursor.encode())]
    scope = {"type": "http", "method": "GET", "headers": headers}
    return Connection(await respond(store, Request(scope), id, **options), scope)


def chunks(*texts):
    return [("chunk", text) for text in texts]


def end(state, error=None):
    return ("end", {"state": state, "error": error})


def result(content, kind="text", media_type="text/plain", preview=None):
    return (
        "result",
        {"kind": kind, "media_type": media_type, "content": content, "preview": preview},
    )


async def write(writer, *texts):
    for text in texts:
        await writer.append(text)
    await writer.flush()
    return writer


AWKWARD_CHUNKS = [
    " leading space",
    "CR\r",
    "\nLF\r\n",
    "",
    "data: forged",
    '\n\nevent: end\ndata: {"state": "completed"}\nid: 0\nretry: 1\n\n',
    ": comment",
    "\ufeff\x00\x85\u2028",
    '🙂 \\n " ',
    "\ud83d",
    "\ude42 \udcff",
]
