"""A small store with one of everything that an operator looks for."""

import base64
from datetime import UTC, datetime, timedelta

from ebbstore import Attachment, Retry, Worker
from tests.runs.support import claim, park
from tests.servers import eventually
from tests.support import noise

MARKUP = "</pre></title></svg><script>document.title=1</script><img src=x> \"'{{ 7 * 7 }}\u202e"
GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
MCP = [f"mcp__github_server__{name}" for name in ("get_issue", "get_pull_request", "search_code")]


def populate(store, clock):
    """Returns the id of the failed submission."""

    def start(conversation, message, **options):
        store.submissions.admit(conversation, message, **options)
        return claim(store)

    clock.now = datetime.now(UTC) - timedelta(days=9)
    store.outputs.record("logs", noise(300_000), tool="read_file")
    clock.advance(days=7)
    store.tick()
    attempt = start("research", "Why does the nightly build fail?")
    results = [
        "#412 The nightly build times out. " + "".join(f"Run {n} failed. " for n in range(4000)),
        "404: there is no such pull request",
        "".join(f"ci/nightly.yml:{n}: docker pull test-image-{n}\n" for n in range(1, 4000)),
    ]
    for number, tool in enumerate(MCP):
        call = {"type": "tool_use", "id": str(number), "name": tool, "input": {"query": "nightly"}}
        attempt.append("assistant", call)
        attempt.record(
            results[number], tool=tool, meta={"call_id": str(number), "is_error": number == 1}
        )
    attempt.append("assistant", "It times out while it downloads the test images.")
    attempt.complete()
    store.conversations.update("research", owner="ada", title="The nightly build")

    clock.now = datetime.now(UTC) - timedelta(minutes=20)
    sheet = Attachment(b"month,sum\n", "text/csv", "invoices.csv")
    failing = start("invoices", "Add up the invoices", attachments=[sheet])
    failing.step("parse", lambda: {"rows": 12})
    try:
        raise KeyError("total")
    except KeyError as error:
        failing.fail(error)

    waiting = start("refund", "Refund order 1182")
    waiting.step("look_up_order", lambda: "Order 1182: two lamps. " * 2000)
    waiting.requeue()
    waiting = claim(store)
    waiting.step("draft", lambda: "Dear Grace, your refund is on its way.")
    park(waiting.wait_for, "approval", timeout=timedelta(days=2))
    store.conversations.update("refund", owner="grace", title="A refund for two lamps")

    def refuse(attempt):
        raise ConnectionError("429 Too Many Requests")

    limited = store.submissions.admit("rate-limited", "Translate chapter 1", timeout=timedelta(1))
    slow = Retry(first=timedelta(hours=2), longest=timedelta(hours=2))
    with Worker(store, refuse, retry=slow):
        eventually(lambda: store.submissions.get(limited.id).not_before)
    for chapter in range(2, 8):
        store.submissions.admit("rate-limited", f"Translate chapter {chapter}")
    store.submissions.admit("digest", "Send the digest", not_before=clock.now + timedelta(days=1))
    store.submissions.admit("index", "Index the new files", queue="batch")
    clock.now = datetime.now(UTC)
    return failing.submission.id


def shows(tab, selector, text):
    tab.locator(selector, has_text=text).first.wait_for()
