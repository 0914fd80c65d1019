"""Importing into a conversation that exists, and imports that fail."""

import os
import threading
import tracemalloc

import pytest

from ebbstore import (
    Conflict,
    Erased,
    InvalidInput,
    LimitExceeded,
    Limits,
    NotFound,
    ReadOnly,
)
from ebbstore.importers import import_file
from tests.importers.samples import (
    CHAT,
    CLAUDE,
    answer,
    contents,
    entries,
    lines,
    record,
    said,
    save,
)
from tests.support import noise


def counts(report):
    return report.messages, report.outputs, report.already


def test_a_file_adds_only_what_is_new(store, tmp_path):
    assert counts(import_file(store, save(tmp_path, CLAUDE[:3]))) == (3, 0, 0)
    assert counts(import_file(store, save(tmp_path, CLAUDE))) == (2, 2, 3)
    events = store.stats().events
    assert counts(import_file(store, save(tmp_path, CLAUDE))) == (0, 0, 7)
    assert counts(import_file(store, save(tmp_path, CLAUDE[:3]))) == (0, 0, 3)
    assert store.stats().events == events
    import_file(store, save(tmp_path, CLAUDE, "whole.jsonl"))
    assert contents(store) == contents(store, "whole")


@pytest.mark.sqlite_only
def test_equal_messages_are_all_kept(store, tmp_path):
    import_file(store, save(tmp_path, [said("yes")] * 2))
    assert counts(import_file(store, save(tmp_path, [said("yes")] * 3))) == (1, 0, 2)


def test_what_was_retracted_or_has_expired_does_not_come_back(store, clock, tmp_path):
    log = [said("secret"), answer("c", "x" * 40_000)]
    import_file(store, save(tmp_path, log))
    store.conversations.retract("log", entries(store)[0].id)
    clock.advance(days=8)
    store.tick()
    assert counts(import_file(store, save(tmp_path, [*log, said("more")]))) == (1, 0, 2)
    assert [e.value for e in entries(store)] == [None, "more"]


@pytest.mark.parametrize(
    "other",
    [
        record(2, "assistant", "Other words"),
        record(2, "user", "Hello"),
        record(2, "assistant", "Hello", uuid="another"),
        record(2, "assistant", "Hello", timestamp="2026-01-01T00:00:00Z"),
    ],
)
def test_another_file_with_the_same_stem_is_refused(store, tmp_path, other):
    first = record(1, "user", "Hi")
    import_file(store, save(tmp_path / "a", [first, record(2, "assistant", "Hello")]))
    path = save(tmp_path / "b", [first, other, record(3, "user", "More")])
    with pytest.raises(Conflict, match=r"b/log.jsonl, line 2: .*another file.*Nothing was"):
        import_file(store, path)
    assert len(entries(store)) == 2
    assert import_file(store, path, conversation="b").messages == 3


def test_a_file_never_adds_to_what_the_app_wrote(store, tmp_path):
    store.messages.append("own", "system", "Be brief.")
    with pytest.raises(Conflict, match="no import wrote"):
        import_file(store, save(tmp_path, CHAT), conversation="own")
    import_file(store, save(tmp_path, CHAT))
    store.submissions.admit("log", "the app goes on")
    assert counts(import_file(store, save(tmp_path, CHAT))) == (0, 0, 5)
    with pytest.raises(Conflict, match=r"line 6: .*no import wrote"):
        import_file(store, save(tmp_path, [*CHAT, said("so does the file")]))
    assert (len(entries(store, "own")), len(entries(store))) == (1, 6)


def test_a_file_that_loses_a_race_for_the_name_adds_nothing(store, tmp_path):
    rival = save(tmp_path / "a", [said("rival")])

    def overtake(stage, done, total):
        if stage == "reading" and done == total:
            import_file(store, rival)

    slow = save(tmp_path / "b", [said("first"), said("x" * 300_000)])
    with pytest.raises(Conflict, match="Nothing was imported"):
        import_file(store, slow, progress=overtake)
    assert contents(store) == [("message", "user", "rival")]


@pytest.mark.sqlite_only
def test_a_failed_write_says_how_far_it_came_and_a_second_import_ends_it(open_store, tmp_path):
    path = save(tmp_path, [*[said(str(n)) for n in range(300)], answer("c", "x" * 20_000)])
    store = open_store(limits=Limits(value=10_000))
    with pytest.raises(LimitExceeded, match=r"line 301: .*first 256 of its 301 new entries"):
        import_file(store, path)
    assert len(entries(store)) == 256
    assert counts(import_file(open_store(), path)) == (44, 1, 256)


@pytest.mark.sqlite_only
def test_refusals_name_the_file_and_the_cause(store, open_store, tmp_path):
    path = save(tmp_path, CHAT)
    with pytest.raises(NotFound, match=r"^'.*a\\nb.json': No such file"):
        import_file(store, tmp_path / "a\nb.json")
    with pytest.raises(InvalidInput, match="Is a directory"):
        import_file(store, tmp_path)
    with pytest.raises(InvalidInput, match="store must be a Store"):
        import_file(path, store)
    with pytest.raises(ReadOnly, match=r"log.jsonl.*Nothing was imported"):
        import_file(open_store(read_only=True), path)
    import_file(store, path)
    store.conversations.erase("log")
    with pytest.raises(Erased, match=r"log.jsonl.*Nothing was imported"):
        import_file(store, path)


@pytest.mark.sqlite_only
def test_a_pipe_is_read_like_a_file(store, tmp_path):
    os.mkfifo(pipe := tmp_path / "log.jsonl")
    writer = threading.Thread(target=pipe.write_bytes, args=[lines(CHAT).encode()], daemon=True)
    writer.start()
    assert counts(import_file(store, pipe)) == (4, 1, 0)


@pytest.mark.sqlite_only
def test_progress_counts_bytes_read_and_then_entries_written(store, tmp_path):
    path, steps = save(tmp_path, [said("x" * 1000)] * 300), []
    import_file(store, path, progress=lambda *step: steps.append(step))
    size = path.stat().st_size
    reading = [("reading", 256 * 1024, size), ("reading", size, size)]
    assert steps == [*reading, ("writing", 256, 300), ("writing", 300, 300)]


@pytest.mark.sqlite_only
@pytest.mark.parametrize("layout", ["{}\n", "[{}]"])
def test_a_file_is_never_held_whole(store, tmp_path, layout):
    line = lines([answer("c", noise(200_000))]).strip()
    path = save(tmp_path, layout.format(("," if "[" in layout else "\n").join([line] * 200)))
    tracemalloc.start()
    try:
        assert import_file(store, path).outputs == 200
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 3
