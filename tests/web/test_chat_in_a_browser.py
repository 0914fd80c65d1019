"""examples/chat in Chromium, under uvicorn."""

import os
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from ebbstore import Store, StreamExpired
from tests.browser import PHONE, launched, overflowing
from tests.servers import free_port
from tests.support import ROOT
from tests.web.client import AWKWARD_CHUNKS
from tests.web.serving import serving

PROMPT = "<img src=x onerror=alert(1)> data: é\n  wait here"
HALF = "You said: " + PROMPT.removesuffix(" here")
FILE = {"name": "<b>é.html", "mimeType": "text/html", "buffer": b"<script>alert(1)</script>" * 999}
UPLOADED = "I have your upload. What should I do with it?"
SENDS = "**/messages/*"
HIDE = """value => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


class Server:
    def __init__(self, store_url, folder, **env):
        self._env = env | {"CHAT_STORE": store_url}
        self._port, self._running = free_port(), ExitStack()
        self.url, self.gate = f"http://127.0.0.1:{self._port}", folder / "gate"
        self.start()
        self.store = Store(store_url, scheduler=False)

    def start(self):
        command = ["-m", "uvicorn", "tests.web.gated_chat:app", "--port", self._port]
        command += ["--no-access-log"]
        path = os.pathsep.join([str(ROOT), str(ROOT / "examples" / "chat")])
        self._running.enter_context(
            serving(*command, PYTHONPATH=path, CHAT_GATE=self.gate, **self._env)
        )

    def kill(self):
        self._running.close()

    def turns(self, tab):
        entries = self.store.conversations.timeline(name(tab))
        return [self.store.submissions.get(e.id) for e in entries if e.kind == "submission"]


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    is_file = request.param == "sqlite"
    url = str(folder / "chat.db") if is_file else request.getfixturevalue("postgres").new_url()
    server = Server(url, folder, CHAT_REVEAL_TOOLS=1)
    with server.store:
        yield server
    server.kill()


@pytest.fixture(scope="module")
def context():
    with launched() as browser:
        context = browser.new_context(viewport=PHONE)
        yield context, context.new_page(), context.new_page()


@pytest.fixture
def tab(server, context):
    """A new user's empty chat, at a phone's width."""
    context, tab, other = context
    errors = []

    def note(error):
        errors.append(error.error)

    server.gate.unlink(missing_ok=True)
    context.on("weberror", note)
    tab.bring_to_front()  # or each click waits for a throttled frame
    tab.goto(server.url)
    yield tab
    server.gate.touch()
    context.remove_listener("weberror", note)
    tab.unroute_all(behavior="ignoreErrors")
    tab.evaluate("localStorage.clear()")
    if other.url != "about:blank":
        other.goto("about:blank")
    assert errors == []


@pytest.fixture
def second(tab, context):
    context[2].goto(tab.url)
    return context[2]


def name(tab):
    return parse_qs(urlsplit(tab.evaluate("location.href")).query)["chat"][0]


def say(tab, text):
    tab.get_by_label("Message").fill(text)
    tab.keyboard.press("Enter")


def click(tab, label, nth=0):
    tab.get_by_role("button", name=label, exact=True).nth(nth).click()


def shows(tab, selector, *texts):
    """Waits until these are the texts of what matches and is not empty."""
    read = "s => [...document.querySelectorAll(s)].map(e => e.textContent).filter(Boolean)"
    try:
        same = f"([s, texts]) => JSON.stringify(({read})(s)) === JSON.stringify(texts)"
        tab.wait_for_function(same, arg=[selector, texts], polling=50)
    finally:
        assert tab.evaluate(read, selector) == list(texts)


def states(tab, *expected):
    for at, state in enumerate(expected, 1):
        tab.wait_for_selector(f"#turns > :nth-child({at})[data-state={state}]")
    assert tab.locator("article").count() == len(expected)


def answer(text, number):
    return f"You said: {text}\n\nThat is message {number}"


def lose_a_reply(tab, pattern):
    """The next such request reaches the server, and its reply does not come back."""

    def lose(route):
        route.fetch()
        route.abort()

    tab.route(pattern, lose, times=1)


def test_two_tabs_a_double_send_and_a_reload_show_one_exact_answer(server, tab, second):
    lose_a_reply(tab, SENDS)
    tab.get_by_label("Message").fill(PROMPT)
    with tab.expect_response(SENDS):
        tab.evaluate("() => { for (const _ of [1, 2]) document.forms[0].requestSubmit() }")
    shows(second, ".answer", HALF)
    tab.reload()
    shows(tab, ".answer", HALF)
    server.gate.touch()
    for each in tab, second:
        states(each, "completed")
        shows(each, ".question, .answer", PROMPT, answer(PROMPT, 1))
        shows(each, "#list a", PROMPT)
        assert each.locator("img").count() == 0
        assert each.locator("#turns").text_content().count("You said") == 1
    assert "session" in [entry.role for entry in server.store.conversations.timeline(name(tab))]


def test_messages_typed_behind_a_slow_upload_go_once_each_and_in_order(server, tab):
    held = []
    tab.route(SENDS, lambda route: held.append(route), times=1)
    tab.get_by_label("Attachments").set_input_files([FILE])
    tab.get_by_label("Message").focus()
    tab.keyboard.type("one\ntwo\nthree\nfou")
    shows(tab, "#outbox .question", "one", "two", "three")
    assert server.turns(tab) == []
    held[0].continue_()
    states(tab, *["completed"] * 3)
    sent = [(turn.message.preview, len(turn.attachments)) for turn in server.turns(tab)]
    assert sent == [("one", 1), ("two", 0), ("three", 0)]
    assert tab.get_by_label("Message").input_value() == "fou"

    with tab.expect_download() as download:
        tab.get_by_role("link", name=FILE["name"]).click()
    assert Path(download.value.path()).read_bytes() == FILE["buffer"]


def test_stop_ends_one_answer_and_leaves_the_queued_message(tab):
    say(tab, PROMPT)
    say(tab, "next")
    shows(tab, ".answer", HALF)
    states(tab, "running", "queued")
    click(tab, "Stop")
    states(tab, "aborted", "completed")
    shows(tab, ".answer", HALF, answer("next", 2))


def test_an_approval_is_given_or_refused_from_either_tab(tab, second):
    say(tab, "Email Ada " + "x" * 200)
    states(tab, "waiting")
    tab.reload()
    tab.get_by_role("button", name="Approve").wait_for()
    assert overflowing(tab) == []
    click(second, "Approve")
    states(tab, "completed")
    say(second, "Email her again")
    states(tab, "completed", "waiting")
    click(tab, "Reject")
    asks = "I need your approval."
    told = asks, "Approved.", "The email is on its way.", asks, "Rejected.", "I sent nothing."
    for each in tab, second:
        shows(each, ".answer, .decision", *told)
        assert each.get_by_role("button", name="Approve").count() == 0


def test_an_edit_replaces_the_later_turns_once_and_keeps_its_files(server, tab, second):
    say(tab, "one")
    tab.get_by_label("Attachments").set_input_files([FILE])
    say(tab, "tow")
    say(tab, "Email it")
    states(tab, "completed", "completed", "waiting")
    click(tab, "Edit", 1)
    assert tab.get_by_label("Message").input_value() == "tow"
    lose_a_reply(tab, SENDS)
    with tab.expect_response(SENDS):
        say(tab, "two")
    say(tab, "three")
    for each in tab, second:
        shows(each, ".answer", answer("one", 1), answer("two", 2), answer("three", 3))
        shows(each, ".question", "one", "two", "three")
    assert [len(turn.attachments) for turn in server.turns(tab)] == [0, 1, 0]


def test_the_list_has_a_users_own_chats_and_nobody_else_reaches_them(server, tab):
    say(tab, "first")
    tab.locator("summary").click()
    states(tab, "completed")
    first, (turn,) = name(tab), server.turns(tab)
    full = tab.get_by_role("link", name="Open the full output").get_attribute("href")
    whole = tab.request.get(server.url + full).text()
    assert whole.count("\n") == 2000 > tab.locator("pre").text_content().count("\n") > 0

    click(tab, "Chats")
    with tab.expect_navigation():
        tab.get_by_role("link", name="New chat").click()
    say(tab, "second")
    shows(tab, "#list a", "second", "first")
    elsewhere = f"{server.url}/chats/{name(tab)}"
    assert tab.request.get(server.url + full.replace(first, name(tab))).status == 404
    assert tab.request.post(f"{elsewhere}/messages/{turn.id}/stop").status == 404
    assert tab.request.get(f"{elsewhere}/streams/{turn.stream_id}").status == 404
    click(tab, "Chats")
    tab.get_by_role("link", name="first").click()
    shows(tab, ".question, .answer", "first", answer("first", 1))

    def stranger(method, path, **options):
        user = {"Cookie": "chat_user=eve"}
        return tab.request.fetch(server.url + path, method=method, headers=user, **options)

    chat = f"/chats/{first}"
    assert stranger("GET", "/chats").json() == []
    assert stranger("PUT", f"{chat}/messages/k", form={"text": "hi"}).status == 404
    assert stranger("GET", f"{chat}/streams/{turn.stream_id}").status == 404
    for method, path in ("GET", f"{chat}/events"), ("GET", full), ("DELETE", chat):
        assert stranger(method, path).status == 404


def test_a_lost_reply_to_delete_leaves_both_tabs_with_a_new_chat(server, tab, second):
    say(tab, "old")
    states(second, "completed")
    old, link = name(tab), second.url
    tab.route("**/events", lambda route: None, times=1)  # so it hears nothing of the end
    tab.reload()
    lose_a_reply(tab, f"**/chats/{old}")
    tab.once("dialog", lambda dialog: dialog.accept())
    with tab.expect_navigation(url=f"{server.url}/"):
        click(tab, "Delete chat")
    tab.unroute_all(behavior="ignoreErrors")
    tab.reload()
    assert server.store.conversations.get(old) is None
    say(tab, "new")
    shows(tab, ".answer", answer("new", 1))
    second.wait_for_url(lambda url: old not in url)
    second.goto(link, wait_until="commit")
    second.wait_for_url(lambda url: old not in url)
    shows(second, "#list a", "new")


def test_a_killed_server_is_told_of_and_then_all_goes_on_without_doubling(server, tab):
    say(tab, PROMPT)
    shows(tab, ".answer", HALF)
    server.kill()
    try:
        tab.get_by_text("No connection").wait_for()
        say(tab, "meanwhile")
        shows(tab, "#outbox .status", "Sending…")
        server.gate.touch()
    finally:
        server.start()
    states(tab, "completed", "completed")
    shows(tab, ".answer", answer(PROMPT, 1), answer("meanwhile", 2))
    assert tab.locator("form p:visible").count() == 0
    assert [turn.attempts for turn in server.turns(tab)] == [2, 1]
    assert tab.locator("details").count() == 2


def test_a_hidden_tab_gives_up_its_connection_and_catches_up(tab, second):
    say(tab, "one")
    states(second, "completed")
    second.evaluate(HIDE, True)
    click(tab, "Edit")
    say(tab, "two")
    shows(tab, ".answer", answer("two", 1))
    shows(second, ".question", "one")
    second.evaluate(HIDE, False)
    shows(second, ".question, .answer", "two", answer("two", 1))


def test_the_page_comes_back_after_a_proxys_error(tab):
    say(tab, "one")
    states(tab, "completed")
    tab.route("**/events", lambda route: route.fulfill(status=502), times=2)
    tab.reload()
    tab.get_by_text("No connection").wait_for()
    shows(tab, ".answer", answer("one", 1))
    tab.get_by_text("No connection").wait_for(state="hidden")


def test_the_page_gives_up_on_a_server_that_stays_away(tab):
    tab.route("**/chats/**", lambda route: route.fulfill(status=503))
    tab.evaluate("""() => {
        const later = setTimeout;
        window.setTimeout = (wake, ms) => (ms === 1000 ? queueMicrotask(wake) : later(wake, ms));
        window.fetch = async () => new Response(null, { status: 503 });
    }""")
    say(tab, "my words")
    shows(tab, ".status", "Not sent. The server cannot be reached.")
    tab.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    shows(tab, "#problem", "The server cannot be reached. Reload the page to try again.")


@pytest.mark.sqlite_only
def test_by_default_the_page_shows_only_a_tools_name(context, tmp_path):
    server = Server(str(tmp_path / "chat.db"), tmp_path)
    with server.store, ExitStack() as stack:
        stack.callback(server.kill)
        tab = stack.enter_context(context[0].new_page())
        tab.goto(server.url)
        say(tab, "tides")
        states(tab, "completed")
        shows(tab, ".tool, pre", "search · finished")
        entries = server.store.conversations.timeline(name(tab))
        (output,) = [entry for entry in entries if entry.kind == "output"]
        assert tab.request.get(f"{server.url}/chats/{name(tab)}/outputs/{output.id}").status == 404
        say(tab, "Email Ada")
        shows(tab, ".request pre", '{"to":"ada@example.com","text":"Email Ada"}')


def test_spaces_are_not_sent_and_a_refused_message_is_not_lost(server, tab):
    say(tab, " \n ")
    assert tab.locator("article").count() == 0
    blank = tab.request.put(f"{server.url}/chats/{name(tab)}/messages/k", form={"text": " \t"})
    assert blank.status == 400 and server.store.conversations.timeline(name(tab)) == []
    assert tab.request.get(f"{server.url}/chats").json() == []

    tab.route(SENDS, lambda route: route.fulfill(status=413, json={"detail": "Too big."}), times=1)
    say(tab, "my words")
    shows(tab, ".status", "Not sent. Too big.")
    click(tab, "Edit")
    tab.keyboard.press("Enter")
    shows(tab, ".question, .answer", "my words", answer("my words", 1))


def test_sending_while_scrolled_up_shows_the_new_message(tab):
    say(tab, "line\n" * 40)
    states(tab, "completed")
    assert tab.locator("main").evaluate("main => (main.scrollTop = -9999, main.scrollTop)") < -500
    say(tab, "new")
    states(tab, "completed", "completed")
    box, main = (tab.locator(each).last.bounding_box() for each in (".question", "main"))
    assert main["y"] <= box["y"] <= main["y"] + main["height"] - box["height"]


def draft(tab):
    chosen = tab.get_by_label("Attachments").evaluate("e => [...e.files].map(file => file.name)")
    return tab.get_by_label("Message").input_value(), chosen


def files(*names):
    return [{"name": each, "mimeType": "text/plain", "buffer": each.encode()} for each in names]


def sent(server, tab):
    return [(t.message.preview, [ref.name for ref in t.attachments]) for t in server.turns(tab)]


def test_a_file_that_has_gone_is_named_and_blocks_no_later_message(server, tab, tmp_path):
    paths = [tmp_path / "stays.txt", tmp_path / "goes.txt"]
    for path in paths:
        path.write_text("words")
    tab.get_by_label("Attachments").set_input_files(paths)
    assert tab.get_by_label("Attachments").evaluate("e => e.files[1].text()") == "words"
    paths[1].unlink()
    say(tab, "with files")
    say(tab, "later")
    shows(tab, ".answer", answer("later", 1))
    shows(tab, ".status", "Not sent. goes.txt was moved or changed after you chose it.")
    assert tab.get_by_text("No connection").is_hidden()

    click(tab, "Edit", 1)
    click(tab, "Remove goes.txt")
    click(tab, "Send")
    states(tab, "completed", "completed")
    assert sent(server, tab) == [("later", []), ("with files", ["stays.txt"])]


def test_a_file_that_is_moved_untouched_is_refused_and_can_be_discarded(server, tab, tmp_path):
    (path := tmp_path / "notes.txt").write_text("words")
    tab.get_by_label("Attachments").set_input_files(path)
    path.rename(tmp_path / "elsewhere.txt")
    say(tab, "with a file")
    shows(tab, ".status", "Not sent. notes.txt was moved or changed after you chose it.")
    tab.get_by_label("Message").fill("a draft")
    click(tab, "Edit")
    click(tab, "Cancel")
    assert draft(tab) == ("a draft", [])
    shows(tab, ".question", "with a file")
    click(tab, "Discard")
    assert tab.locator("article").count() == 0 and sent(server, tab) == []


def test_approve_is_on_offer_only_while_it_would_count(tab, second):
    say(tab, "Email Ada")
    states(tab, "waiting")
    say(tab, "no, stop")
    second.reload()
    for each in tab, second:
        states(each, "waiting", "queued")
        assert each.get_by_role("button", name="Approve").count() == 0
        assert each.get_by_text("cannot be approved").is_visible()
    click(tab, "Stop", 1)
    click(tab, "Approve")
    states(tab, "completed", "aborted")
    shows(tab, ".decision", "Approved.")

    say(tab, "Email Bob")
    states(tab, "completed", "aborted", "waiting")
    say(tab, "never mind")
    states(tab, "completed", "aborted", "waiting", "queued")
    click(tab, "Reject")
    states(tab, "completed", "aborted", "completed", "completed")


def test_a_message_from_before_the_request_leaves_approve_on_offer(server, tab):
    for text in "wait here", "Email Ada", "thanks":
        say(tab, text)
    states(tab, "running", "queued", "queued")
    server.gate.touch()
    click(tab, "Approve")
    shows(tab, ".decision", "Approved.")


def test_an_edit_shows_the_files_that_it_keeps_and_can_drop_one(server, tab):
    tab.get_by_label("Attachments").set_input_files(files("<b>a.txt", "b.txt", "c.txt"))
    say(tab, "one")
    states(tab, "completed")
    click(tab, "Edit")
    shows(tab, "#kept span", "<b>a.txt · 8 B", "b.txt · 5 B", "c.txt · 5 B")
    assert overflowing(tab) == []
    click(tab, "Remove b.txt")
    tab.get_by_label("Attachments").set_input_files(files("d.txt"))
    say(tab, "two")
    shows(tab, ".answer", answer("two", 1))
    assert sent(server, tab) == [("two", ["<b>a.txt", "c.txt", "d.txt"])]
    shows(tab, "#kept span")


@pytest.mark.parametrize(("button", "text"), [("Cancel", "one"), ("Send", "two")])
def test_a_draft_and_its_files_come_back_after_an_edit(server, tab, button, text):
    say(tab, "one")
    states(tab, "completed")
    tab.get_by_label("Message").fill("a draft")
    tab.get_by_label("Attachments").set_input_files(files("draft.txt"))
    click(tab, "Edit")
    assert draft(tab) == ("one", [])
    assert tab.get_by_role("button", name="Edit").count() == 0
    tab.get_by_label("Message").fill("two")
    click(tab, button)
    assert draft(tab) == ("a draft", ["draft.txt"])
    click(tab, "Send")
    shows(tab, ".answer", answer(text, 1), answer("a draft", 2))
    assert sent(server, tab) == [(text, []), ("a draft", ["draft.txt"])]


def test_files_are_sent_without_text_and_name_the_chat(server, tab):
    tab.get_by_label("Attachments").set_input_files(files("a.txt"))
    click(tab, "Send")
    shows(tab, ".question, .files a, .answer", "a.txt · 5 B", UPLOADED)
    shows(tab, "#list a", "a.txt")
    click(tab, "Edit")
    tab.get_by_label("Attachments").set_input_files(files("b.txt"))
    click(tab, "Send")
    shows(tab, ".files a, .answer", "a.txt · 5 B", "b.txt · 5 B", UPLOADED)
    assert sent(server, tab) == [("", ["a.txt", "b.txt"])]


def test_returning_to_the_tab_keeps_the_readers_place(server, tab, second):
    long, growing = "line\n" * 40 + "end", "wait" + "\nmore" * 40
    say(tab, long)
    say(tab, growing)
    shows(tab, ".answer", answer(long, 1), "You said: wait")
    tab.locator("summary").first.click()
    read = tab.locator(".answer").first
    read.evaluate("e => (e.scrollIntoView(), getSelection().selectAllChildren(e))")
    top = read.bounding_box()["y"]

    tab.evaluate(HIDE, True)
    server.gate.touch()
    say(second, "meanwhile")
    states(second, *["completed"] * 3)
    tab.evaluate(HIDE, False)
    shows(tab, ".answer", answer(long, 1), answer(growing, 2), answer("meanwhile", 3))
    assert read.bounding_box()["y"] == pytest.approx(top, abs=1)
    assert tab.evaluate("getSelection().toString()") == answer(long, 1)
    assert tab.locator("details[open]").count() == 1


def test_tool_cards_stand_where_they_came_in_the_answer(server, tab):
    def reads(last):
        search, email = "search · 55 KiB", ("May I?", "Approved.", "send_email · 12 B")
        parts = "First.", search, *email, "Again.", search, last
        shows(tab, ".answer, .decision, summary", *parts)
        first, _, again = tab.locator("details pre").all_text_contents()
        assert "for '1'" in first and "for '2'" in again

    say(tab, "aloud wait here")
    click(tab, "Approve")
    reads("You said: aloud wait")
    tab.reload()
    reads("You said: aloud wait")
    server.kill()  # the retry streams it again, after the cards' own entries
    server.gate.touch()
    server.start()
    states(tab, "completed")
    reads(answer("aloud wait here", 1))
    tab.route("**/streams/*", lambda route: route.fulfill(status=502), times=1)
    tab.reload()
    reads(answer("aloud wait here", 1))


@pytest.mark.sqlite_only
def test_tool_cards_keep_their_places_once_the_chunks_have_expired(context, tmp_path):
    server = Server(path := str(tmp_path / "chat.db"), tmp_path)
    with server.store, ExitStack() as stack:
        stack.callback(server.kill)
        tab = stack.enter_context(context[0].new_page())
        tab.goto(server.url)
        say(tab, "aloud")
        click(tab, "Approve")
        states(tab, "completed")
        with Store(
            path, scheduler=False, clock=lambda: datetime.now(UTC) + timedelta(hours=2)
        ) as later:
            later.tick()
        with pytest.raises(StreamExpired):
            list(server.store.streams.read(server.turns(tab)[0].stream_id))
        tab.reload()
        search, email = "search · finished", "send_email · finished"
        parts = "First.", search, "May I?", email, "Again.", search, answer("aloud", 1)
        shows(tab, ".answer, .tool", *parts)


def test_eventsource_gets_any_text_unchanged_and_stops_after_the_end(server, tab):
    with server.store.streams.start("awkward") as writer:
        for text in AWKWARD_CHUNKS:
            writer.append(text)
    # Never closed here, so only the server can stop it from reconnecting.
    listen = """url => new Promise(done => {
        const events = new EventSource(url), got = [];
        const units = text => text.split("").map(unit => unit.charCodeAt(0));
        events.addEventListener("chunk", event => got.push(units(JSON.parse(event.data))));
        events.addEventListener("end", event => got.push(JSON.parse(event.data).state));
        events.onmessage = () => got.push("forged");
        events.onerror = () => events.readyState === EventSource.CLOSED && done(got);
    })"""
    sent = [memoryview(t.encode("utf-16", "surrogatepass")).cast("H")[1:] for t in AWKWARD_CHUNKS]
    assert tab.evaluate(listen, f"/streams/{writer.id}") == [*map(list, sent), "completed"]
