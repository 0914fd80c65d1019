import re

import pytest

from ebbstore import Attachment
from tests.browser import PHONE, overflowing
from tests.runs.support import start
from tests.ui.scene import GIF, MARKUP, populate, shows


def test_two_tabs_follow_an_answer_to_its_end(tab, ui, store):
    attempt, phone = start(store), tab.context.new_page()
    phone.set_viewport_size(PHONE)
    tab.goto(ui.url("conversation", name="chat"))
    tab.click("#entry-1 summary")
    writer = attempt.stream()
    writer.append("High tide ")
    shows(tab, ".live", "High tide")
    phone.goto(ui.url("submission", id=attempt.submission.id))
    attempt.record("12:00", tool="clock")  # the page changes around the answer
    writer.append("is at <b>six</b>.")
    for each in (tab, phone):
        shows(each, "main", "clock")
        shows(each, ".live", re.compile(r"^High tide is at <b>six</b>\.$"))
        assert overflowing(each) == []
    writer.complete()
    attempt.complete()
    for each in (tab, phone):
        shows(each, "h2 .tag, .submission summary .tag", "completed")
        assert each.locator(".live").count() == 0
        assert "High tide is at <b>six</b>." in each.inner_text("main")
    assert tab.is_visible("#entry-1 dl") and tab.is_visible(".stream + .words")  # as they were left
    store.conversations.erase("chat")
    shows(tab, "#error", "or it was erased")
    assert "High tide" not in tab.content()
    ui.close()
    shows(phone, "#status", "No connection")


def test_an_operator_finds_what_is_stuck_on_a_phone(tab, ui, store, clock):
    populate(store, clock)
    tab.set_viewport_size(PHONE)
    tab.goto(ui.link)

    def go(link, selector, text):
        assert overflowing(tab) == []
        tab.locator(link).first.click()
        shows(tab, selector, text)

    go(".counts a:text('retrying')", ".work .error", "ConnectionError: 429")
    go("nav a:text('Failures')", ".traceback", 'raise KeyError("total")')
    go(".work .note a", ".step", "parse")
    go("dd:has-text('invoices.csv') a:text('View')", "#text", "month,sum")
    with tab.expect_download() as download:
        tab.click("a:text('Download')")
    assert download.value.suggested_filename == "invoices.csv"
    assert download.value.path().read_bytes() == b"month,sum\n"
    go("nav a:text('Conversations')", ".chat", "digest")
    tab.fill("[name=q]", "grace")
    go("button", "#conversations:not(:has-text('digest')) .chat", "grace")
    assert tab.locator(".chat p").count() == 1
    go(".chat p a", ".submission dl", "waits for the signal 'approval'")
    go("a:text('Attempts, steps')", "h3", "Attempt 2")
    go("nav a:text('Verify')", "#check", "has not been run")
    go("button", "#seal", store.audit.verify().seal)
    assert overflowing(tab) == []


@pytest.mark.sqlite_only
def test_stored_text_and_attachments_never_run(tab, ui, store):
    script = "<script>document.title=1;fetch('/ran')</script>"
    files = [
        Attachment(script.encode(), "text/html", "a.html"),
        Attachment(
            f'<svg xmlns="http://www.w3.org/2000/svg">{script}</svg>'.encode(), "image/svg+xml"
        ),
        Attachment(GIF, MARKUP, MARKUP),
    ]
    store.submissions.admit(MARKUP, MARKUP, attachments=files, queue=MARKUP)
    attempt = store.submissions.claim(MARKUP, queues=[MARKUP])
    attempt.step(MARKUP, lambda: MARKUP + "\udc80\0")
    attempt.append(MARKUP, {"type": "tool_use", "name": MARKUP, "input": {MARKUP: "\udc80"}})
    try:
        raise ValueError(MARKUP)
    except ValueError as error:
        attempt.fail(error)
    store.conversations.update(MARKUP, owner=MARKUP, title=MARKUP)
    writer = store.streams.start(MARKUP)
    writer.append(MARKUP + "\udc80")
    writer.emit("card", {"html": MARKUP})
    requests, complaints = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: complaints.append(message.text))
    html, svg, gif = attempt.submission.attachments
    for link in (
        ui.link,
        ui.url("conversations", owner=MARKUP),
        ui.url("queue", view="failed"),
        ui.url("submission", id=attempt.submission.id),
        ui.url("value", id=html.id),
        ui.url("value", id=svg.id),
        ui.url("conversation", name=MARKUP),
    ):
        tab.goto(link)
        assert "<script>document.title=1" in tab.inner_text("main")
        assert tab.locator("main :is(script, img, svg, iframe)").count() == 0
        assert tab.title().endswith("store.db") and "\u202e" not in tab.content()
    shows(tab, ".live", re.compile(r"<img src=x>.*\\udc80\[card: .*<script>"))
    tab.goto(ui.url("value", id=gif.id))
    assert tab.evaluate("document.querySelector('img').naturalWidth") == 1
    for ref in (html, svg):
        with tab.expect_download():
            tab.evaluate("(link) => { location = link }", ui.url("picture", id=ref.id))
    assert complaints == [] and all(each.startswith(ui.link) for each in requests)
