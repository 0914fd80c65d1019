"""What the records of each format become."""

import json
from datetime import UTC, datetime

import pytest

from ebbstore import LimitExceeded, ValueExpired
from ebbstore.importers import ImportReport, import_file
from tests.importers.samples import (
    CHAT,
    CLAUDE,
    PNG,
    PNG_BASE64,
    answer,
    contents,
    entries,
    record,
    said,
    save,
    tool_call,
    tool_result,
    tool_use,
)
from tests.support import START, TRANSCRIPTS, drain


def test_a_claude_code_log_becomes_messages_and_outputs(store, tmp_path):
    report = import_file(store, save(tmp_path, CLAUDE))
    assert report == ImportReport(("log",), 5, 2, 0, {"summary record": 1})
    assert contents(store) == [
        ("message", "user", "What is in café.txt? 🙂"),
        ("message", "assistant", "Let me see."),
        ("message", "assistant", tool_use("t1", "Read")),
        ("output", "Read", "one\r\ntwo\u2028three"),
        ("message", "assistant", tool_use("t2", "Grep")),
        ("output", "Grep", [{"type": "text", "text": "no"}]),
        ("message", "assistant", "Trois lignes, voilà."),
    ]
    failed = entries(store)[5]
    assert failed.meta == {"uuid": "uuid-5", "call_id": "t2", "is_error": True}
    assert failed.at == datetime(2025, 3, 1, 10, 0, 5, 250_000, UTC)


def test_chat_messages_become_messages_and_outputs(store, tmp_path):
    report = import_file(store, save(tmp_path, CHAT), conversation="named")
    assert report == ImportReport(("named",), 4, 1, 0, {})
    assert contents(store, "named") == [
        ("message", "system", "Be brief."),
        ("message", "user", "What is in café.txt? 🙂"),
        ("message", "assistant", tool_call("c1", "read")),
        ("output", "read", "one\r\ntwo\u2028three"),
        ("message", "assistant", "Trois lignes, voilà."),
    ]


@pytest.mark.sqlite_only
def test_each_result_gets_its_own_tool_when_call_ids_repeat(store, tmp_path):
    def calls(*names):
        return {"role": "assistant", "tool_calls": [tool_call("same", name) for name in names]}

    log = [calls("abandoned"), said("no"), calls("a", "b"), answer("same", "1")]
    log += [answer("same", "2"), calls("c"), answer("same", "2"), answer("unasked", None)]
    log += [{"role": "function", "name": "legacy", "content": 42}]
    import_file(store, save(tmp_path, log))
    outputs = [(tool, value) for kind, tool, value in contents(store) if kind == "output"]
    assert outputs == [("a", "1"), ("b", "2"), ("c", "2"), ("unknown", ""), ("legacy", "42")]


@pytest.mark.sqlite_only
def test_images_in_messages_become_bytes_and_those_in_results_stay_in_them(store, tmp_path):
    def image(data):
        source = {"type": "base64", "media_type": "image/png", "data": data}
        return {"type": "image", "source": source}

    def linked(url):
        return {"type": "image_url", "image_url": {"url": url}}

    kept = [image("not base64!"), linked("https://example.com/cat.png")]
    log = [
        record(1, "user", [image(PNG_BASE64), image(f"{PNG_BASE64[:8]}\n{PNG_BASE64[8:]}")]),
        said([linked(f"data:image/png;base64,{PNG_BASE64}"), *kept]),
        record(2, "user", [tool_result("t", [image(PNG_BASE64)])]),
    ]
    import_file(store, save(tmp_path, log))
    assert [e.value for e in entries(store)] == [PNG, PNG, PNG, *kept, [image(PNG_BASE64)]]
    assert {e.ref.media_type for e in entries(store)[:3]} == {"image/png"}


@pytest.mark.sqlite_only
def test_content_beside_plain_text_is_kept(store, tmp_path):
    thinking = {"type": "thinking", "thinking": "hm", "signature": "s"}
    cited = {"type": "text", "text": "so", "citations": [{"url": "u"}]}
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"title": "t"}]}
    log = [
        record(1, "assistant", [thinking, cited, search, found]),
        {"role": "assistant", "content": None, "refusal": "No."},
        {"type": "system", "content": "Conversation compacted"},
    ]
    import_file(store, save(tmp_path, log))
    assert contents(store) == [
        *[("message", "assistant", block) for block in (thinking, cited, search)],
        ("output", "web_search", [{"title": "t"}]),
        ("message", "assistant", {"refusal": "No."}),
        ("message", "system", "Conversation compacted"),
    ]


@pytest.mark.sqlite_only
def test_a_record_is_known_by_its_shape_when_its_label_is_unusual(store, tmp_path):
    log = [record(1, "user", "hi", type="User"), {**answer("c", "found"), "role": "Tool"}]
    import_file(store, save(tmp_path, log))
    assert contents(store) == [("message", "user", "hi"), ("output", "unknown", "found")]


@pytest.mark.sqlite_only
def test_the_report_says_what_was_skipped_and_shows_no_escape(store, tmp_path):
    log = [
        {"type": "\x1b[2J"},
        said(""),
        {**said("local time"), "timestamp": "2025-03-01 10:00", "weight": 1},
        {**said("epoch"), "created_at": 86_400},
    ]
    assert import_file(store, save(tmp_path, log)).skipped == {
        "empty message": 1,
        "other record": 1,
        "time that is unreadable or has no zone": 1,
        "weight field": 1,
    }
    assert [e.at for e in entries(store)] == [START, datetime(1970, 1, 2, tzinfo=UTC)]


@pytest.mark.sqlite_only
@pytest.mark.parametrize("content", ["", "\n", "\ufeff", "[]", '{"type": "summary"}\n'])
def test_a_log_with_no_messages_is_no_error(store, tmp_path, content):
    report = import_file(store, save(tmp_path, content))
    assert (report.conversations, report.messages, report.outputs) == ((), 0, 0)
    assert store.conversations.list() == []


def test_retention_counts_from_the_import_and_not_from_the_original_time(store, clock, tmp_path):
    import_file(store, save(tmp_path, [record(1, "user", [tool_result("t", "x" * 40_000)])]))
    clock.advance(days=6)
    assert not entries(store)[0].expired
    clock.advance(days=1)
    assert entries(store)[0].expired


def results_in(path):
    """Each tool result with its tool's name, read without the importer."""
    tools, results = {}, []
    if path.suffix == ".json":
        for message in json.loads(path.read_bytes()):
            tools |= {c["id"]: c["function"]["name"] for c in message.get("tool_calls", [])}
            if message["role"] == "tool":
                results.append((tools[message["tool_call_id"]], message["content"]))
        return results
    for line in path.read_bytes().splitlines():
        content = json.loads(line).get("message", {}).get("content")
        for block in content if isinstance(content, list) else []:
            if block["type"] == "tool_use":
                tools[block["id"]] = block["name"]
            elif block["type"] == "tool_result":
                results.append((tools[block["tool_use_id"]], block["content"]))
    return results


@pytest.mark.skipif(not TRANSCRIPTS.is_dir(), reason="needs the real transcripts")
def test_real_transcripts_read_back_equal_and_only_the_large_output_expires(store, clock):
    paths = sorted(TRANSCRIPTS.glob("*.json*"))

    def outputs():
        return [e for path in paths for e in entries(store, path.stem) if e.kind == "output"]

    assert sum(import_file(store, path).outputs for path in paths) == 136
    before = outputs()
    sources = [result for path in paths for result in results_in(path)]
    assert [(e.tool, store.values.read(e.ref)) for e in before] == sources

    clock.advance(days=8)
    assert drain(store) == (1, 0)
    (large,) = [index for index, e in enumerate(before) if e.ref.size > 32 * 1024]
    after = outputs()
    gone = after.pop(large)
    assert gone.expired and gone.ref.preview == before.pop(large).ref.preview
    assert gone.ref.matches(sources[large][1]) and not gone.ref.matches(gone.ref.preview)
    with pytest.raises(ValueExpired):
        store.values.read(gone.ref)
    assert after == before

    again = [import_file(store, path) for path in paths]
    assert [(report.messages, report.outputs) for report in again] == [(0, 0)] * 4


def test_what_a_request_tells_the_model_beside_its_messages_is_said_to_be_skipped(store, tmp_path):
    (file := tmp_path / "request.json").write_text(json.dumps({"system": "s", "messages": CHAT}))
    assert import_file(store, file).skipped["request's system"] == 1


def test_json_that_is_too_deep_is_refused_before_any_write(store, tmp_path):
    deep = {"role": "user", "content": [{"x": json.loads("[" * 300 + "]" * 300)}]}
    with pytest.raises(LimitExceeded, match="Nothing was imported"):
        import_file(store, save(tmp_path, [{"role": "user", "content": "a"}] * 300 + [deep]))
