import json
import re
from datetime import UTC, datetime, timedelta
from html import unescape

import pytest

from ebbstore import Attachment, Retention
from tests.browser import PHONE, overflowing, page  # noqa: F401
from tests.runs.support import park, start
from tests.servers import Postgres
from tests.support import TRANSCRIPTS, noise, sql
from tests.ui.scene import MARKUP, MCP, populate


@pytest.fixture
def report(cli, url, tmp_path):
    def report(*arguments, status=0):
        result = cli("report", url, *arguments, "-o", tmp_path / "report.html")
        assert result.status == status, result.err
        return (tmp_path / "report.html").read_text()

    return report


@pytest.fixture
def view(page, report, tmp_path):  # noqa: F811
    """Opens a report in the browser, and checks that it is all there is to load."""
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def view(*arguments):
        report(*arguments)
        page.goto((tmp_path / "report.html").as_uri())
        assert set(requests) == {page.url}
        assert complaints == []
        assert page.locator("script, img, link, iframe").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    return view


def bars(html, chart):
    """Each bar's label, with its bytes and its count, from its tooltip."""
    section = html.partition(f'id="{chart}"')[2].partition("</section>")[0]
    found = re.findall(r'title="(\d+) bytes? in (\d+) \w+"><b>(.*)</b>', section.replace(",", ""))
    return {label: (int(size), int(count)) for size, count, label in found}


def words(html, section):
    text = html.partition(f'id="{section}"')[2].partition("</section>")[0]
    return " ".join(unescape(re.sub("<[^>]*>", " ", text)).split())


@pytest.mark.sqlite_only
def test_a_browser_shows_the_seal_charts_queue_and_timeline(view, store, clock):
    gone = store.outputs.record("c", "first words " + noise(79_988), tool="read")
    store.submissions.admit("c", "do it", attachments=[Attachment(b"png", name="a.png")])
    store.submissions.claim("first worker")
    clock.advance(minutes=1)
    store.submissions.reconcile()
    attempt = store.submissions.claim("second worker")
    attempt.record(noise(80_000), tool="grep", keep=timedelta(days=10))
    attempt.record(noise(40_000), tool="ls", keep=timedelta(days=12))
    attempt.fail("out of tokens")
    store.submissions.admit("stuck", "hello")
    store.submissions.claim("dead worker")
    store.submissions.admit("waiting", "hello")
    shown = view("c")
    assert shown.inner_text("#verification h2") == "Verified"
    assert shown.inner_text("#seal") == store.audit.verify().seal
    assert "overdue by 1 day" in shown.inner_text("#overdue")
    for chart in ("#tools", "#expiry"):
        large, small = (
            bar.bounding_box() for bar in shown.locator(f"{chart} .bar .expiring").all()
        )
        assert large["width"] == pytest.approx(2 * small["width"], rel=0.01)
    queue = " ".join(shown.inner_text("#queue").split())
    assert "default 1 lease ran out 1 runnable 1 failed oldest 8 days" in queue
    assert "0 completed, 1 failed, 0 aborted, 1 retried after a lost lease" in queue
    assert "lease ran out stuck" in queue
    assert "runnable waiting" in queue
    work = shown.inner_text("details.submission")
    assert re.search("first worker lease ran out.*second worker failed.*out of tokens", work, re.S)
    assert "a.png" in work
    output = shown.locator("#entry-1")
    assert output.locator("summary .tag").inner_text() == "expired"
    output.locator("summary").click()
    assert output.locator(".words").inner_text().startswith("first words")
    for detail in (gone.ref.sha256, gone.ref.xxh3, "Preview only"):
        assert detail in output.inner_text()


@pytest.mark.sqlite_only
def test_stored_text_stays_text_in_the_browser(view, store):
    store.outputs.record(MARKUP, MARKUP + "\udc80\0", tool=MARKUP, meta={MARKUP: "\udc80"})
    store.submissions.admit(MARKUP, MARKUP, attachments=[Attachment(b"x", MARKUP, MARKUP)])
    store.submissions.claim(MARKUP).fail(MARKUP)
    store.submissions.admit(MARKUP, "w" * 4000)
    visible = MARKUP.replace("\u202e", r"\u202e")
    shown = view(MARKUP)
    assert shown.title() == "ebbstore report: store.db"
    assert shown.inner_text("#timeline q") == visible
    assert shown.inner_text("details.submission + .words") == visible
    assert shown.inner_text("#tools div b") == visible
    assert "\u202e" not in shown.content()
    assert visible in view().inner_text("#conversations")


@pytest.mark.sqlite_only
def test_the_real_transcripts_fit_the_page(view, cli, url):
    if not TRANSCRIPTS.exists():
        pytest.skip("needs the real transcripts")
    assert cli("import", url, *TRANSCRIPTS.glob("*.json*")).status == 0
    shown = view("claude-code-large-output")
    assert sum(count for _, count in bars(shown.content(), "tools").values()) == 136
    assert shown.locator("details.output").count() == 14
    assert shown.locator("summary [data-state=expiring]").count() == 1


def test_the_charts_count_each_value_by_what_has_become_of_it(report, open_store, clock):
    store = open_store(retention=Retention(attachments=timedelta(days=20)))
    store.outputs.record("c", "small", tool="ls")
    hidden = store.outputs.record("c", noise(40_000), tool="read")
    store.conversations.retract("c", hidden.id)
    store.outputs.record("c", noise(41_000), tool="read", keep=timedelta(days=11))
    store.outputs.record("c", noise(42_000), tool="read", keep=timedelta(days=99))
    store.outputs.record("erased", noise(43_000), tool="secret")
    store.conversations.erase("erased")
    store.outputs.record("pinned", noise(44_000), tool="grep", keep=timedelta(days=11))
    store.conversations.pin("pinned")
    store.submissions.admit("done", "hello", attachments=[Attachment(b"1234567")])
    store.submissions.claim("me").complete()
    store.submissions.admit("working", "hello")
    store.submissions.claim("me").record(noise(45_000), tool="grep")
    html = report("c")
    assert bars(html, "tools") == {"grep": (89_000, 2), "read": (83_000, 3), "ls": (5, 1)}
    assert list(bars(html, "tools")) == ["grep", "read", "ls"]
    assert "3 calls · 39.1 KiB expired" in words(html, "tools")
    assert "Already expired: 39.1 KiB in 1 value" in words(html, "expiry")
    assert bars(html, "expiry") == {
        "held": (89_000, 2),
        "within 3 days": (41_000, 1),
        "within 14 days": (7, 1),
        "later": (42_000, 1),
    }
    assert "Retracted, and only in the log: 1 entry" in html
    assert Postgres.PASSWORD not in html


@pytest.mark.sqlite_only
def test_the_next_expiry_agrees_with_the_chart(report, store, clock):
    clock.now = datetime.now(UTC)
    attempt = start(store)
    attempt.record(noise(40_000), tool="read")
    park(attempt.sleep, "nap", timedelta(hours=3))  # a wake-up is no expiry
    html = report("chat")
    assert "Next expiry none 39.1 KiB held" in words(html, "next")
    assert bars(html, "expiry") == {"held": (40_000, 1)}
    assert "expires in" not in words(html, "timeline")
    store.submissions.abort(attempt.submission.id)
    html = report()
    assert "Next expiry in 7 days" in words(html, "next")
    assert bars(html, "expiry") == {"within 7 days": (40_000, 1)}
    with store.streams.start("chat") as writer:
        writer.append("twelve bytes")
    html = report()
    assert "Next expiry in 10 minutes" in words(html, "next")
    assert bars(html, "expiry")["within 1 hour"] == (12, 1)
    store.conversations.pin("chat")
    html = report()
    assert "Next expiry none" in words(html, "next")
    assert bars(html, "expiry") == {"held": (40_012, 2)}


@pytest.mark.sqlite_only
def test_signals_tracebacks_and_a_retrys_copies_are_no_tool_calls(report, store):
    attempt = start(store)
    attempt.step("search", lambda: "found")
    store.submissions.signal(attempt.submission.id, "approval", "yes")
    try:
        raise KeyError("x")
    except KeyError as error:
        attempt.fail(error)
    assert store.submissions.get(attempt.submission.id).traceback
    store.submissions.retry(attempt.submission.id)
    assert bars(report(), "tools") == {"search": (5, 1)}


def test_the_report_says_what_is_stuck_and_fits_a_phone(view, store, clock):
    populate(store, clock)
    shown = view()
    queue = words(shown.content(), "queue")
    for said in (
        "6 behind 1 waiting 1 delayed 1 retrying 1 failed",
        "retrying rate-limited",
        "ConnectionError: 429",
        "an earlier submission of its conversation has not settled",
        "waits for the signal 'approval'",
        "delayed digest",
        "may start at",
        "KeyError: 'total'",
    ):
        assert said in queue
    assert set(MCP) <= set(shown.locator("#tools b").all_inner_texts())
    shown.set_viewport_size(PHONE)
    assert overflowing(shown) == []


@pytest.mark.sqlite_only
def test_a_timeline_fits_a_phone(view, store, clock):
    populate(store, clock)
    shown = view("research")
    shown.set_viewport_size(PHONE)
    shown.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
    assert overflowing(shown) == []
    assert min(each.bounding_box()["width"] for each in shown.locator(".said:visible").all()) > 330
    assert max(each.bounding_box()["height"] for each in shown.locator("summary > b").all()) < 45


LONG = {"path": "a.py", "text": noise(9000)}


@pytest.mark.sqlite_only
@pytest.mark.parametrize("given", [{"path": "a.py"}, LONG], ids=["inline", "sidecar"])
def test_a_tool_call_shows_its_name_and_arguments(report, store, given):
    text = json.dumps(given)
    for call in (
        {"type": "tool_use", "id": "1", "name": "edit", "input": given},
        {"id": "2", "type": "function", "function": {"arguments": text, "name": "edit"}},
        {"arguments": text, "call_id": "3", "name": "edit", "type": "function_call", "id": "f"},
    ):
        store.messages.append("c", "assistant", call)
    store.outputs.record("c", "done", tool="edit", meta={"call_id": "1"})
    store.outputs.record("c", "no such file", tool="edit", meta={"call_id": "2", "is_error": True})
    note = {"openai_item": {"fields": {"call_id": "3", "status": "failed"}}}
    store.outputs.record("c", "denied", tool="edit", meta=note)
    store.messages.append("c", "user", {"role": "user", "content": [{"text": "Thank you"}]})
    store.messages.append("c", "user", {"name": "Ada", "type": 7, "content": [None]})
    store.messages.append(
        "c", "assistant", {"type": "thinking", "thinking": "Hm", "signature": text}
    )
    html = report("c")
    rows = re.findall("<summary>(.*?)</summary>", html, re.S)
    assert all('<b>edit</b>(path="a.py"' in unescape(row) for row in rows[:6:2])
    assert [">failed<" in row for row in rows] == [False] * 2 + [True] * 4 + [False] * 3
    assert '"words">Thank you<' in html and '"words">{"name": "Ada"' in unescape(html)
    assert ">(thinking) Hm<" in rows[8]


@pytest.mark.sqlite_only
def test_an_imported_conversation_shows_its_own_dates(report, cli, url, tmp_path):
    times = "2021-03-04T05:06:00Z", "2021-03-05T07:08:00Z"
    records = [{"role": "user", "content": "hi", "timestamp": at} for at in times]
    (tmp_path / "old.json").write_text(json.dumps(records))
    assert cli("import", url, tmp_path / "old.json").status == 0
    assert "old imported 2021-03-04 05:06 2021-03-05 07:08 2" in words(report(), "conversations")
    assert "From 2021-03-04 05:06 to 2021-03-05 07:08" in words(report("old"), "timeline")


@pytest.mark.sqlite_only
def test_the_page_stops_growing_with_the_store(report, store):
    def grow(numbers):
        with store.batch():
            for number in numbers:
                store.outputs.record("long", noise(4000), tool=f"tool {number}")
                store.submissions.admit(f"chat {number}", "hello")
        return report("long"), report()

    small, large = grow(range(210)), grow(range(210, 900))
    assert len(large[0]) < 1.01 * len(small[0]) < 500_000
    assert len(large[1]) < 1.01 * len(small[1]) < 30_000
    assert bars(large[1], "tools")["all others"] == (890 * 4000, 890)
    assert "200 of 900 entries" in large[0]
    assert "The 20 most recent of 901" in large[1]
    assert "chat 899" in words(large[1], "conversations")
    before = re.search(r"--before (\d+)", large[0])[1]
    pages = report("long", "--before", before) + large[0]
    newest = store.conversations.timeline("long", before=10**6, limit=400)
    assert re.findall(r'id="entry-(\d+)"', pages) == [str(entry.position) for entry in newest]


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        ("DELETE FROM parts", "are missing"),
        ("DROP TABLE timeline", "The timeline could not be read"),
        ("DROP TABLE conversations", "the view conversations is missing"),
        ("UPDATE pages SET data = x'00' WHERE last_position = 2", "position 2"),
        ("UPDATE events SET link = zeroblob(32)", "chain"),
    ],
)
def test_a_damaged_store_still_gets_its_report(report, store, url, damage, finding):
    store.messages.append("c", "user", noise(10_000))
    store.outputs.record("c", "hello", tool="ls")
    sql(url, damage)
    for html in (report(status=1), report("c", status=1)):
        assert "Verification found" in html
        assert "Verified" not in html
    assert finding in html


@pytest.mark.sqlite_only
def test_the_report_checks_an_earlier_seal(report, store):
    store.messages.append("c", "user", "hello")
    assert "still holds" in report("--seal", store.audit.verify().seal)
    assert "was rewritten" in report("--seal", "1:" + "0" * 64, status=1)


@pytest.mark.sqlite_only
def test_a_report_is_private_and_replaces_only_an_earlier_report(
    cli, report, open_store, url, tmp_path
):
    open_store().close()
    assert "No tool output" in report()
    assert (tmp_path / "report.html").stat().st_mode & 0o777 == 0o600
    for own in (url, f"{url}-lock", f"{url}-wal"):
        assert "is not a report" in cli("report", url, "-o", own).error
    assert "Verified" in report()
