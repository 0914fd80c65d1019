"""A page can be read while it changes."""

import pytest

from tests.runs.support import start
from tests.ui.scene import shows

LINES = [f"Line {number} of the answer, {'and so on, ' * 8}\n" for number in range(60)]
SELECT = """([selector, words]) => {
    const holder = [...document.querySelectorAll(selector)]
        .find((e) => e.textContent.includes(words));
    const node = [...holder.childNodes].find((each) => each.data?.includes(words));
    const at = node.data.indexOf(words);
    getSelection().setBaseAndExtent(node, at, node, at + words.length);
    scrollBy(0, getSelection().getRangeAt(0).getBoundingClientRect().top - 200);
}"""
SELECTED = """() => [getSelection().toString(),
    Math.round(getSelection().getRangeAt(0).getBoundingClientRect().top / 4)]"""
AT_THE_END = (
    "() => scrollY > 0 && scrollY + innerHeight >= document.documentElement.scrollHeight - 4"
)


def link(ui, page, attempt):
    return ui.url(page, name="chat", id=attempt.submission.id)


@pytest.mark.parametrize("where", ["conversation", "submission"])
@pytest.mark.parametrize("end", ["completed", "failed", "requeued"])
def test_an_answer_keeps_its_text_scroll_and_selection_at_its_end(tab, ui, store, where, end):
    writer = (attempt := start(store)).stream()
    tab.goto(link(ui, where, attempt))
    for number, line in enumerate(LINES):
        writer.append(line)
        if number == 10:
            writer.emit("tool_call", {"call_id": "1", "tool": "ls", "arguments": "{}"})
            shows(tab, ".live", "ls()")
    shows(tab, ".live", "Line 59")
    tab.evaluate(SELECT, [".live", "Line 30 of the answer"])
    selected = tab.evaluate(SELECTED)
    if end == "completed":
        writer.complete()
        attempt.complete()
    else:
        attempt.fail("no") if end == "failed" else attempt.requeue()
    tab.locator(".live").wait_for(state="detached")
    shows(tab, ".tag", "queued" if end == "requeued" else end)
    assert "".join(LINES) in tab.text_content("main")
    assert tab.evaluate(SELECTED) == selected
    tab.reload()
    shows(tab, ".words", "Line 59")


def test_a_selection_outlasts_new_entries_of_a_long_timeline(tab, ui, store):
    for number in range(60):
        store.messages.append("chat", "user", f"Message {number}.")
    tab.goto(ui.url("conversation", name="chat"))
    tab.evaluate(SELECT, ["[id^=words], .said", "Message 10."])  # the page's first
    selected = tab.evaluate(SELECTED)
    for number in (60, 61):
        store.messages.append("chat", "user", f"Message {number}.")
        shows(tab, "main", f"Message {number}.")
    assert tab.evaluate(SELECTED) == selected and "Message 9." not in tab.inner_text("main")


def test_a_list_keeps_its_focus_and_selection_as_rows_come_and_move(tab, ui, store, clock):
    for name in ("first", "second", "third"):
        store.messages.append(name, "user", "hello")
    tab.goto(ui.url("conversations"))
    tab.evaluate(SELECT, [".chat a", "second"])
    tab.focus("a:text('second')")
    for name in ("fourth", "second", "first", "third"):
        clock.advance(seconds=1)
        store.messages.append(name, "user", "hello")
        shows(tab, ".heads + .chat", name)
        assert tab.evaluate("document.activeElement.text") == "second"
        assert tab.evaluate(SELECTED)[0] == "second"
    assert tab.locator(".chat p a").all_inner_texts() == ["third", "first", "second", "fourth"]


@pytest.mark.parametrize("where", ["conversation", "submission"])
def test_the_page_follows_an_answer_only_from_its_bottom(tab, ui, store, where):
    writer = (attempt := start(store)).stream()
    tab.goto(link(ui, where, attempt))
    for number in range(2):
        writer.append("".join(LINES) + f"Part {number} ends.")
        shows(tab, ".live", f"Part {number} ends.")
        assert tab.evaluate(AT_THE_END)
    tab.evaluate("scrollTo(0, 300)")
    writer.append("".join(LINES) + "All ends.")
    shows(tab, ".live", "All ends.")
    assert tab.evaluate("scrollY") == 300


def test_a_lost_connection_shows_wherever_the_page_is_scrolled(tab, ui, store):
    for line in LINES:
        store.messages.append("chat", "user", line)
    tab.goto(ui.url("conversation", name="chat"))
    tab.evaluate("scrollTo(0, 900)")
    ui.close()
    shows(tab, "#status", "No connection")
    assert tab.evaluate("scrollY") > 800 and 0 <= tab.locator("#status").bounding_box()["y"] < 100
