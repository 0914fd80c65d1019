"""Run as a program: kills a turn after each of its events in turn, and then finishes it.

It forks for each kill, since loading the SDK takes longer than a turn.
"""

import asyncio
import itertools
import os
import signal
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

from ebbstore import AsyncStore
from tests.harness.faults import FOR_GOOD, inject, real
from tests.integrations.turns import check_whole_and_once, finish, history, ops_agent


async def run(folder, kill_at=None):
    points, write = itertools.count(1), real("async write")

    def point():
        if next(points) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    async def write_and_die(*args, **options):
        written = await write(*args, **options)
        point()
        return written

    def happen(what):
        with (folder / "effects").open("a") as file:
            print(what, file=file)
        point()

    now = datetime.now(UTC) + timedelta(minutes=0 if kill_at else 5)
    async with AsyncStore(folder / "s.db", clock=lambda: now, scheduler=False) as store:
        id = (await store.submissions.admit("chat", "go", key="once")).id
        await store.submissions.reconcile()
        if kill_at:
            inject(FOR_GOOD, "async write", write_and_die)
        await finish(store, id, ops_agent(happen))
        await check_whole_and_once(store, id)
        return await history(store)


def in_child(folder, kill_at=None):
    if not (pid := os.fork()):
        try:
            asyncio.run(run(folder, kill_at))
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(root):
    (root / "warm").mkdir()
    asyncio.run(run(root / "warm"))  # so that no child has to build the SDK's schemas
    for kill_at in itertools.count(1):
        (folder := root / str(kill_at)).mkdir()
        (effects := folder / "effects").touch()
        if (status := in_child(folder, kill_at)) == 0:
            print(kill_at - 1)
            break
        assert status == -signal.SIGKILL, kill_at
        before = effects.read_text().splitlines()
        assert in_child(folder) == 0, kill_at
        counts = Counter(effects.read_text().splitlines())
        # Only what was in progress at the kill may happen again.
        again = {what for what, count in counts.items() if count > 1}
        assert again <= {"read_log", *before[-1:]} - {"send_email"}, (kill_at, counts)
        assert len(again) <= 1 and counts["deploy"], (kill_at, counts)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
