"""The real client against the manual's routes. The test is the worker."""

import base64
import re
from datetime import timedelta
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from tests.ai_sdk.pages import INTERRUPTED, revealing, said
from tests.runs.support import park
from tests.servers import eventually
from tests.support import drain
from tests.web.client import AWKWARD_CHUNKS


def say(attempt, *texts):
    stream = attempt.stream()
    for text in texts:
        stream.append(text)
    return stream


def state(view):
    return view["messages"][-1].get("metadata", {}).get("state")


@pytest.fixture
def turn(claim):
    def turn(page, answer):
        say(attempt := claim(), answer)
        attempt.complete()
        return page.done()

    return turn


@revealing
def test_parts_arrive_in_order_and_the_history_has_the_same(open_page, claim):
    page = open_page().send("Tides?")
    stream = say(attempt := claim())
    stream.emit("reasoning", "Look ")
    stream.emit("reasoning", "it up.")
    stream.append("One moment.")
    for id in "abc":
        stream.emit("tool_call", {"call_id": id, "tool": "tides", "arguments": {"port": id}})
    stream.emit("tool_result", {"call_id": "b", "error": "No such port"})
    stream.emit("tool_result", {"call_id": "a", "output": {"high": 6, "low": float("nan")}})
    stream.emit("finish", {"percent": 50})
    stream.emit("tool_result", {"call_id": "unknown"})
    stream.emit("tool_call", "malformed")
    stream.emit("json", {"__proto__": 1})
    stream.append("At six.")
    attempt.complete()

    def tool(id, state, **more):
        call = {"type": "tool-tides", "toolCallId": id, "input": {"port": id}}
        return call | {"providerExecuted": True, "state": state, **more}

    view = page.done()
    assert (view["status"], view["finishes"], view["toolCalls"]) == ("ready", ["stop"], [])
    view["messages"][1]["parts"][0].pop("id", None)  # only some versions keep it
    assert view["messages"][1] == {
        "id": attempt.submission.id,
        "role": "assistant",
        "metadata": {"state": "completed", "waits": []},
        "parts": [
            {"type": "reasoning", "text": "Look it up.", "state": "done"},
            {"type": "text", "text": "One moment.", "state": "done"},
            tool("a", "output-available", output={"high": 6, "low": None}),
            tool("b", "output-error", errorText="No such port"),
            tool("c", "output-available", output=None),
            {"type": "data-finish", "data": {"percent": 50}},
            {"type": "data-tool_result", "data": {"call_id": "unknown"}},
            {"type": "data-tool_call", "data": "malformed"},
            {"type": "data-json", "data": '{"__proto__": 1}'},
            {"type": "text", "text": "At six.", "state": "done"},
        ],
    }
    reloaded = open_page()
    assert reloaded.done()["messages"] == view["messages"]
    reloaded.validate()


@revealing
def test_a_call_that_was_refused_or_cut_short_does_not_look_done(open_page, claim):
    page = open_page().send("Q")
    stream = say(attempt := claim())
    for id, arguments in {"ran": '{"to": "Ada"}', "refused": "{broken", "cut": None}.items():
        stream.emit("tool_call", {"call_id": id, "tool": "mail", "arguments": arguments})
    for id in ("ran", "refused"):
        stream.emit("approval", {"call_id": id, "approved": id == "ran", "reason": None})
        stream.emit("tool_result", {"call_id": id})
    attempt.fail("No credit")
    for each in (page, open_page()):
        parts = each.done()["messages"][1]["parts"]
        assert [(p["input"], p["state"], p.get("errorText")) for p in parts[:3]] == [
            ({"to": "Ada"}, "output-available", None),
            ("{broken", "output-error", "It was not approved."),
            (None, "output-error", "It did not finish."),
        ]
        assert [p["type"] for p in parts[3:]] == ["data-approval"] * 2


def test_by_default_a_tools_part_has_only_its_name_and_state(open_page, claim):
    page = open_page().send("Q")
    stream = say(attempt := claim())
    for id in "abc":
        stream.emit("tool_call", {"call_id": id, "tool": "sql", "arguments": {"query": id}})
    stream.emit("tool_result", {"call_id": "a", "output": "secret"})
    stream.emit("tool_result", {"call_id": "b", "error": "secret"})
    request = {"signal": "s", "call_id": "c", "tool": "sql", "arguments": '{"query": "c"}'}
    stream.emit("approval_request", request)
    stream.emit("tool_result", {"call_id": "c", "output": "secret"})
    attempt.complete()
    call = {"type": "tool-sql", "providerExecuted": True, "input": None}
    done = {"state": "output-available", "output": None}
    for each in page, open_page(), open_page().call("resumeStream"):
        view = each.done()
        assert view["errors"] == view["toolCalls"] == []
        assert view["messages"][1]["parts"] == [
            call | done | {"toolCallId": "a"},
            call
            | {
                "toolCallId": "b",
                "state": "output-error",
                "errorText": "The call did not succeed.",
            },
            call | done | {"toolCallId": "c", "input": {"query": "c"}},
            {"type": "data-approval_request", "data": request},
        ]
        each.validate()


def test_any_text_stays_text(open_page, claim):
    texts = [*AWKWARD_CHUNKS, '\n\ndata: {"type":"finish"}\n\ndata: [DONE]\n\n']
    page = open_page().send("\udcff\r\n\ud83d")
    say(attempt := claim(), *texts)
    attempt.complete()
    expected = ["\udcff\r\n\ud83d", "".join(texts).replace("\ud83d\ude42", "🙂")]
    assert said(page.done()["messages"]) == expected
    assert said(open_page().done()["messages"]) == [
        re.sub("[\ud83d\udcff]", "\ufffd", t) for t in expected
    ]


def test_a_reload_in_mid_answer(open_page, claim):
    page = open_page().call("resumeStream")
    assert page.done()["messages"] == page.done()["errors"] == []
    page.send("Q")
    stream = say(attempt := claim(), "one ", "two ")
    page.shows("Q", "one two ")
    page.close()
    reloaded = open_page().call("resumeStream")
    reloaded.shows("Q", "one two ")
    stream.append("three")
    attempt.complete()
    view = reloaded.done()
    assert (said(view["messages"]), view["finishes"]) == (["Q", "one two three"], ["stop"])
    assert open_page().call("resumeStream").done()["messages"] == view["messages"]


@pytest.mark.parametrize("days", [0, 30])
def test_a_page_that_comes_back_after_the_end_gets_the_whole(open_page, claim, store, clock, days):
    page = open_page(resumes=False).send("Q")
    say(attempt := claim(), "wrong")
    page.shows("Q", "wrong")
    attempt.requeue()
    say(retry := claim(), "right")
    retry.complete()
    assert (page.done()["status"], page.done()["errors"]) == ("error", [INTERRUPTED])
    clock.advance(days=days)
    drain(store)
    view = page.call("resumeStream").done()
    assert (said(view["messages"]), view["status"]) == (["Q", "right"], "ready")


def test_a_retry_before_any_chunk_is_no_interruption(open_page, claim, turn):
    page = open_page().send("Q")
    attempt = claim()
    page.shows("Q", "")
    attempt.requeue()
    view = turn(page, "A")
    assert (said(view["messages"]), view["errors"]) == (["Q", "A"], [])


@pytest.mark.parametrize("started", [False, True])
def test_an_abort_is_no_finish(open_page, claim, store, api, started):
    page = open_page().send("Q")
    eventually(store.submissions.runnable)
    if started:
        say(attempt := claim(), "half")
    urlopen(f"{api}/chat/stop", data=b"").close()
    if started:
        attempt.fail("Stopped")
    view = page.done()
    assert (view["status"], view["finishes"], state(view)) == ("ready", [None], "aborted")
    assert said(view["messages"]) == ["Q", "half" * started]
    assert open_page().done()["messages"] == view["messages"]


def test_stopping_in_the_page_alone_leaves_the_work_running(open_page, claim):
    page = open_page().send("Q")
    stream = say(attempt := claim(), "half, ")
    page.shows("Q", "half, ")
    assert state(page.call("stop").done()) == "running"
    stream.append("and the rest")
    attempt.complete()
    assert said(page.call("resumeStream").done()["messages"]) == ["Q", "half, and the rest"]


def test_a_failure_is_an_error_that_hides_its_cause(open_page, claim):
    page = open_page().send("Q")
    say(attempt := claim(), "half")
    attempt.fail("password=hunter2")
    view = page.done()
    assert (view["errors"], state(view)) == (["The answer failed."], "failed")
    assert "hunter2" not in str([view, open_page().done()])


def test_an_erasure_in_mid_answer_is_an_error(open_page, claim, store, api):
    page = open_page().send("Q")
    say(claim(), "half")
    page.shows("Q", "half")
    store.conversations.erase("chat")
    assert page.done()["errors"] == ["The chat was erased."]
    for path in "chat", "chat/stream":
        with pytest.raises(HTTPError, match="410") as refused:
            urlopen(f"{api}/{path}")
        refused.value.close()


def test_a_double_send_is_answered_once(open_page, claim, store):
    message = {"id": "m1", "parts": [{"type": "text", "text": "Q"}]}
    pages = [open_page(), open_page(), open_page()]
    for page in pages[:2]:
        page.call("sendMessage", message)
    say(attempt := claim(), "A")
    attempt.complete()
    pages[2].call("sendMessage", message)
    assert [said(page.done()["messages"]) for page in pages] == [["Q", "A"]] * 3
    assert len(store.submissions.list()) == 1


def test_a_reload_follows_each_queued_turn_even_past_a_failure(
    open_page, claim, store, turn, clock
):
    for text in ("Q1", "Q2"):
        store.submissions.admit("chat", text)
    store.submissions.admit("chat", "Later", not_before=clock() + timedelta(days=1))
    say(attempt := claim(), "A1")
    page = open_page().call("resumeStream")
    page.shows("Q1", "A1", "Q2")
    attempt.fail("No")
    messages = turn(page, "A2")["messages"]
    assert said(messages) == ["Q1", "A1", "Q2", "A2"]
    assert [each["metadata"]["state"] for each in messages[1::2]] == ["failed", "completed"]


@revealing
def test_a_delayed_turns_reply_is_found_behind_a_long_later_turn(open_page, claim, store, clock):
    delayed = store.submissions.admit("chat", "Later", not_before=clock() + timedelta(days=1))
    store.submissions.admit("chat", "Q")
    attempt = claim()
    with store.batch():
        for number in range(600):
            attempt.record(str(number), tool="count")
    attempt.complete()
    clock.advance(days=2)
    say(attempt := claim()).emit("reasoning", "It is time.")
    page = open_page().call("resumeStream")
    page.until(lambda view: "It is time." in str(view["messages"]))
    attempt.append("assistant", "Wake up.")
    attempt.complete()
    assert said(page.done()["messages"])[:2] == ["Later", "Wake up."]
    assert store.submissions.answer(delayed.id) == "Wake up."


def test_a_joined_follow_up_does_not_repeat_the_answer(open_page, claim):
    page = open_page().send("Q1")
    stream = say(attempt := claim(), "one ")
    page.shows("Q1", "one ")
    page.send("Q2")
    eventually(attempt.join)
    stream.append("two")
    attempt.complete()
    for each in (page, open_page().call("resumeStream")):
        assert said(each.done()["messages"]) == ["Q1", "one two", "Q2"]


def test_regenerating_and_editing_rewind(open_page, store, turn):
    page = open_page()
    turn(page.send("Q1"), "A1")
    turn(page.send("Q2"), "A2")
    for answer in ("B2", "C2"):
        messages = turn(page.call("regenerate"), answer)["messages"]
        assert said(messages) == ["Q1", "A1", "Q2", answer]
    page = open_page()
    messages = turn(page.call("regenerate", {"messageId": messages[1]["id"]}), "B1")["messages"]
    assert said(messages) == ["Q1", "B1"]
    messages = turn(page.send("Edited", messageId=messages[0]["id"]), "C1")["messages"]
    assert open_page().done()["messages"] == messages
    assert [entry.value for entry in store.conversations.timeline("chat")] == ["Edited", "C1"]


@revealing
def test_a_run_that_waits_stays_open_and_says_what_for(open_page, claim, store, clock):
    page = open_page().send("Tidy up")
    stream = say(attempt := claim(), "May I? ")
    stream.emit("tool_call", {"call_id": "1", "tool": "delete", "arguments": {}})
    park(attempt.wait_for, "approval")
    page.until(lambda view: state(view) == "waiting")
    clock.advance(days=2)
    drain(store)
    pages = [page, open_page().call("resumeStream")]
    for each in pages:
        view = each.until(lambda view: state(view) == "waiting")
        assert (view["status"], said(view["messages"])[1]) == ("streaming", "May I? ")
        (wait,) = view["messages"][1]["metadata"]["waits"]
        assert wait == {"kind": "signal", "name": "approval", "until": None}
    store.submissions.signal(view["messages"][1]["id"], wait["name"], True)
    stream = say(attempt := claim())
    assert (
        page.until(lambda view: state(view) == "running")["messages"][1]["metadata"]["waits"] == []
    )
    stream.emit("tool_result", {"call_id": "1", "tool": "delete", "output": "gone"})
    stream.append("Done.")
    attempt.complete()
    for view in [each.done() for each in pages]:
        parts = view["messages"][1]["parts"]
        assert [p.get("text") or p["output"] for p in parts] == ["May I? ", "gone", "Done."]
        assert (view["errors"], view["finishes"]) == ([], ["stop"])


def test_files_become_attachments_and_come_back(open_page, claim, store, turn):
    data = bytes(range(256)) * 100
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    files = [{"type": "file", "mediaType": "image/png", "filename": "é.png", "url": url}]
    turn(open_page().call("sendMessage", {"files": files}), "A chart")
    page = open_page()
    assert page.done()["messages"][0]["parts"] == files
    page.call("regenerate")
    (ref,) = claim().submission.attachments
    assert (ref.name, ref.media_type, store.values.read(ref)) == ("é.png", "image/png", data)


def test_a_handler_need_not_stream(open_page, claim, store):
    store.messages.append("chat", "system", "A secret prompt")
    store.messages.append("chat", "assistant", "Welcome")
    page = open_page()
    for n in "12":
        page.send(f"Q{n}")
        (attempt := claim()).record("a private output", tool="search")
        attempt.append("assistant", f"A{n}")
        attempt.complete()
        page.done()
    for each in (page, open_page()):
        assert said(each.done()["messages"]) == ["Welcome", "Q1", "A1", "Q2", "A2"]


def test_a_message_given_to_complete_is_shown(open_page, claim):
    page = open_page().send("Q")
    say(attempt := claim()).complete({"high": 6})
    attempt.complete()
    assert page.done()["messages"][1]["parts"] == [{"type": "data-message", "data": {"high": 6}}]
