"""The work of whole agent turns, and the race between sides, for any framework."""

import asyncio
import itertools
import json
import re
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from benchmarks import history
from ebbstore import AsyncStore, Worker
from ebbstore.web import submission_events

CHATS = 32
TOKENS = [f"token{n} " for n in range(60)]
ANSWER = "".join(TOKENS)


def source(page):
    """8 KB, and different for each page."""
    return f"{page}: {history.output(page)[:8000]}"


@dataclass(frozen=True)
class Script:
    """A turn is a question, responses with that many `calls` each, and a streamed answer."""

    calls: tuple[int, ...] = (1,)
    result: Callable[[int], str] = source

    def question(self, turn):
        return f"Please explain from page {turn * sum(self.calls)}"

    def wanted(self, question, results):
        """The pages that the model asks for next, by call id. With none left, it answers."""
        first = int(question.split()[-1]) + results
        count = dict(zip(itertools.accumulate((0, *self.calls)), self.calls, strict=False))
        return {f"call_{page}": page for page in range(first, first + count.get(results, 0))}

    def tool(self):
        async def read_page(page: int) -> str:
            """Gives a page's text."""
            return self.result(page)

        return read_page

    def told(self, turn):
        """What a history must hold of that turn."""
        question, results = self.question(turn), 0
        yield "user", question
        while wanted := self.wanted(question, results):
            yield from (("call", id, {"page": page}) for id, page in wanted.items())
            yield from (("result", id, self.result(page)) for id, page in wanted.items())
            results += len(wanted)
        yield "assistant", ANSWER


@dataclass(frozen=True)
class Load:
    """In a round, each of `chats` takes `turns`. With `earlier` turns, the same chats go on."""

    chats: int
    turns: int
    earlier: int = 0

    def plan(self, number):
        """Each chat's turns so far, and how many are new. Round 0 is the warm-up, off the clock."""
        if self.earlier:
            group, length = 0, self.earlier + number * self.turns
        else:
            group, length = number, self.turns if number else 1
        firsts = {f"{group}.{n}": (group * self.chats + n) * 1000 for n in range(self.chats)}
        planned = {chat: range(first, first + length) for chat, first in firsts.items()}
        return planned, self.turns if number else length


class Side(NamedTuple):
    take_turn: Callable  # of a chat and a question
    read: Callable  # a chat's stored history, in the form of `Script.told`
    opened: Callable = nullcontext  # entered for each chat, off the clock
    streamed: Callable | None = None  # the text that a reader got, of what `take_turn` returned


@asynccontextmanager
async def worker_on(place, handle, read, *, followed=False):
    """Our side. `read` takes the store and a chat. A follower reads what a browser is sent."""

    async def take_turn(chat, text):
        id = (await store.submissions.admit(chat, text)).id
        frames = await follow(id) if followed else None
        assert (await store.submissions.wait(id)).state == "completed"
        return id, frames

    async def follow(id):
        return [frame async for frame in await submission_events(store, id)]

    async def streamed(taken):
        id, frames = taken
        return shown(frames or await follow(id))

    async with AsyncStore(place) as store, Worker(store, handle, concurrency=CHATS):
        yield Side(take_turn, partial(read, store), streamed=streamed)


async def joined(tokens):
    assert len(tokens) >= len(TOKENS)
    return "".join(tokens)


def shown(frames):
    """The text on a page that got these events."""
    text, events = "", re.findall(r"event: (\w+)\r\ndata: (.*)\r\n", b"".join(frames).decode())
    for name, data in events:
        if name == "chunk":
            text += json.loads(data)
        elif name == "result":
            text = json.loads(data)["content"]
    assert (name, json.loads(data)["state"]) == ("end", "completed")
    return text


def _on_its_own_loop(stack, side):
    """DBOS replaces its loop's thread pool, which must not touch the other sides."""
    run = stack.enter_context(asyncio.Runner()).get_loop().run_until_complete
    entered = AsyncExitStack()
    stack.callback(lambda: run(entered.aclose()))
    return run, run(entered.enter_async_context(side))


def _in_order(told):
    """The results of one response's calls may be stored in any order."""
    runs = itertools.groupby(told, key=lambda each: each[0] == "result")
    return [each for results, run in runs for each in (sorted(run) if results else run)]


def race_turns(bench, sides, script, load, rounds):
    """Seconds per round for each of `sides`, which are context managers that give a Side."""

    async def converse(side, chat, turns):
        return [await side.take_turn(chat, script.question(turn)) for turn in turns]

    async def all_at_once(side, planned, new):
        return await asyncio.gather(*(converse(side, c, t[-new:]) for c, t in planned.items()))

    def prepare(name, number):
        (run, side), (planned, new) = entered[name], load.plan(number)
        if not (load.earlier and number):
            chats[name].close()
            for chat in planned:
                chats[name].enter_context(side.opened(chat))
        return partial(run, all_at_once(side, planned, new))

    def check(name, number, taken):
        run, side = entered[name]
        for (chat, turns), (*_, last) in zip(load.plan(number)[0].items(), taken, strict=True):
            expected = [each for turn in turns for each in script.told(turn)]
            assert _in_order(run(side.read(chat))) == _in_order(expected)
            assert not side.streamed or run(side.streamed(last)) == ANSWER

    with ExitStack() as stack:
        entered = {name: _on_its_own_loop(stack, side) for name, side in sides.items()}
        chats = {name: stack.enter_context(ExitStack()) for name in sides}
        return bench.race({name: partial(prepare, name) for name in sides}, rounds, check)
