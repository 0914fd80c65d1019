"""Writes the sample store of the current format: `python -m tests.formats.make`.

Run it whenever an unreleased format changes. The samples of released formats are never made again.
"""

import asyncio
import tempfile
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from ebbstore import AsyncStore, Attachment, Retention, Store, Suspended
from ebbstore.infrastructure.database.schema import current_format
from tests.support import Clock, drain

LONG = "a line that repeats\n" * 20_000
BINARY = bytes(range(256))
ODD = "a lone surrogate \udcff and a NUL \x00"
JSON = {"rows": [1, 2**80, None], "name": "näme"}
CHUNKS = ["Hel", "", "lo \udc80", "🙂"]


async def cancel_a_claim(path, options):
    async with AsyncStore(path, **options) as store:
        claim = asyncio.create_task(store.submissions.claim("worker"))
        await asyncio.sleep(0)
        claim.cancel()
        while len([e async for e in store.audit.replay("work")]) < 4:
            await asyncio.sleep(0.01)


def work(store, clock):
    store.submissions.admit("work", "and this too")
    attempt = store.submissions.claim("worker")
    attempt.renew()
    attempt.join()
    writer = attempt.stream()
    clock.advance(minutes=30)
    writer.append(LONG)
    writer.flush()
    clock.advance(minutes=30)
    drain(store)
    store.submissions.reconcile()
    attempt = store.submissions.claim("worker")
    attempt.record(LONG + "expires", tool="read_file")
    attempt.complete()
    store.submissions.admit("work", "fails")
    attempt = store.submissions.claim("worker")
    attempt.stream().append("cut sh")
    attempt.fail("no luck")
    stopped = store.submissions.admit("work", "is stopped")
    attempt = store.submissions.claim("worker")
    store.submissions.abort(stopped.id)
    attempt.requeue()
    for _ in range(2):
        clock.advance(days=8)
        drain(store)


def run(store, clock):
    id = store.submissions.admit("run", "wait", not_before=clock() + timedelta(hours=1)).id
    clock.advance(hours=1)
    for _ in range(2):
        attempt = store.submissions.claim("worker")
        attempt.step("email", lambda: 7, once=True)
        attempt.spawn("helper", "side", "help", queue="gpu")
        with suppress(Suspended):
            attempt.sleep("nap", timedelta(hours=1))
        clock.advance(hours=1)
    store.submissions.signal(id, "approval", True)
    attempt.fail("no luck")
    store.conversations.rewind("run", to=store.submissions.retry(id).id)


def talk(store):
    store.messages.append("chat", "user", ODD, key="first", meta=JSON)
    store.messages.append("chat", "assistant", JSON)
    store.conversations.retract("chat", store.messages.append("chat", "user", "oops").id)
    output = store.outputs.record("chat", LONG, tool="read_file")
    store.conversations.retract("chat", output.id)
    store.conversations.restore("chat", output.id)
    store.outputs.record("chat", Attachment(BINARY, "image/png", "a.png"), tool="screenshot")
    with store.streams.start("chat") as writer:
        for chunk in CHUNKS:
            writer.append(chunk)
    store.conversations.fork("chat", "copy")
    store.conversations.update("copy", owner="ada", title="A copy", meta=JSON)
    store.conversations.retain("copy", timedelta(days=36_500))
    store.conversations.pin("copy")
    store.conversations.unpin("copy")
    store.conversations.pause("copy")
    store.conversations.resume("copy")
    store.conversations.pin("chat")
    store.conversations.update("thread", owner="ada")
    store.conversations.delete_thread("thread")
    store.outputs.record("secret", LONG, tool="read_file")
    store.conversations.update("secret", owner="eve")
    store.conversations.erase_owner("eve")
    store.submissions.admit("waiting", "still to do", attachments=[Attachment(BINARY)])


def plan(store, clock):
    store.queues.set("gpu", concurrency=2, per_owner=1, rate=(5, timedelta(minutes=1)))
    for name in "daily", "dropped":
        store.schedules.set(name, "planned", JSON, cron="0 9 * * *", queue="gpu", priority=1)
    store.schedules.delete("dropped")
    clock.advance(days=1)
    drain(store)
    store.submissions.claim("worker", queues=["gpu"]).requeue(spend=False)


def account(store):
    for name in "billed", "deleted":
        store.conversations.update(name, owner="ada")
        asked = store.submissions.admit(name, "a secret", queue="billed")
        attempt = store.submissions.claim("worker", queues=["billed"])
        attempt.count("small", input_tokens=10, output_tokens=3, cached_tokens=4)
        store.conversations.annotate(name, attempt.append("assistant", "Noted.").id, JSON)
        attempt.complete()
        store.conversations.redact(name, asked.id)
    store.conversations.erase("deleted")


def cut_an_erasure_short(store):
    """A finished erasure takes the event that decided it along."""

    def interrupt(*_):
        raise KeyboardInterrupt

    store.conversations.update("doomed", owner="mallory")
    with suppress(KeyboardInterrupt):
        store.conversations.erase_owner("mallory", progress=interrupt)


def main():
    target = Path(__file__).with_name(f"{current_format()}.db")
    with tempfile.TemporaryDirectory() as folder:
        path, clock = Path(folder, "store.db"), Clock()
        options = {
            "clock": clock,
            "scheduler": False,
            "values": Path(folder, "values").as_uri(),
            "retention": Retention(attachments=timedelta(days=1)),
        }
        with Store(path, **options) as store:
            attachments, timeout = [Attachment(b"notes")], timedelta(days=1)
            store.submissions.admit("work", "do this", attachments=attachments, timeout=timeout)
            asyncio.run(cancel_a_claim(path, options))
            work(store, clock)
            run(store, clock)
            plan(store, clock)
            account(store)
            talk(store)
            cut_an_erasure_short(store)
            store.backup(target)
            target.with_suffix(".seal").write_text(store.audit.verify().seal + "\n")


if __name__ == "__main__":
    main()
