"""A conversation in which everything has happened, for the audit's tests to look back on."""

from dataclasses import dataclass
from datetime import timedelta

from ebbstore import Attachment, Message, Output, Retention, Stream, Submission
from tests.support import noise

RETENTION = Retention(attachments=timedelta(days=1))


@dataclass
class Chat:
    message: Message
    output: Output  # expires
    document: Output  # a sidecar that is kept
    submission: Submission
    reply: Stream
    broken: Stream  # failed, so its message expires


def chat(store, name="chat"):
    message = store.messages.append(name, "user", "hello", key="first", meta={"lang": "en"})
    output = store.outputs.record(name, noise(300_000), tool="read")
    document = store.outputs.record(name, noise(10_000), tool="grep")
    files = [Attachment(noise(100).encode(), name="a.txt")]
    id = store.submissions.admit(name, noise(5000), attachments=files).id
    store.submissions.claim("worker").requeue()
    attempt = store.submissions.claim("worker")
    attempt.renew()
    reply = attempt.stream()
    reply.append("Hi ")
    reply.append("there")
    attempt.complete()
    writer = store.streams.start(name)
    writer.append(noise(40_000))
    broken = writer.fail("the model went away")
    return Chat(
        message, output, document, store.submissions.get(id), store.streams.get(reply.id), broken
    )


def head(store):
    return store.stats().events


def shown(store, name):
    """The timeline, without the ids and positions that differ in a copy."""
    return [
        (e.kind, e.at, e.role, e.tool, e.meta, e.expired, e.value, e.ref and e.ref.expires_at)
        for e in store.conversations.timeline(name, full=True, budget=None, limit=10_000)
    ]
