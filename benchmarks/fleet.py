"""Processes that share one PostgreSQL server, and each do runs of three steps when told to."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from benchmarks.peers import dbos_config, in_tasks, tool
from ebbstore import AsyncStore, Worker
from tests.support import python

STEPS = 3
AT_ONCE = 32


async def step(message, number):
    return tool(message, number)


@asynccontextmanager
async def ours(url):
    """Any process's worker may take a run, so its results are read from the store later."""

    async def handle(attempt):
        for n in range(STEPS):
            await attempt.step(f"step {n}", partial(step, attempt.submission.message.preview, n))

    async def life(message):
        submission = await store.submissions.admit(message, message)
        return (await store.submissions.wait(submission.id)).state

    async with AsyncStore(url) as store, Worker(store, handle, concurrency=AT_ONCE):
        yield life


@asynccontextmanager
async def dbos(url):
    from dbos import DBOS

    DBOS(config=dbos_config(url))
    durable = DBOS.step()(step)

    @DBOS.workflow()
    async def life(message):
        return [await durable(message, n) for n in range(STEPS)]

    DBOS.launch()
    try:
        yield life
    finally:
        DBOS.destroy()


async def serve(side, url):
    async with {"ours": ours, "DBOS": dbos}[side](url) as life:
        print("ready", flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):

            async def labelled(message):
                return message, await life(message)

            print(json.dumps(await in_tasks(labelled, json.loads(line), AT_ONCE)), flush=True)


@contextmanager
def fleet(side, url, size):
    """Gives the function that shares messages among the processes, and maps each to its result."""
    code = "import asyncio, sys, benchmarks.fleet as f; asyncio.run(f.serve(*sys.argv[1:]))"
    processes = []

    def share(messages):
        for n, process in enumerate(processes):
            print(json.dumps(messages[n::size]), file=process.stdin, flush=True)
        return dict(pair for each in processes for pair in json.loads(each.stdout.readline()))

    try:
        for _ in range(size):  # one by one, since the first makes the tables
            processes.append(python(code, side, url, stdin=subprocess.PIPE))
            assert processes[-1].stdout.readline() == "ready\n"
        yield share
    finally:
        for process in processes:
            process.kill()
            process.communicate()
