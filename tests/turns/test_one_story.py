"""After any sequence of events, the page and the model's next prompt tell the same story."""

import os
import random
import re
from itertools import count

import pytest

from tests.turns.driving import cancel, next_prompt, ops, page, shown, start, work
from tests.turns.provider import STALL, call, results, text_of

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only]
SEEDS = range(int(os.environ.get("EBBSTORE_SEEDS", 12)))
EVENTS = ["send"] * 3 + ["queue", "edit", "stop", "approve", "approve", "retract"]
EVENTS += ["cut_off", "expire"]


def words(texts):
    return re.findall(r"[QNA]\d+", " ".join(texts))


class Chat:
    """Question Qn gets a note Nn with a call, if it asks for one, and then the answer An."""

    def __init__(self, store, clock, provider, handler, draw):
        self.store, self.clock, self.handler, self.draw = store, clock, handler, draw
        self.numbers, self.stalls, self.done = count(), False, []
        provider.script = self.script

    def script(self, messages):
        kind, number = text_of([m for m in messages if m["role"] == "user"][-1]).split(" Q")
        if kind != "plain" and not results(messages):
            return [f"N{number}", call(kind, **{"version": 1} if kind == "deploy" else {})]
        return [f"A{number}", STALL] if self.stalls else f"A{number}"

    async def entries(self, kind):
        timeline = await self.store.conversations.timeline("chat", limit=1000)
        return [entry for entry in timeline if entry.kind == kind]

    async def admit(self, kinds=("plain", "send_email", "deploy")):
        number = next(self.numbers)
        sent = await self.store.submissions.admit("chat", f"{self.draw.choice(kinds)} Q{number}")
        return sent.id, number

    async def run(self):
        while await self.store.submissions.runnable():
            await work(self.store, self.handler)

    async def send(self):
        await self.admit()
        await self.run()

    async def queue(self):
        await self.admit()

    async def edit(self):
        if turns := await self.entries("submission"):
            await self.store.conversations.rewind("chat", to=self.draw.choice(turns).id)
            await self.send()

    async def stop(self):
        await self.store.conversations.abort("chat")

    async def approve(self):
        for waiting in await self.store.submissions.list(state="waiting"):
            await self.store.submissions.signal(
                waiting.id, waiting.waiting_for, self.draw.random() < 0.7
            )
        await self.run()

    async def retract(self):
        await self.stop()
        if chosen := await self.entries(self.draw.choice(["submission", "stream"])):
            entry = self.draw.choice(chosen)
            whole = [e.id for e in chosen if e.submission == entry.submission]
            await self.store.conversations.retract("chat", *whole)

    async def cut_off(self):
        """In the middle of an answer: a Stop, or a crash and then a Stop or a retry."""
        await self.stop()
        (id, number), self.stalls = await self.admit(["plain", "send_email"]), True
        attempt, running = await start(self.store, self.handler)
        await shown(self.store, id, f"A{number}")
        self.stalls, how = False, self.draw.choice(["stop", "crash and stop", "crash"])
        if how == "stop":
            await self.stop()
            await cancel(running)
            return await attempt.fail("stopped")
        self.clock.advance(minutes=2)
        await self.store.submissions.reconcile()
        await cancel(running)
        return await (self.run() if how == "crash" else self.stop())

    async def expire(self):
        self.clock.advance(days=8)
        await self.store.tick()


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_page_and_the_model_agree(astore, clock, provider, handler_with, seed):
    draw, handler = random.Random(seed), handler_with(ops(lambda _: None))
    chat = Chat(astore, clock, provider, handler, draw)
    for event in (happened := draw.choices(EVENTS, k=12)):
        await getattr(chat, event)()
    await chat.stop()
    on_the_page = words(text for _, text in await page(astore))
    assert words(await next_prompt(astore, handler, provider)) == on_the_page, happened
    assert (await astore.audit.verify()).ok


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
async def test_they_agree_after_an_import(astore, clock, provider, handler_with, imported, seed):
    draw, handler = random.Random(seed), handler_with(ops(lambda _: None))
    chat = Chat(astore, clock, provider, handler, draw)
    for event in (happened := ["send", *draw.choices(EVENTS, k=10)]):
        await getattr(chat, event)()
    async with imported() as chat.store:
        await astore.conversations.abort("chat")
        assert await page(chat.store) == await page(astore), happened
        for event in draw.choices(["edit", "retract"], k=2):
            await getattr(chat, event)()
        await chat.stop()
        on_the_page = words(text for _, text in await page(chat.store))
        assert words(await next_prompt(chat.store, handler, provider)) == on_the_page, happened
