import json
import os
import subprocess
import sys

from tests.support import ROOT
from tests.telemetry.recording import SECRET


def record(scene, url):
    command = [sys.executable, "-m", "tests.telemetry.recording", scene, url]
    printed = subprocess.check_output(
        command, cwd=ROOT, text=True, env=os.environ | {"OTEL_SDK_DISABLED": "false"}
    )
    assert SECRET not in printed and "dummy-secret" not in printed
    return json.loads(printed)


def by(label, points):
    return {point["attributes"][label]: point["value"] for point in points if point["value"]}


def test_one_trace_leads_from_the_request_through_a_wait_in_another_process(url, database):
    (sent, request), before = record("admit", url)
    spans, after = record("work", url)

    assert (sent["name"], sent["kind"]) == ("admit gpu", "SpanKind.PRODUCER")
    assert sent["parent_id"] == request["context"]["span_id"]
    assert {span["context"]["trace_id"] for span in spans} == {request["context"]["trace_id"]}
    attempts = [span for span in spans if span["name"] == "process gpu"]
    named = "ebbstore.attempt", "ebbstore.resumed", "ebbstore.outcome", "error.type"
    assert [[span["attributes"].get(name) for name in named] for span in attempts] == [
        [1, False, "waiting", None],
        [1, True, "requeued", "ConnectionError"],
        [2, False, "completed", None],
    ]
    for span in attempts:
        assert (
            span["parent_id"]
            == span["links"][0]["context"]["span_id"]
            == sent["context"]["span_id"]
        )
        for name in (
            "messaging.message.id",
            "messaging.message.conversation_id",
            "messaging.system",
        ):
            assert span["attributes"][name] == sent["attributes"][name]

    def inside(parent):
        return [span for span in spans if span["parent_id"] == parent["context"]["span_id"]]

    steps = [
        [(s["name"], s["attributes"]["ebbstore.step.replayed"]) for s in inside(a)]
        for a in attempts
    ]
    assert steps == [[("step read", False)], *[[("step read", True), ("step answer", False)]] * 2]
    names = "ebbstore.step.name", "gen_ai.tool.name"
    found = [[span["attributes"].get(name) for name in names] for span in inside(attempts[2])]
    assert found == [["read", "read"], ["answer:call_7", None]]
    assert [span["name"] for span in inside(inside(attempts[2])[1])] == ["model"]

    assert by("ebbstore.state", before["ebbstore.queue.depth"]) == {"runnable": 1}
    assert by("messaging.destination.name", before["ebbstore.queue.age"]) == {"gpu": 300}
    assert by("messaging.destination.name", before["messaging.client.sent.messages"]) == {"gpu": 1}
    assert before["messaging.client.operation.duration"][0]["count"] == 1
    (commits,) = before["db.client.operation.duration"]
    assert (commits["count"], commits["attributes"]["db.system.name"][:6]) == (2, database[:6])
    assert "messaging.client.sent.messages" not in after  # a fork's copy is not sent
    assert by("messaging.operation.name", after["messaging.client.consumed.messages"]) == {
        "claim": 3
    }
    assert by("ebbstore.state", after["ebbstore.submissions.settled"]) == {"completed": 1}
    assert sum(point["count"] for point in after["messaging.process.duration"]) == 3
    assert by("ebbstore.kind", after["ebbstore.expired"]) == {"value": 2}
    assert after["ebbstore.expired.size"][0]["value"] == 2 * 10_000 * len(SECRET)
    assert after["ebbstore.conversations.erased"][0]["value"] == 1
    assert by("ebbstore.part", after["ebbstore.size"]).keys() >= {"log", "views"}


def test_a_gauge_names_the_limit_that_holds_each_queue_back(url):
    points = record("limit", url)[1]["ebbstore.queue.held"]
    labels = "messaging.destination.name", "ebbstore.limit"
    assert sorted((*map(point["attributes"].get, labels), point["value"]) for point in points) == [
        (limit, limit, 1) for limit in ("concurrency", "paused", "per_owner", "rate")
    ]


def test_with_no_sdk_nothing_is_stored_for_it(store):
    store.submissions.admit("chat", "go")
    assert next(store.audit.replay()).data["trace"] is None
