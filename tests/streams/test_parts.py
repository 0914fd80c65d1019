"""An answer's parts outlive its chunks, and a run has one final answer."""

from contextlib import suppress

import pytest

from ebbstore import Chunk, NewEntry, Retention, Store, StreamExpired, Suspended
from tests.support import drain, noise

CALL = {"call_id": "c", "tool": "cat", "arguments": noise(50_000)}
PARTS = [
    Chunk(1, "Hm \udc80.", "reasoning"),
    Chunk(3, "Let me 🙂"),
    Chunk(4, CALL, "tool_call"),
    Chunk(5, 0.5, "progress"),
    Chunk(6, "Done."),
]


def write(stream):
    for type, data in (
        ("reasoning", "Hm "),
        ("reasoning", "\udc80."),
        ("text", "Let me "),
        ("text", "🙂"),
    ):
        stream.emit(type, data)
    for part in PARTS[2:]:
        stream.emit(part.type, part.data)


def parts(store, id):
    return store.streams.parts([id])[0][1]


@pytest.mark.parametrize("end", ["complete", "fail", "crash"])
def test_parts_are_the_same_before_and_after_the_chunks_expire(store, clock, end):
    write(stream := store.streams.start("chat"))
    stream.flush()
    assert parts(store, stream.id) == PARTS
    if end != "crash":
        stream.complete() if end == "complete" else stream.fail("no")
    clock.advance(days=400)
    drain(store)
    with pytest.raises(StreamExpired):
        store.streams.read(stream.id)
    store.conversations.fork("chat", "copy")
    assert parts(store, stream.id) == PARTS
    store.conversations.erase("chat")
    assert parts(store, store.conversations.timeline("copy")[0].id) == PARTS
    assert store.audit.verify().ok
    store.conversations.erase("copy")
    assert store.stats().values == 0


def test_bulk_leaves_a_preview(store, clock):
    with store.streams.start("chat") as stream:
        stream.emit("tool_result", {"call_id": "c", "output": noise(9000)})
        stream.emit("trace", [noise(40_000)])
    clock.advance(hours=1)
    result, trace = parts(store, stream.id)
    for preview in result.data["output"], trace.data:
        assert len(preview) < 4200 and "bytes left out" in preview


@pytest.mark.parametrize("size", [4097, 6000])
def test_no_part_keeps_whole_what_is_large_enough_to_expire(url, clock, size):
    with Store(url, clock=clock, retention=Retention(expire_over=0), scheduler=False) as store:
        store.outputs.record("chat", text := "x" * size, tool="cat")
        with store.streams.start("chat") as stream:
            stream.emit("tool_result", {"call_id": "c", "output": text})
            stream.emit("trace", text)
        clock.advance(days=8)
        output = store.conversations.timeline("chat")[0]
        result, trace = parts(store, stream.id)
    assert output.expired and result.data["output"] == trace.data == output.ref.preview


def test_the_text_of_chunks_is_left_out_once_another_message_was_given(store, clock):
    write(stream := store.streams.start("chat"))
    stream.complete("Other")
    clock.advance(hours=1)
    assert parts(store, stream.id) == [part for part in PARTS if part.type != "text"]


def streaming(attempt):
    attempt.append("assistant", "An early note.")
    attempt.stream().append("Whole.")


def with_a_wait(attempt):
    if not attempt.submission.stream_id:
        attempt.stream().append("Who")
    attempt.wait_for("go")
    attempt.stream().append("le.")


def after_many_steps(attempt):
    for number in range(600):
        attempt.step(str(number), lambda: "a note")
    attempt.append("assistant", "Whole.")
    attempt.record("a result", tool="cat")


def after_a_void_stream(attempt):
    if attempt.number == 1:
        attempt.stream().append("Half")
        attempt.requeue()
        raise Suspended
    attempt.append("assistant", "Whole.")


def as_an_item(attempt):
    item = {"role": "assistant", "content": [{"type": "output_text", "text": "Whole."}]}
    attempt.store.conversations.append("chat", [NewEntry(item, "assistant", repeats="answer")])


@pytest.mark.parametrize(
    ("handler", "answer"),
    [
        *[
            (each, "Whole.")
            for each in (streaming, with_a_wait, after_many_steps, after_a_void_stream, as_an_item)
        ],
        (lambda attempt: attempt.stream().complete({"boats": 4}), {"boats": 4}),
        (lambda attempt: attempt.append("assistant", "long " * 9000), "long " * 9000),
        (lambda attempt: attempt.record("a result", tool="cat"), None),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_completed_run_has_its_final_answer(store, clock, handler, answer):
    sent, joined = (store.submissions.admit("chat", text) for text in ("Go", "on"))
    while attempt := store.submissions.claim("worker"):
        attempt.join()
        with suppress(Suspended):
            handler(attempt)
            assert store.submissions.answer(sent.id) is None
            attempt.complete()
        if store.submissions.get(sent.id).waits:
            store.submissions.signal(sent.id, "go", True)
    store.messages.append("chat", "assistant", "Of no turn.")
    clock.advance(days=1)
    assert store.submissions.answer(sent.id) == answer == store.submissions.answer(joined.id)
