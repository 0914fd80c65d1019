"""What 0.2.0's adapters stored opens whole, and goes on."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from ebbstore import AsyncStore, Store
from ebbstore.importers import import_file
from ebbstore.integrations.ai_sdk import chat_messages
from ebbstore.integrations.openai_agents import EbbSession
from tests.integrations.turns import brief
from tests.releases import adapters_0_2 as old
from tests.servers import PgBouncer
from tests.support import ROOT, Clock

pytestmark = pytest.mark.anyio


def outline(message):
    return [part.get("text") or part["type"] for part in message["parts"]]


@pytest.mark.parametrize("hours", [0, 2], ids=["at once", "once the chunks have expired"])
async def test_histories_read_as_they_did_and_a_waiting_run_resumes(tree, url, tmp_path, hours):
    command = [sys.executable, old.__file__, PgBouncer.bypass(url), tmp_path / "read.json"]
    subprocess.run(command, cwd=tree, env={**os.environ, "PYTHONPATH": str(tree)}, check=True)
    then, clock = json.loads((tmp_path / "read.json").read_text()), Clock(datetime.now(UTC))
    clock.advance(hours=hours)
    async with AsyncStore(url, clock=clock, scheduler=False) as store:
        events = [event async for event in store.audit.replay()]
        assert not any(event.data.get("history") for event in events)  # so 0.2.0 did write it
        await store.tick()
        assert await old.histories(store) == then["histories"]
        page = await chat_messages(store, "turns", reveal_tools=True)
        assert list(map(outline, page)) == list(map(outline, then["page"]))

        (waiting,), happened = await store.submissions.list(state="waiting"), []
        await store.submissions.signal(waiting.id, waiting.waiting_for, True)
        await old.work(store, happened)
        assert happened == ["deploy", 2] and await store.submissions.answer(waiting.id) == "Done."
        assert list(map(brief, await EbbSession(store, "waiting").get_items())) == [
            *(
                "go",
                "Mailing.",
                "send_email()",
                "result",
                "Deploying.",
                "deploy()",
                "result",
                "Done.",
            )
        ]
        assert outline((await chat_messages(store, "waiting"))[-1]) == outline(page[-1])

        await old.speak(store, "third")
        await store.submissions.admit("turns", "third")
        await old.work(store, [])
        for name, now in (await old.histories(store)).items():
            before = then["histories"][name]
            assert now[: len(before)] == before and "third" in str(now[len(before) :]), name
        assert (await store.audit.verify()).ok


@pytest.mark.sqlite_only
@pytest.mark.parametrize("exporter", ["0.2.0", "this one"])
async def test_its_turns_are_imported_as_they_were(tree, url, tmp_path, exporter):
    def run(tree, *words):
        env = {**os.environ, "PYTHONPATH": str(tree)}
        subprocess.run([sys.executable, *words], cwd=tree, env=env, check=True)

    run(tree, old.__file__, url, tmp_path / "read.json")
    then, file = json.loads((tmp_path / "read.json").read_text()), tmp_path / "turns.jsonl"
    if exporter != "0.2.0":
        Store(url).close()  # which migrates it
    run(tree if exporter == "0.2.0" else ROOT, "-m", "ebbstore", "export", url, "turns", "-o", file)
    with Store(tmp_path / "new.db") as new:
        import_file(new, file)
    async with AsyncStore(tmp_path / "new.db") as new:
        assert await EbbSession(new, "turns").get_items() == then["histories"]["turns"]
        page = list(map(outline, await chat_messages(new, "turns", reveal_tools=True)))
    assert list(filter(None, page)) == list(map(outline, then["page"]))
    assert page.count([]) == (2 if exporter == "0.2.0" else 0)  # it did not say which had joined
