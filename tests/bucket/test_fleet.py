"""Four workers and two followers, while workers die and both servers go away."""

import contextlib
import json
import os
import signal
from collections import defaultdict
from hashlib import sha256
from itertools import count

from ebbstore import Attachment, Store
from ebbstore.events import SubmissionClaimed, SubmissionSettled
from tests.bucket.places import S3Place, spooled_parts
from tests.conftest import require
from tests.servers import Postgres, eventually
from tests.support import python

WORKER = """
    import hashlib, os, signal, sys, time
    from datetime import timedelta
    from ebbstore import StorageError, Store, Worker

    def persist(call):
        while True:
            try:
                return call()
            except StorageError:
                time.sleep(0.1)

    def handle(attempt):
        submission = attempt.submission
        print("started", submission.id, attempt.number, flush=True)
        if submission.meta["fatal"] and attempt.number == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        data = persist(lambda: store.values.read(submission.attachments[0]))
        text = hashlib.sha256(data).hexdigest() * 1000
        output = attempt.record(text, tool="hash", key=submission.id)
        print("recorded", submission.id, output.id, flush=True)

    with persist(lambda: Store(sys.argv[1], values=sys.argv[2])) as store:
        Worker(store, handle, lease=timedelta(seconds=2)).run()
"""
FOLLOWER = """
    import json, sys
    from ebbstore import Store

    with Store(sys.argv[1], values=sys.argv[2], read_only=True) as store:
        for entry in store.audit.follow():
            print(json.dumps([entry.position, entry.topic]), flush=True)
"""


class Fleet:
    def __init__(self, stack, folder, *args):
        self._stack, self._folder, self._args = stack, folder, args
        self._numbers = count()
        self.deaths = 0
        self.workers = [self._start(WORKER, "worker") for _ in range(4)]
        self.followers = [self._start(FOLLOWER, "follower") for _ in range(2)]

    def _start(self, code, role):
        with open(self._folder / f"{role}-{next(self._numbers)}", "w") as out:
            process = self._stack.enter_context(python(code, *self._args, stdout=out))
        self._stack.callback(process.kill)
        return process

    def replace_the_dead(self):
        assert [follower.poll() for follower in self.followers] == [None, None]
        for n, worker in enumerate(self.workers):
            if worker.poll() is not None:
                assert worker.returncode == -signal.SIGKILL
                self.deaths += 1
                self.workers[n] = self._start(WORKER, "worker")

    def lines(self, role):
        return [path.read_text().split("\n")[:-1] for path in self._folder.glob(f"{role}-*")]


def test_nothing_acknowledged_is_lost_and_order_holds(seaweed, tmp_path):
    require(Postgres.programs(), "PostgreSQL")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(Postgres()))
        url, bucket = server.new_url(), S3Place(seaweed)
        store = stack.enter_context(Store(url, values=bucket.url))
        fleet = Fleet(stack, tmp_path, url, bucket.url)
        admitted = {}

        def admit(number, fatal=False):
            for n in range(number):
                data, meta = os.urandom(20_000), {"fatal": fatal and n == 0}
                submission = store.submissions.admit(
                    f"chat {len(admitted) % 6}", "hash", attachments=[Attachment(data)], meta=meta
                )
                admitted[submission.id] = (submission, data)
            fleet.replace_the_dead()

        def all_completed():
            fleet.replace_the_dead()
            stats = store.stats()
            return not (stats.unready or stats.runnable or stats.running or stats.spooled_bytes)

        admit(12)
        eventually(lambda: all_completed() and all(fleet.lines("follower")), 120)
        admit(24, fatal=True)
        fleet.workers[0].kill()
        server.stop("immediate")
        server.start()
        admit(24, fatal=True)
        with bucket.down():
            admit(12)
            assert len(store.submissions.unready()) >= 12
            fleet.workers[1].kill()
            server.stop("fast")
            server.start()
            admit(6)
        store.submissions.reconcile()
        admit(12, fatal=True)
        eventually(all_completed, 120, "the queue to empty")

        assert fleet.deaths >= 3
        check_work(store, admitted, [line.split() for f in fleet.lines("worker") for line in f])
        check_order(store, admitted)
        log = [json.dumps([entry.position, entry.topic]) for entry in store.audit.replay()]
        eventually(lambda: all(len(lines) >= len(log) for lines in fleet.lines("follower")))
        assert [lines[: len(log)] for lines in fleet.lines("follower")] == [log, log]
        assert store.audit.verify().problems == ()
        assert spooled_parts(url) == 0


def check_work(store, admitted, reports):
    started = [tuple(report) for report in reports if report[0] == "started"]
    assert len(set(started)) == len(started) > len(admitted)
    assert {store.submissions.get(id).state for id in admitted} == {"completed"}
    recorded = {tuple(report[1:]) for report in reports if report[0] == "recorded"}
    assert sorted(id for id, _ in recorded) == sorted(admitted)
    for id, output in recorded:
        expected = sha256(admitted[id][1]).hexdigest() * 1000
        assert store.values.read(store.outputs.get(output).ref) == expected


def check_order(store, admitted):
    """Each claim is of its conversation's oldest unsettled submission."""
    lines = defaultdict(list)
    for id, (submission, _) in admitted.items():
        lines[submission.conversation].append(id)
    with store.subscribe() as events:
        for event, _ in events:
            if isinstance(event, SubmissionClaimed | SubmissionSettled):
                line = lines[admitted[event.originator_id][0].conversation]
                assert line[0] == event.originator_id
                if isinstance(event, SubmissionSettled):
                    line.pop(0)
                if not any(lines.values()):
                    return
