"""A store in which 0.1.0 wrote every kind of event opens whole, and its work goes on."""

from contextlib import closing
from datetime import datetime

import pytest

from ebbstore import Erased, ValueExpired, Worker
from tests.formats import scene
from tests.formats.conftest import Old
from tests.formats.make import BINARY, LONG, ODD
from tests.servers import PgBouncer
from tests.support import drain

# `make` is 0.1.0's own, with which it wrote its sample store.
WRITE = """
    import asyncio, scene
    from datetime import timedelta
    from ebbstore import Attachment, Retention, Store, events
    from tests.formats import make
    from tests.support import Clock

    clock, day = Clock(), timedelta(days=1)
    retention = Retention(attachments=day)
    options = dict(clock=clock, scheduler=False, values=values, retention=retention)
    store = Store(url, **options)
    store.submissions.admit("work", "do this", attachments=[Attachment(b"notes")], timeout=day)
    asyncio.run(cancel_a_claim(url, options))
    make.work(store, clock)
    make.talk(store)

    store.submissions.admit("running", "half done")
    store.submissions.claim("gone").requeue(timedelta(minutes=5))  # the one that `talk` left
    attempt = store.submissions.claim("gone")
    store.submissions.admit("running", "joined")
    attempt.join()
    store.submissions.admit("running", "behind")
    attempt.record(make.LONG + "held", tool="read_file")
    writer = attempt.stream()
    writer.append("so f")
    writer.flush()
"""
CANCEL = """
    import asyncio
    from ebbstore import AsyncStore

    async def cancel_a_claim(url, options):
        async with AsyncStore(url, **options) as store:
            claim = asyncio.create_task(store.submissions.claim("worker"))
            await asyncio.sleep(0)
            claim.cancel()
            async for event in store.audit.follow():
                if event.topic == "ebb.submission.released":
                    return
"""


@pytest.fixture
def old(old_process, url, values, clock):
    with closing(Old(old_process, url, values)) as old:
        old.run(CANCEL)
        old.run(WRITE, url=PgBouncer.bypass(url), values=values)
        clock.now = datetime.fromisoformat(old.run("result = clock().isoformat()"))
        old.description = old.describe()
    return old


def test_every_kind_of_event_reads_as_it_did_and_the_seal_holds(old, open_store, values):
    topics = old.run("""
        kinds = [getattr(events, name) for name in events.__all__]
        result = [kind.TOPIC for kind in kinds if "TOPIC" in vars(kind)]
    """)
    written = {event["topic"] for event in old.description["log"]}
    # Only an upload to a bucket makes a submission ready later.
    assert set(topics) - written == (set() if values else {"ebb.submission.readied"})

    store = open_store(values=values)
    for _ in range(2):
        assert scene.within(scene.describe(store), old.description) == old.description
        assert store.audit.verify(old.description["seal"]).problems == ()
        store.audit.rebuild()


def test_unfinished_work_goes_on(old, open_store, values, clock):
    store, seen = open_store(values=values), {}
    store.adopt()  # the upgrade step for a store with a bucket
    unsettled = [each.id for each in store.submissions.list() if not each.state.settled]
    first = store.conversations.timeline("chat")[0]
    assert store.messages.append("chat", "user", ODD, key="first").id == first.id
    with pytest.raises(Erased):
        store.messages.append("secret", "user", "back again")
    assert store.submissions.claim("early") is None

    def finish(attempt):
        submission = attempt.submission
        files = [store.values.read(ref) for ref in submission.attachments]
        seen[store.values.read(submission.message)] = attempt.number, len(attempt.joined), files

    clock.advance(minutes=1)
    assert store.submissions.reconcile().requeued == 1
    clock.advance(minutes=10)
    with Worker(store, finish):
        assert [store.submissions.wait(id).state for id in unsettled] == ["completed"] * 4
    assert seen == {"still to do": (2, 0, [BINARY]), "half done": (2, 1, []), "behind": (1, 0, [])}

    clock.advance(days=8)
    drain(store)
    entries = {entry.kind: entry for entry in store.conversations.timeline("running")}
    assert entries["stream"].value == "so f"
    with pytest.raises(ValueExpired):
        store.values.read(entries["output"].ref)
    assert store.conversations.timeline("chat", full=True)[2].value == LONG  # it is pinned
    assert store.audit.verify(old.description["seal"]).problems == ()
