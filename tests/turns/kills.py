"""Run as a program: kills a framework's turn after each of its commits, and then finishes it.

It forks for each kill, since loading the frameworks takes longer than a turn.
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
from tests.turns import frameworks
from tests.turns.driving import ANSWER, finish, ops, parts


async def run(build, folder, kill_at=None):
    commits, commit = itertools.count(1), real("commit")

    def commit_and_die(*args):
        commit(*args)
        if next(commits) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def happen(what):
        with (folder / "effects").open("a") as file:
            print(what, file=file)

    now = datetime.now(UTC) + timedelta(minutes=0 if kill_at else 5)
    async with AsyncStore(folder / "s.db", clock=lambda: now, scheduler=False) as store:
        id = (await store.submissions.admit("chat", "go", key="once")).id
        await store.submissions.reconcile()
        if kill_at:
            inject(FOR_GOOD, "commit", commit_and_die)
        assert (await finish(store, id, build(ops(happen)))).state == "completed"
        text, typed = await parts(store, id)
        assert text == ANSWER, text
        assert Counter(part.type for part in typed) == {
            "tool_call": 3,
            "tool_result": 3,
            "approval_request": 1,
            "approval": 1,
        }, typed


def in_child(*args):
    if not (pid := os.fork()):
        try:
            asyncio.run(run(*args))
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(name, url, root):
    def build(tools):
        return getattr(frameworks, name)(url, tools)

    (root / "warm").mkdir()
    asyncio.run(run(build, root / "warm"))  # so that no child has to build the schemas
    for kill_at in itertools.count(1):
        (folder := root / str(kill_at)).mkdir()
        (effects := folder / "effects").touch()
        if (status := in_child(build, folder, kill_at)) == 0:
            print(kill_at - 1)
            break
        assert status == -signal.SIGKILL, kill_at
        before = effects.read_text().splitlines()
        assert in_child(build, folder) == 0, kill_at
        counts = Counter(effects.read_text().splitlines())
        # Only what was in progress at the kill may happen again.
        again = {what for what, count in counts.items() if count > 1}
        assert again <= ({"deploy"} if "deploy" in before else {"read_log"}), (kill_at, counts)
        assert counts["deploy"] and counts["read_log"], (kill_at, counts)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
