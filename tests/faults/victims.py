"""The processes that the soak kills. Each works until then, and notes what was acknowledged."""

import io
import json
import os
import threading
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from hashlib import sha256
from itertools import count

from ebbstore import Attachment, Worker
from tests.erasure.keys import key_of
from tests.faults import runs, tenants
from tests.support import drain, sql

BATCH_SIZE = 4
SHARED = b"an attachment that many submissions share" * 100


def note(journal, *fact):
    # A kill can cut a write short, so each note starts its own line.
    with open(journal, "ab", buffering=0) as file:
        file.write(b"\n" + json.dumps(fact).encode())


def wrapped_salt(url):
    return sql(url, "SELECT wrapped FROM secrets WHERE token = 0")[0][0].hex()


def sealed_pages(url):
    """Their nonces. A queue's settings keep their key, under which nothing more is written."""
    query = "SELECT nonce FROM pages WHERE token IN (SELECT token FROM conversations)"
    return [nonce.hex() for (nonce,) in sql(url, query)]


class Victim:
    def __init__(self, store, url, clock, journal, status, random, name):
        self.store, self._url, self._clock = store, url, clock
        self.note = partial(note, journal)
        self.operation, self._progress = status.operation, status.progress
        self._random = random
        self._names = (f"{name}-{number}" for number in count())

    def _value(self):
        """Mostly small, and now and then large enough to be staged over several commits."""
        size = self._random.choices([10, 5000, 40_000, 600_000, 2_500_000], [12, 12, 12, 3, 1])[0]
        return self._random.randbytes(size)

    def _record(self, conversation, value, hours=3):
        keep = timedelta(hours=hours)
        return self.store.outputs.record(conversation, io.BytesIO(value), tool="t", keep=keep)

    def _note_value(self, conversation, ref, value):
        deadline = ref.expires_at and ref.expires_at.timestamp()
        self.note("value", conversation, ref.id, sha256(value).hexdigest(), deadline)

    def _output(self, conversation, value, hours=3):
        self._note_value(conversation, self._record(conversation, value, hours).ref, value)

    def _batch(self, conversation, value):
        self.note("batch", conversation)
        values = [value + bytes([number]) for number in range(BATCH_SIZE)]
        with self.store.batch():
            outputs = [self._record(conversation, value) for value in values]
        for output, value in zip(outputs, values, strict=True):
            self._note_value(conversation, output.ref, value)

    def _stream(self, conversation, value, start=None):
        chunks = [value[n : n + 4].hex() for n in range(3)]
        with start() if start else self.store.streams.start(conversation) as writer:
            for sent, chunk in enumerate(chunks, 1):
                writer.append(chunk)
                writer.flush()
                self.note("text", conversation, writer.id, "".join(chunks[:sent]))
        self.note("ended", conversation, writer.id)

    def _write(self):
        value = self._value()
        write = self._random.choice([self._output, self._stream, self._batch])
        write(next(self._names), value[:600_000] if write == self._batch else value)

    def _maybe_write_beside(self):
        def beside():
            while True:
                self._output(next(self._names), os.urandom(100))

        if self._random.random() < 0.5:
            threading.Thread(target=beside, daemon=True).start()

    def writer(self):
        self._maybe_write_beside()  # a second thread makes the commits shared ones
        while True:
            with self.operation():
                self._write()

    def worker(self):
        def handle(attempt):
            conversation, value = attempt.submission.conversation, os.urandom(5000)
            self.note("claimed", conversation, attempt.submission.id, attempt.number)
            attempt.join()
            self._note_value(conversation, attempt.record(value, tool="t").ref, value)
            self._stream(conversation, value, attempt.stream)

        with Worker(self.store, handle, concurrency=2):
            while True:
                admitted = [self._admit(name) for name in ("chat", "chat", "other chat")]
                with self.operation():
                    for submission in admitted:
                        state = self.store.submissions.wait(submission.id).state
                        self.note("settled", submission.conversation, submission.id, state)

    def _admit(self, conversation):
        submission = self.store.submissions.admit(
            conversation,
            "go",
            attachments=[Attachment(SHARED)],
            max_attempts=1000,
            timeout=timedelta(days=365),
        )
        self.note("admitted", conversation, submission.id)
        self._note_value(conversation, submission.attachments[0], SHARED)
        return submission

    def steps(self):
        self._runs(self._random.choice(runs.STEPS))

    def waits(self):
        self._runs(self._random.choice(runs.WAITS))

    def _runs(self, target):
        def around(name):
            return self.operation() if name == target else nullcontext()

        runs.Runs(self.store, self._clock, self.note, around).work(self._names, self._random)

    def tenants(self):
        tenants.work(self.store, self._clock, self.note, self.operation, self._names, self._random)

    def tick(self):
        while True:
            for _ in range(4):
                self._output(next(self._names), self._random.randbytes(100_000), hours=0)
            with self.operation():
                self.store.tick()

    def erasure(self):
        while True:
            conversation, secret = next(self._names), os.urandom(16).hex()
            self.store.messages.append(conversation, "user", secret)
            for value in (SHARED, secret.encode() + self._value(), os.urandom(100_000)):
                self._output(conversation, value)
            self._output("neighbour", SHARED)
            self.note("erasing", conversation, self._key(conversation), 4)
            with self.operation():
                self.store.conversations.erase(conversation)
            self.note("erased", conversation)

    def _key(self, conversation):
        return key_of(self.store, self._url, conversation).hex()

    def redaction(self):
        self._maybe_write_beside()
        while True:
            conversation, secret = next(self._names), os.urandom(16).hex()
            self._output(conversation, SHARED)
            self._stream(conversation, os.urandom(12))
            ids = [
                self.store.messages.append(conversation, "user", value).id
                for value in (secret, secret + self._value().hex()[:200_000])
            ]
            self.note("redacting", conversation, self._key(conversation), ids, secret)
            with self.operation():
                self.store.conversations.redact(conversation, *ids)
            self.note("redacted", conversation)

    def rebuild(self):
        while True:
            self._write()
            with self.operation():
                self.store.audit.rebuild()

    def merge(self):
        names = [next(self._names) for _ in range(3)]
        while True:
            for conversation in names * 3:
                text = self._random.randbytes(self._random.choice([10, 1500])).hex()
                id = self.store.messages.append(conversation, "user", text).id
                self.note("message", conversation, id, text)
            with self.operation():
                drain(self.store)

    def rekey(self):
        while True:
            self._write()
            key = self._random.choice([None, *(self._random.randbytes(32) for _ in range(2))])
            self.note("rotating", wrapped_salt(self._url), sealed_pages(self._url))
            self.note("key", key and key.hex(), False)
            with self.operation():
                self.store.rekey(key)
            self.note("key", key and key.hex(), True)

    def copy(self, url, values):
        self._write()
        self._maybe_write_beside()
        self.note("copying", url)
        with self.operation():
            self.store.copy(url, values=values, progress=self._progress)
        self.note("copied", url)
