"""Files of other programs are refused by name, and torn lines are passed over only on request."""

import gzip
import json
import lzma
from datetime import UTC, datetime

import pytest

from ebbstore import InvalidInput
from ebbstore.importers import import_file
from tests.harness.faults import set_limit
from tests.importers.samples import (
    CHAT,
    CLAUDE,
    ROLLOUT,
    entries,
    lines,
    node,
    said,
    save,
    tool_call,
    values,
)

pytestmark = pytest.mark.sqlite_only
HI = said("hi")
ROOT = node(1, None, "user", "hi")
QUOTE = {"type": "draft", "sessionId": "s1", "message": said("quoted")}
FOREIGN = {
    "a gzip file": gzip.compress(lines(CHAT).encode()),
    "xz file": lzma.compress(lines(CHAT).encode()),
    "line 1: .*type 'module'": [{"name": "x", "type": "module"}],
    "line 2: .*type 'step'": [HI, {"type": "step", "text": "dropped"}, HI],
    r"type 'us\\xe9r '": [{"type": "usér ", "message": HI}],
    "type 'tool_result'": [*CLAUDE, {"type": "tool_result", "output": "dropped"}],
    "line 1: .*type 'draft'": [QUOTE],
    "line 2: .*type 'draft'": [{"type": "user", "sessionId": "s1", "message": HI}, QUOTE],
    "type 'reply'": [ROOT, {**node(2, 1, "assistant", "dropped"), "type": "reply"}],
    "type 'agent'": [ROOT, {"type": "agent", "message": said("dropped")}],
    "type 'toolResponse'": [ROOT, {**QUOTE, "type": "toolResponse"}],
    "page of an OpenAI list": [{"object": "list", "data": [HI]}],
    "chat completion": [{"choices": [{"message": HI}]}],
    "ChatGPT": json.dumps([{"title": "t", "mapping": {}}]),
    "Gemini CLI": [{"projectHash": "p", "messages": [{"type": "user", "content": "hi"}]}],
    "Cursor": [{"role": "user", "message": {"content": "hi"}}],
    "Pi, OpenClaw": [{"type": "message", "parentId": None, "message": said("4", "toolResult")}],
    "Copilot": [{"type": "session.start", "data": {}}],
    "codex exec": [{"type": "thread.started", "thread_id": "t"}],
    "LangChain": [{"type": "system", "content": "Be brief."}, {"type": "human", "content": "hi"}],
    "Vercel": [said([{"type": "tool-call", "toolName": "t"}], "assistant")],
    "response items are missing": [each for each in ROLLOUT if each["type"] != "response_item"],
    '"parts" in place of': [{"role": "model", "parts": [{"text": "hi"}]}],
    '"email" in place of': [{"role": "admin", "email": "ann@example.com"}],
    '"text" in place of': [{**said(""), "text": "hi"}],
    'field "toolInvocations"': [{**HI, "toolInvocations": [{"result": 4}]}],
    "observation message is a tool's result": [HI, said("4", "observation")],
    "line 1: .*holds a tool's result": [said([{"toolResult": {"content": [{"text": "4"}]}}])],
    "line 2: .*holds a tool's result": [
        HI,
        {"role": "assistant", "tool_calls": [{**tool_call("c", "t"), "result": "4"}]},
    ],
}


@pytest.mark.parametrize("name", FOREIGN)
def test_another_programs_file_is_refused_by_name(store, tmp_path, name):
    for skip_damaged in (False, True):
        with pytest.raises(InvalidInput, match=f"{name}.*Nothing was imported"):
            import_file(store, save(tmp_path, FOREIGN[name]), skip_damaged=skip_damaged)
    assert store.conversations.list() == []


def test_a_new_type_of_record_in_a_claude_code_log_is_skipped(store, tmp_path):
    log = [{"type": "mood", "sessionId": "s"}, *CLAUDE[1:]]
    assert import_file(store, save(tmp_path, log)).skipped == {"mood record": 1}


def test_bookkeeping_that_quotes_a_message_is_skipped_and_counted(store, tmp_path):
    blob, flat = {**QUOTE, "type": "api-request-blob"}, {"type": "echo", "sessionId": "s1", **HI}
    log = [blob, ROOT, blob, QUOTE, flat, node(2, 1, "assistant", "Hello")]
    skipped = import_file(store, save(tmp_path, log)).skipped
    assert skipped == {"api-request-blob record": 2, "draft record": 1, "echo record": 1}
    assert values(store) == ["hi", "Hello"]


def test_every_other_key_of_a_wrapper_is_counted(store, tmp_path):
    wrapper = {"messages": [HI], "response": said("yes", "assistant"), "\x1b[2J": 1}
    skipped = import_file(store, save(tmp_path, [wrapper])).skipped
    assert skipped == {"request's other": 1, "request's response": 1}


def test_a_result_under_output_and_a_time_in_milliseconds_are_read(store, tmp_path):
    log = [{"role": "tool", "output": "rain", "timestamp": 1_700_000_000_000}]
    assert import_file(store, save(tmp_path, log)).skipped == {}
    (output,) = entries(store)
    assert (output.value, output.at) == ("rain", datetime(2023, 11, 14, 22, 13, 20, tzinfo=UTC))


@pytest.mark.parametrize("read_bytes", [7, 4096])
def test_a_line_torn_at_any_byte_is_skipped_and_reported(store, tmp_path, monkeypatch, read_bytes):
    set_limit(monkeypatch, "import read bytes", read_bytes)
    line = lines([said([{"é🙂": [12, {"a": None}]}])]).encode().strip()
    good = lines([HI]).encode()
    halves = [half for cut in range(1, len(line)) for half in (line[:cut], line[cut:])]
    for torn in [*halves, b"\0" * 50, line[:20] + line]:
        path = save(tmp_path, good + torn + b"\n" + good + torn + b"\n")
        report = import_file(store, path, skip_damaged=True)
        assert (report.damaged_lines, report.skipped) == ((2, 4), {"damaged line": 2}), torn
    assert values(store) == ["hi", "hi"]


@pytest.mark.parametrize("torn", ['{"role": "us', 'er", "content": "hi"}'])
def test_the_error_for_a_torn_line_names_the_option(store, tmp_path, torn):
    path = save(tmp_path, f"{lines([HI])}{torn}\n{lines([HI])}")
    with pytest.raises(InvalidInput, match=r"line 2: .*--skip-damaged"):
        import_file(store, path)


def test_a_torn_first_line_is_skipped(store, tmp_path):
    path = save(tmp_path, '{"role": "us\n' + lines([HI]))
    assert import_file(store, path, skip_damaged=True).damaged_lines == (1,)
    assert values(store) == ["hi"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# Notes\n\nNo JSON here.\n", "No line of this file"),
        (json.dumps({"messages": CHAT}, indent=1).replace("brief.", '"'), "not valid JSON"),
        ('{"messages": [\n' + lines([HI, HI]) + "]}\n", "not valid JSON"),
        (f"[{lines([HI])},oops]", "not valid JSON"),
        (lines([HI, said("café")]).encode("cp1252"), "line 2: This is not UTF-8"),
    ],
    ids=["prose", "pretty", "wrapper", "list", "encoding"],
)
def test_skip_damaged_does_not_make_a_log_of_anything(store, tmp_path, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        import_file(store, save(tmp_path, content), skip_damaged=True)
