"""export, and what an import makes of it."""

import json
import os
import tracemalloc
from datetime import timedelta

import pytest

from ebbstore import Attachment, Conflict, InvalidInput, NewEntry, Retention, Store, ValueExpired
from ebbstore.importers import import_file

LONG = timedelta(days=99)


@pytest.fixture
def other(tmp_path):
    with Store(tmp_path / "other.db", scheduler=False) as store:
        yield store


@pytest.fixture
def export(cli, url, tmp_path):
    def export(*arguments):
        path = tmp_path / "export.jsonl"
        assert cli("export", url, *arguments, "-o", path).status == 0
        return path

    return export


def seen(store, name):
    return [
        (e.at, e.role, e.tool, e.meta, e.ref.kind, e.ref.sha256, e.ref.media_type, e.ref.name)
        for e in store.conversations.timeline(name)
    ]


def test_messages_and_outputs_come_back_exactly(store, other, export):
    store.conversations.update("c", owner="ada", title="Tides", meta={"model": "m"})
    file = Attachment(os.urandom(2**20 + 1), "image/png", "a.png")
    for value in ("", "é€" * 200_000, "\ud83d\ude00\0", {"n": float("nan")}, [2**70], b"", file):
        store.messages.append("c", "user", value, meta={"k": [1]})
        store.outputs.record("c", value, tool="cat", keep=LONG)
    store.conversations.retract("c", store.messages.append("c", "user", "taken back").id)
    path = export("c")
    assert path.read_bytes().isascii() and path.stat().st_mode & 0o777 == 0o600
    report = import_file(other, path)
    assert (report.messages, report.outputs, report.retracted, report.skipped) == (8, 7, 1, {})
    assert seen(other, "c") == seen(store, "c")
    found = other.conversations.get("c")
    assert (found.owner, found.title, found.meta) == ("ada", "Tides", {"model": "m"})
    deadlines = (each.conversations.timeline("c")[-1].ref.expires_at for each in (other, store))
    assert timedelta(0) <= next(deadlines) - next(deadlines) < timedelta(hours=1)
    other.conversations.update("c", title=None)
    assert import_file(other, path).already == 15
    assert other.conversations.get("c").title is None


def test_an_expired_value_comes_back_expired(store, other, export):
    ref = store.outputs.record("c", "line\n" * 20_000, tool="cat", meta={"a": "x" * 4080}).ref
    path = export("c")
    assert import_file(other, path).skipped["expired value, left as a preview"] == 1
    (entry,) = other.conversations.timeline("c", full=True)
    assert (entry.expired, entry.value, entry.meta) == (True, None, {"a": "x" * 4080})
    assert (entry.ref.sha256, entry.ref.preview) == (ref.sha256, ref.preview)
    assert import_file(other, path).already == 1 and other.audit.verify().ok


def test_a_turns_expired_values_come_back_expired(url, clock, other, export):
    retention = Retention(attachments=timedelta(days=1))
    with Store(url, clock=clock, retention=retention, scheduler=False) as store:
        store.submissions.admit("c", "go", attachments=[Attachment(b"pdf", name="a.pdf")])
        attempt = store.submissions.claim("w")
        attempt.stream().append("half\n" * 20_000)
        attempt.fail("boom")
        clock.advance(days=8)
        store.tick()
    assert import_file(other, export("c")).skipped == {"expired value, left as a preview": 2}
    (turn,) = other.submissions.list()
    for ref in turn.attachments[0], other.streams.get(turn.stream_id).message:
        with pytest.raises(ValueExpired):
            other.values.read(ref)
    other.tick()
    assert turn.attachments[0].name == "a.pdf" and other.audit.verify().ok


def test_work_comes_back_settled_so_that_no_worker_runs_it(store, other, export):
    store.submissions.admit("c", "first", attachments=[Attachment(b"pdf", name="a.pdf")])
    attempt = store.submissions.claim("w")
    attempt.step("count", lambda: 3)
    attempt.stream().append("half")
    attempt.fail("boom")
    store.submissions.admit("c", "queued", queue="slow")
    live = store.streams.start("c")
    live.append("still going")
    live.flush()
    assert import_file(other, export("c")).skipped == {}
    entries = other.conversations.timeline("c", full=True)
    first, queued = other.submissions.list()
    assert [(e.kind, e.value, e.submission) for e in entries] == [
        ("submission", "first", first.id),
        ("output", "3", first.id),
        ("stream", "half", first.id),
        ("submission", "queued", queued.id),
        ("stream", "still going", None),
    ]
    assert (first.state, first.error, first.stream_id) == ("failed", "boom", entries[2].id)
    assert (queued.state, queued.queue) == ("aborted", "slow")
    assert other.values.read(first.attachments[0]) == b"pdf"
    assert [other.streams.get(e.id).state for e in entries[2::2]] == ["failed", "interrupted"]
    assert other.submissions.claim("w") is None and other.audit.verify().ok


def answer(store, question, **change):
    store.submissions.admit("c", question)
    attempt = store.submissions.claim("w")
    store.conversations.append("c", [NewEntry(f"on {question}", "assistant")], **change)
    attempt.complete()


def test_rewinding_an_imported_turn_brings_back_what_it_hid(store, other, export):
    answer(store, "one")
    answer(store, "two", retract=[store.conversations.timeline("c")[1].id])
    import_file(other, export("c"))
    assert [e.value for e in other.conversations.timeline("c")] == ["one", "two", "on two"]
    other.conversations.rewind("c", to=other.submissions.list()[1].id)
    assert [e.value for e in other.conversations.timeline("c")] == ["one", "on one"]


def test_a_later_export_adds_turns_unless_one_was_cut_off(store, other, export):
    answer(store, "one")
    for count in 2, 2:
        report = import_file(other, path := export("c"))
        assert report.messages == count
        path.unlink()
        answer(store, f"after {report.already}")
    store.submissions.admit("c", "queued")
    import_file(other, export("c"))
    path.unlink()
    store.submissions.claim("w").complete()
    with pytest.raises(Conflict, match="has changed"):
        import_file(other, export("c"))


def test_an_export_by_0_2_0_keeps_its_turns_answers(store, other, export):
    sent = store.submissions.admit("c", "go")
    attempt = store.submissions.claim("w")
    attempt.stream().append("Done.")
    attempt.complete()
    new = {"attempts", "queue", "stream_id", "joined_to", "retry_of", "follows", "repeats"}
    records = map(json.loads, (path := export("c")).read_text().splitlines())
    old = [{name: each[name] for name in each.keys() - new} for each in records]
    path.write_text("".join(json.dumps(each) + "\n" for each in old))
    import_file(other, path)
    (turn,) = other.submissions.list()
    assert turn.id != sent.id and other.submissions.answer(turn.id) == "Done."


def test_an_owners_export_has_all_of_theirs_and_nobody_elses(store, other, export):
    for name, owner in (("a", "ada"), ("b", "bob"), ("empty", "ada")):
        store.conversations.update(name, owner=owner)
    store.messages.append("a", "user", "mine")
    store.messages.append("b", "user", "not hers")
    path = export("--owner", "ada")
    assert "not hers" not in path.read_text()
    other.conversations.update("a", owner="eve")
    with pytest.raises(Conflict, match="another owner"):
        import_file(other, path)
    assert import_file(other, path, conversation="old").conversations == ("old/a", "old/empty")
    assert len(other.conversations.erase_owner("ada")) == 2
    assert import_file(other, path, conversation="old").conversations == ()


@pytest.mark.sqlite_only
def test_a_damaged_export_adds_nothing(store, other, export):
    store.messages.append("c", "user", "hello")
    store.submissions.admit("c", "go", attachments=[Attachment(b"pdf")])
    path = export("c")
    lines = path.read_text().splitlines(keepends=True)
    variants = [lines[:n] + lines[n + 1 :] for n in range(len(lines))]
    variants += [lines * 2, [line.replace("hello", "jello") for line in lines]]
    for variant in variants:
        path.write_text("".join(variant))
        with pytest.raises(InvalidInput):
            import_file(other, path, skip_damaged=True)
    assert other.conversations.list() == []
    for number, record in enumerate(map(json.loads, lines)):
        for field in record.keys() & {"type", "kind", "size", "at", "values", "text", "base64"}:
            wrong = json.dumps(record | {field: [1]}) + "\n"
            path.write_text("".join([*lines[:number], wrong, *lines[number + 1 :]]))
            with pytest.raises(InvalidInput):
                import_file(other, path)


@pytest.mark.sqlite_only
def test_a_mistake_writes_and_replaces_no_file(cli, store, url, tmp_path):
    store.messages.append("c", "user", "hello")
    for arguments in (["typo"], ["--owner", "typo"], [], ["c", "--owner", "ada"]):
        assert cli("export", url, *arguments, "-o", tmp_path / "out").error
    assert not (tmp_path / "out").exists()
    assert "exists" in cli("export", url, "c", "-o", url).error
    assert cli("export", url, "c").records[-1]["entries"] == 1


@pytest.mark.sqlite_only
def test_a_large_attachment_is_never_whole_in_memory(store, other, export):
    store.submissions.admit("c", "go", attachments=[Attachment(bytes(48 * 2**20))])
    tracemalloc.start()
    try:
        import_file(other, export("c"))
        assert tracemalloc.get_traced_memory()[1] < 24 * 2**20
    finally:
        tracemalloc.stop()
    assert other.submissions.list()[0].attachments[0].size == 48 * 2**20


def test_never_to_erase_survives_an_export_and_an_import(store, export, tmp_path):
    for name in ("kept", "ordinary"):
        store.conversations.update(name, owner="ada")
        store.messages.append(name, "user", "hello")
    store.conversations.retain("kept", None)
    with Store(tmp_path / "other.db", retention=Retention(conversations=LONG)) as other:
        import_file(other, export("--owner", "ada"))
        assert [bool(each.erase_at) for each in other.conversations.list()] == [False, True]


def test_an_export_has_a_chat_s_schedules_and_an_import_starts_none(store, other, export):
    store.schedules.set("digest", "c", "Sum up my day", cron="0 9 * * *", tz="Europe/Paris")
    store.schedules.set("theirs", "d", "Not for her", cron="0 9 * * *")
    text = (path := export("c")).read_text()
    assert "Sum up my day" in text and "Europe/Paris" in text and "Not for her" not in text
    assert import_file(other, path).skipped == {"conversation's schedules": 1}
    assert other.schedules.list() == []


def test_a_later_export_with_an_edit_is_refused(store, other, export):
    answer(store, "one")
    answer(store, "typo")
    import_file(other, path := export("c"))
    path.unlink()
    store.conversations.rewind("c", to=store.submissions.list()[1].id)
    answer(store, "fixed")
    with pytest.raises(Conflict, match="has changed"):
        import_file(other, path := export("c"))
    other.conversations.rewind("c", to=other.submissions.list()[1].id)
    import_file(other, path)
    assert [e.value for e in other.conversations.timeline("c")][::2] == ["one", "fixed"]


@pytest.mark.parametrize("way", ["import", "fork", "a fork's import"])
def test_a_delayed_turn_keeps_its_place_among_the_turns(store, other, export, clock, way):
    store.submissions.admit("c", "reminder", not_before=clock() + timedelta(hours=1))
    answer(store, "one")
    clock.advance(hours=2)
    store.submissions.claim("w").complete()
    answer(store, "two")
    store.conversations.fork("c", "d")
    name, copy = "c" if way == "import" else "d", store if way == "fork" else other
    import_file(other, export(name))
    copy.conversations.rewind(name, to=copy.conversations.timeline(name)[0].id)
    assert [e.value for e in copy.conversations.timeline(name)] == ["one", "on one"]
    assert copy.audit.verify().ok


def test_an_import_that_is_cut_off_leaves_whole_entries(store, other, export):
    def cut_off(stage, done, total):
        if stage == "writing":
            raise KeyboardInterrupt

    store.messages.append("c", "system", "so that a batch ends between a question and its answer")
    for number in range(130):
        sent = store.submissions.admit("c", str(number))
        (attempt := store.submissions.claim("w")).stream().append("Done.")
        attempt.complete()
        store.conversations.annotate("c", sent.id, {"stars": 5})
    with pytest.raises(KeyboardInterrupt):
        import_file(other, path := export("c"), progress=cut_off)
    *whole, last = other.submissions.list(limit=200)
    assert last.stream_id is None and all(other.streams.get(each.stream_id) for each in whole)
    import_file(other, path)
    assert other.submissions.answer(last.id) == "Done." and other.audit.verify().ok
    assert sum(bool(e.notes) for e in other.conversations.timeline("c", limit=300)) == 130


def test_an_export_that_lacks_a_chunk_or_nests_a_submission_is_refused(store, other, export):
    answer(store, "one")
    store.submissions.admit("c", "go")
    stream = store.submissions.claim("w").stream()
    stream.append("first half")
    stream.emit("note", 1)
    stream.flush()
    lines = list(map(json.loads, (path := export("c")).read_text().splitlines()))
    first, second = (line for line in lines if line.get("kind") == "submission")
    for edited, reason in (
        ([line for line in lines if line.get("data") != "first half"], "count of chunks"),
        ([e | {"submission": first["id"]} if e is second else e for e in lines], "no .submission"),
    ):
        path.write_text("".join(json.dumps(line) + "\n" for line in edited))
        with pytest.raises(InvalidInput, match=reason):
            import_file(other, path)
    assert other.conversations.list() == []
