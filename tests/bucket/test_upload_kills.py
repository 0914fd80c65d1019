"""A writer is killed at each step of spool, upload and shed."""

import random
import signal
from datetime import UTC, datetime
from itertools import count

from ebbstore import Store
from tests.bucket.places import MIB, let_leases_lapse, spooled_parts
from tests.support import Clock, python, sql

DATA = random.Random(7).randbytes(4 * MIB + 1)  # staged in two transactions, sent as two objects
WRITER = """
    import os, random, signal, sys
    from ebbstore import Attachment, Store
    from tests.harness import inside

    url, values, left = sys.argv[1], sys.argv[2], int(sys.argv[3])
    store = Store(url, values=values, scheduler=False)
    database, bucket = inside.database(store), inside.bucket(store)

    def step():
        global left
        if (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def then_step(call):
        def stepping(*args):
            result = call(*args)
            if result is not False:
                step()
            return result
        return stepping

    write = database.write
    database.write = then_step(lambda work: write(then_step(work)))
    database.write_beside = then_step(database.write_beside)
    bucket.put = then_step(bucket.put)
    data = random.Random(7).randbytes(4 * 2**20 + 1)
    store.submissions.admit(sys.argv[3], "look", attachments=[Attachment(data)])
"""


def test_a_kill_at_any_step_loses_nothing_and_leaves_nothing(url, bucket):
    found = set()
    for step in count():
        with python(WRITER, url, bucket.url, step) as writer:
            assert writer.wait() in (0, -signal.SIGKILL)
        clock, conversation = Clock(datetime.now(UTC)), str(step)
        with Store(url, values=bucket.url, clock=clock, scheduler=False) as store:
            admitted = [
                store.submissions.get(e.id) for e in store.conversations.timeline(str(step))
            ]
            found.add((admitted[0].state if admitted else None, len(bucket.keys())))
            assert store.audit.verify().problems == ()
            store.submissions.reconcile()
            let_leases_lapse(store, clock)
            assert [s.id for s in store.submissions.runnable()] == [s.id for s in admitted]
            assert all(store.values.read(s.attachments[0]) == DATA for s in admitted)
            assert (len(bucket.keys()), spooled_parts(url)) == (2 * len(admitted), 0)
            if admitted:
                store.conversations.erase(conversation)
            assert sql(url, "SELECT id FROM blobs") == []
        if writer.returncode == 0:
            break
    assert found == {(None, 0), ("unready", 0), ("unready", 1), ("unready", 2), ("queued", 2)}
