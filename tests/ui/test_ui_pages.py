import json
import re
from datetime import timedelta
from html import unescape
from urllib.parse import parse_qsl, urlsplit

import pytest

from ebbstore import NotFound
from ebbstore.cli import main
from ebbstore.report import attempts
from ebbstore.ui import pages
from tests.plans import Probe
from tests.runs.support import HOUR, claim, park, start
from tests.support import noise, sql
from tests.ui.scene import populate


def walk(ui, label, page, **arguments):
    """The page, and each that its link of this label leads on to."""
    while True:
        yield (html := ui.get(page, **arguments).text)
        if not (link := re.search(f'<a href="([^"]*)">{label}</a>', html)):
            return
        arguments = dict(parse_qsl(urlsplit(unescape(link[1])).query))


def test_lists_and_timelines_page_without_a_gap(ui, store, monkeypatch):
    monkeypatch.setattr(pages, "ROWS", 3)
    names = [f"chat {number}/?&#%" for number in range(7)]
    for number, name in enumerate(names):
        start(store, name).fail(f"error {number}")
        store.conversations.update(name, owner="ada" if number % 2 else "bob")

    def found(pattern, *where, **arguments):
        return [
            each for html in walk(ui, *where, **arguments) for each in re.findall(pattern, html)
        ]

    assert found(r">chat (\d)", "Older", "conversations") == list("6543210")
    assert found(r">chat (\d)", "Older", "conversations", owner="bob") == list("6420")
    assert found(r">error (\d)", "More", "queue", view="failed") == list("6543210")
    for number in range(7):
        store.messages.append(names[0], "user", f"said {number}")
    said = r'"words">said (\d)'
    assert found(said, "Earlier", "conversation", name=names[0]) == list("4561230")
    assert found(said, "Later", "conversation", name=names[0], after=0) == list("0123456")
    failures = walk(ui, "More", "queue", view="failed")
    next(failures)
    store.conversations.erase(names[4])  # the last on that page
    assert re.findall(r">error (\d)", next(failures)) == list("321")


def test_a_submission_shows_each_attempt_with_its_steps_and_waits(ui, store, clock):
    clock.advance(days=-1)
    attempt = start(store)
    id = attempt.submission.id
    attempt.step("plan", lambda: "first", once=True)
    attempt.spawn("helper", "other", "go", queue="helpers")
    park(attempt.sleep, "nap", HOUR)
    clock.advance(hours=2)
    (attempt := claim(store)).sleep("nap", HOUR)
    park(attempt.wait_for, "approval")
    store.submissions.signal(id, "approval", "yes")
    claim(store).requeue()
    with (attempt := claim(store)).stream() as writer:
        writer.append("Done.")
    attempt.fail("no")

    def shown(id):
        html = ui.get("submission", id=id).text.partition('id="attempts">')[2]
        return " ".join(re.sub(r"<time.*?</time>|<[^>]*>", " ", html).split())

    expected = (
        "Attempt 1 .* waited step began plan .* step plan first .* child helper .* wait nap a sleep"
        ".* Attempt 1, resumed .* slept nap wait approval a signal signal approval yes"
        ".* Attempt 1, resumed .* requeued Attempt 2 .* failed stream completed Done."
    )
    assert re.search(expected, shown(id)), shown(id)
    successor, behind = store.submissions.retry(id).id, store.submissions.admit("chat", "more").id
    assert re.search("Before the first .*kept step plan", shown(successor))
    assert "no worker has claimed it yet" in ui.get("submission", id=successor).text
    assert "an earlier submission" in ui.get("submission", id=behind).text


@pytest.mark.sqlite_only
def test_a_long_run_behind_another_pages_through_its_steps(ui, store, monkeypatch):
    monkeypatch.setattr(attempts, "EVENTS", 5)
    ahead, id = start(store), store.submissions.admit("chat", "next").id
    for number in range(20):
        ahead.step(f"other {number}", str)
    ahead.complete()
    attempt = claim(store)
    for number in range(9):
        attempt.step(f"own {number}", str)
    attempt.complete()
    shown = list(walk(ui, "Later", "submission", id=id))
    assert re.findall(r"<b>(\w+ \d+)", "".join(shown)) == [f"own {n}" for n in range(9)]
    assert len(shown) == 3 and ">running<" not in shown[0]


def test_a_value_can_be_read_whole_until_it_expires(ui, store, clock):
    text = "a" + "é🙂" * 30_000
    ref = store.outputs.record("c", text, tool="read").ref
    shown = [html.partition('id="text">\n')[2] for html in walk(ui, "Later", "value", id=ref.id)]
    assert len(shown) == 3 and "".join(each.partition("</pre>")[0] for each in shown) == text
    assert ui.get("download", id=ref.id).text == text
    for value, expected in (({"a": ["\udc80"]}, '"a": [\n    "\\udc80"'), (b"\0\1", "not text")):
        id = store.messages.append("c", "user", value).ref.id
        assert expected in unescape(ui.get("value", id=id).text)
    clock.advance(days=-8)
    old = store.outputs.record("c", "first words " + noise(40_000), tool="read").ref
    html = ui.get("value", id=old.id).text
    assert "It has expired" in html and "first words" in html and "Download" not in html
    assert ui.get("download", id=old.id).status == 410
    store.conversations.erase("c")
    assert ui.get("value", id=ref.id).status == ui.get("download", id=ref.id).status == 404


@pytest.mark.sqlite_only
def test_every_link_leads_to_a_page_also_after_a_fork_and_a_retry(ui, store, clock):
    failed = populate(store, clock)
    with (attempt := start(store, "research")).stream() as writer:
        writer.append("More.")
    attempt.complete()
    store.conversations.fork("research", "fork")
    store.conversations.fork("invoices", "failed fork")
    store.submissions.retry(failed)
    links = ["./"]
    for link in links:
        answer = ui.request("GET", urlsplit(ui.link).path + link.removeprefix("./"))
        assert answer.status == 200, link
        assert ">imported<" not in answer.text and "could not be read" not in answer.text
        found = map(unescape, re.findall('<a href="([^"]*)"', answer.text))
        links += sorted(set(found) - set(links))
    assert len(links) > 50


@pytest.mark.sqlite_only
def test_a_damaged_part_leaves_the_rest_of_the_overview(ui, store, url):
    start(store).fail("out of tokens")
    sql(url, "DROP TABLE timeline")
    html = ui.get().text
    assert "The conversations could not be read" in html and "out of tokens" in html


@pytest.mark.sqlite_only
def test_no_page_does_more_for_a_longer_history(open_ui, store, url, monkeypatch):
    monkeypatch.setattr(pages, "ROWS", 3)
    monkeypatch.setattr(pages, "MEASURED_EVENTS", 20)
    monkeypatch.setattr(attempts, "EVENTS", 10)
    failed = start(store, "long")
    failed.fail("no")
    running, value = start(store, "running"), store.outputs.record("long", noise(10**6), tool="t")
    writer = running.stream()
    writer.append("so far")
    store.submissions.admit("running", "behind")

    for _ in range(256):  # as many commits as one read of a conversation's events looks at
        store.messages.append("long", "user", "hello")
        running.renew()

    def grow(numbers):
        for number in numbers:
            for name in ("long", f"chat {number}"):
                attempt = start(store, name)
                attempt.record(noise(5000), tool="read")
                attempt.complete()
            store.conversations.update(name, owner="ada")
            running.renew()
            running.step(str(number), str)

    links = [
        *((page, {}) for page in ("", "conversations", "queue", "verify")),
        ("conversations", {"owner": "ada"}),
        ("conversations", {"owner": "nobody"}),
        ("conversation", {"name": "long"}),
        ("conversation", {"name": "long", "after": 0}),
        ("queue", {"view": "failed"}),
        ("queue", {"view": "behind"}),
        ("queue", {"view": "delayed"}),
        ("submission", {"id": failed.submission.id}),
        ("submission", {"id": running.submission.id}),
        ("value", {"id": value.ref.id, "offset": 500_000}),
        ("chunks", {"id": writer.id}),
    ]
    with Probe(url) as probe:
        ui = open_ui()

        def cost(page, arguments):
            ui.get(page, **arguments)  # a connection's first use reads the schema
            work = probe.watch(lambda: ui.get(page, **arguments))
            assert work.result.status == 200
            return work.steps

        grow(range(15))
        small = [cost(*link) for link in links]
        grow(range(15, 120))
        for link, before in zip(links, small, strict=True):
            assert cost(*link) <= 1.2 * before, link
        assert "in the newest 20 events" in ui.get().text
        version = unescape(re.search('data-version="(.*)"', ui.get().text)[1])
        again = probe.watch(
            lambda: ui.request("GET", urlsplit(ui.link).path, **{"If-None-Match": version})
        )
        # Unless the ten seconds after which a page is made anew have just run out.
        assert again.result.status == 200 or (again.result.status, again.steps < 100) == (304, True)


def test_each_count_of_the_stats_can_be_listed(store, clock):
    populate(store, clock)
    host = start(store, "joining")
    store.submissions.admit("joining", "and this")
    host.join()
    for _ in range(2):
        queues = [queue.counts | {"failed": queue.failed} for queue in store.stats().queues]
        for count in queues[0]:
            found = store.submissions.counted_as(count)
            assert len(found) == sum(queue[count] for queue in queues), count
            if found:
                assert store.submissions.counted_as(count, after=found[0], limit=2) == found[1:3]
        clock.advance(days=3)  # the delays are over, and nothing has recorded that


def test_an_entrys_own_events_come_from_either_end(store):
    assert store.audit.position() == 0
    attempt = start(store)
    attempt.record("another entry", tool="t")
    attempt.complete()
    id, log = attempt.submission.id, list(store.audit.replay())
    own = [event for event in log if event.data["id"] == id]
    assert (store.audit.history(id), store.audit.position()) == (own, len(log))
    assert store.audit.history(id, limit=2) == own[:2]
    assert store.audit.history(id, newest=True, limit=2) == own[1:]
    assert store.audit.history(id, limit=0) == []
    store.conversations.erase("chat")
    with pytest.raises(NotFound):
        store.audit.history(id)


def test_the_stats_command_shows_the_queues_and_the_space(store, url, values, clock, capsys):
    command = ["stats", url, *(["--values", values] if values else [])]
    populate(store, clock)
    store.submissions.admit("c", "go", queue="\x1b[2J")
    assert main(command) == 0
    out = capsys.readouterr().out
    assert "default: 6 behind, 1 waiting, 1 delayed, 1 retrying, 1 failed" in out
    assert "batch: 1 runnable (oldest unsettled: 20 minutes)" in out and "\x1b" not in out
    assert re.findall(r"^  (\w+) +\d", out, re.M) == ["log", "values", "chunks", "views", "free"]
    assert main([*command, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert sum(found["space"].values()) == found["file_bytes"]
    assert timedelta(minutes=20) <= timedelta(seconds=found["queues"][1]["oldest"]) < HOUR
