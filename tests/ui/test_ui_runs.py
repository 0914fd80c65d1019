"""What became of a run, and how an operator gets to it."""

from datetime import timedelta

import pytest

from ebbstore.report import backlog
from ebbstore.ui import pages
from tests.runs.support import claim, park, start
from tests.ui.scene import shows


def words(tab, selector):
    return " ".join(tab.inner_text(selector).split())


def test_a_failure_names_its_retry_and_leaves_the_list_once_that_completes(tab, ui, store):
    start(store, "other").fail("for good")
    (first := start(store)).fail("for now")
    second = store.submissions.retry(first.submission.id)
    tab.goto(ui.url("queue", view="failed"))
    assert f"Retried as {second.id} queued" in words(tab, "main")
    claim(store).fail("for now")
    third = store.submissions.retry(second.id)
    claim(store).complete()
    tab.locator("#queue", has_text="for now").wait_for(state="detached")
    assert words(tab, ".views") == "1 failed" and "for good" in words(tab, "main")
    tab.goto(ui.link)
    assert words(tab, ".counts") == "default 1 failed" and "for now" not in words(tab, "#queue")
    tab.goto(ui.url("submission", id=first.submission.id))
    tab.click(f"dd:has-text('completed') a:text('{third.id}')")
    shows(tab, "h2", third.id)


def test_a_parent_shows_the_states_of_its_children(tab, ui, store):
    parent = start(store)
    ids = [parent.spawn(name, name, "go", queue=name).id for name in ("a", "b", "c")]
    tab.goto(ui.url("submission", id=parent.submission.id))
    claim(store, "a").complete()
    claim(store, "b").fail("no")
    for id, state in zip(ids, ("completed", "failed", "queued"), strict=True):
        shows(tab, ".step", f"{id} {state}")


@pytest.mark.parametrize(("once", "row"), [(False, "raised charge"), (True, "unfinished charge")])
def test_the_step_that_raised_is_shown(tab, ui, store, once, row):
    attempt = start(store)
    attempt.step("plan", str)
    with pytest.raises(ZeroDivisionError) as raised:
        attempt.step("charge", lambda: 1 / 0, once=once)
    attempt.fail(raised.value)
    tab.goto(ui.url("submission", id=attempt.submission.id))
    assert row in words(tab, "#attempts") and "ZeroDivisionError" in words(tab, "#attempts")


def test_a_run_of_1200_steps_shows_its_outcome(tab, ui, store):
    attempt = start(store)
    for number in range(1200):
        attempt.step(f"step {number}", str)
    attempt.complete()
    tab.goto(ui.url("submission", id=attempt.submission.id))
    assert tab.inner_text("h3 .tag") == "completed"
    tab.click("a:text('End')")
    shows(tab, ".step", "step 1199")
    assert tab.inner_text("h3 .tag") == "completed"


def test_a_run_whose_lease_ran_out_is_nowhere_shown_as_running(tab, ui, store, clock):
    clock.advance(minutes=-5)
    (attempt := start(store)).stream().append("So far")
    for page in ("", "queue", "conversation", "submission"):
        tab.goto(ui.url(page, name="chat", id=attempt.submission.id))
        shows(tab, "#status", "Up to date")
        said = words(tab, "main")
        assert "lease ran out" in said and "running" not in said and "streaming" not in said
        assert tab.locator(".live").count() == 0
    tab.goto(ui.url("queue", view="running"))
    assert tab.locator(".work").count() == 0


def test_a_queues_count_opens_that_queue_alone(tab, ui, store, monkeypatch):
    monkeypatch.setattr(pages, "ROWS", 2)
    monkeypatch.setattr(backlog, "_READS", 3)
    for number in range(24):
        store.submissions.admit(f"job {number}", "go", queue="mail" if number % 10 == 2 else "bulk")
    tab.goto(ui.link)
    tab.click(".counts:has(b:text('mail')) a")
    assert words(tab, ".views") == "3 runnable"
    assert tab.locator(".work b").all_inner_texts() == ["job 2", "job 12"]
    tab.click("a:text('More')")
    assert tab.locator(".work b").all_inner_texts() == ["job 22"]


@pytest.mark.parametrize("between", [0, 60])
def test_a_submission_that_is_behind_links_to_what_blocks_it(tab, ui, store, clock, between):
    store.submissions.admit("chat", "later", not_before=clock.now + timedelta(days=1))
    park((head := start(store)).wait_for, "approval")
    for text in ("second", "third"):
        for _ in range(between):
            store.messages.append("chat", "user", "hello")
        last = store.submissions.admit("chat", text)
    for link in (ui.url("queue", view="behind"), ui.url("submission", id=last.id)):
        tab.goto(link)
        assert f"Behind {head.submission.id} waiting" in words(tab, "main")
        tab.locator(f"a:text('{head.submission.id}')").last.click()
        shows(tab, "h2", "waiting")


def test_a_conversation_is_found_by_its_id_title_owner_or_submission(tab, ui, store, monkeypatch):
    monkeypatch.setattr(pages, "SEARCHED", 3)
    run = store.submissions.admit("ticket-1182", "go")
    store.conversations.update("ticket-1182", owner="grace@example.com", title="Two Lamps")
    store.messages.append("other", "user", "hello")
    tab.goto(ui.url("conversations"))

    def find(wanted):
        tab.fill("input", wanted)
        with tab.expect_navigation(url=lambda url: "q=" in url):
            tab.click("button")
        return tab.locator(".chat p a").all_inner_texts()

    for wanted in ("ticket-1182", "1182", "two lamps", "GRACE", f" {run.id} "):
        assert find(wanted) == ["Two Lamps"], wanted
    assert tab.is_visible(f".work a:text('{run.id}')")
    assert find("%") == find("x" * 300) == []
    for number in range(3):
        store.messages.append(f"newer {number}", "user", "hello")
    assert find("ticket-1182") == find("grace@example.com") == ["Two Lamps"]
    assert find("lamps") == []
    tab.click("a:text('Older')")
    shows(tab, ".chat", "Two Lamps")
