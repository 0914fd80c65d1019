"""demo. Each figure that it prints is read back from the store or its file."""

import json
import os
import shlex
import signal
import tempfile
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from rich.padding import Padding
from rich.table import Table

from ebbstore import Chunk, Conflict, EbbstoreError, Entry, ValueExpired
from ebbstore.cli.reading import status_style
from ebbstore.cli.terminal import Part, out, say, styled
from ebbstore.cli.writing import expire_due
from ebbstore.demo import agent
from ebbstore.demo.agent import ASK_CLASSES, ASK_ERRORS, ASK_REPORT
from ebbstore.demo.backend import AWAY, JUMP, LEASE, Backend
from ebbstore.report import lookups, wording
from ebbstore.report.wording import counted, size

_FEATURED = "asyncio"
_PINNED = "http"
_REPORTED = "json"
_OTHERS = ("email", "logging", "multiprocessing", "unittest", "urllib", _PINNED)
_PACE = 0.06
_BAR = 40


def demo(
    path: Annotated[
        Path | None,
        typer.Option("--keep", metavar="FILE", help="Keep the store in this new file."),
    ] = None,
) -> None:
    """Watch an agent work, a worker crash, a run wait for days, and outputs expire."""
    if path and ":/" in str(path):
        raise typer.BadParameter("The demo keeps its store in a file, not at a URL.")
    if path and os.path.lexists(path):
        raise Conflict(f"{path} exists already. Give the demo a new path.")
    with tempfile.TemporaryDirectory(prefix="ebbstore-demo-") as folder:
        backend = Backend(path or Path(folder, "demo.db"))
        try:
            say(("ebbstore", "bold cyan"), "  the log keeps what happened; the big values ebb away")
            scenes = _work, _resume, _crash, _approve, _expire, _audit
            for number, scene in enumerate(scenes, 1):
                say()
                say((f"{number}  ", "bold cyan"), end="")
                scene(backend)
        finally:
            backend.store.close()
    _suggest(path)


def _title(title: str) -> None:
    say((title, "bold"))


def _line(label: str, *parts: Part, end: str = "\n") -> None:
    say((f"   {label:10}", "dim"), *parts, end=end)


def _check(holds: bool, what: str) -> tuple[str, str]:
    if not holds:
        raise EbbstoreError(f"The demo could not confirm this: {what}")
    return what, "green"


def _outputs(backend: Backend, package: str) -> list[Entry]:
    return [entry for entry in backend.store.conversations.timeline(package) if entry.tool]


def _text(chunks: Iterable[Chunk]) -> str:
    return "".join(chunk.data for chunk in chunks if chunk.type == "text")


def _work(backend: Backend) -> None:
    _title("An agent answers questions about Python's standard library")
    asked = [backend.ask(ASK_CLASSES, _FEATURED)]
    asked += [backend.ask(ask, package) for package in _OTHERS for ask in (ASK_CLASSES, ASK_ERRORS)]
    _line("question", asked[0].message.preview)
    with backend.worker():
        answers = [backend.answer_to(submission) for submission in asked]
    calls = [f"{e.tool} ({size(e.ref.size)})" for e in _outputs(backend, _FEATURED) if e.ref]
    _line("tools", ", ".join(calls))
    _line("answer", (answers[0], "cyan"))
    sizes = [e.ref.size for name in (_FEATURED, *_OTHERS) for e in _outputs(backend, name) if e.ref]
    _line(
        "in all",
        f"{counted(len(answers), 'answer')}, {counted(len(sizes), 'tool call')}, ",
        f"{size(sum(sizes))} of output, stored in {size(backend.store.stats().stored_bytes)}",
    )


def _resume(backend: Backend) -> None:
    _title("A reader drops in mid-answer, and resumes")
    streams, submission = backend.store.streams, backend.ask(ASK_ERRORS, "importlib")
    seen: list[Chunk] = []

    def read(id: str, label: str, limit: int | None) -> None:
        _line(label, end="")
        for chunk in islice(streams.follow(id, after=seen[-1] if seen else None), limit):
            say((_text([chunk]), "cyan"), end="")
            seen.append(chunk)
        say()

    _line("question", submission.message.preview)
    with backend.worker(_PACE):
        id = backend.stream_of(submission)
        read(id, "live", 4)
        time.sleep(3 * _PACE)
        missed = counted(streams.get(id).chunk_count - len(seen), "chunk")
        _line("dropped", (f"after chunk {seen[-1].seq}", "red"), f"; {missed} came meanwhile")
        read(id, "resumed", None)
    whole = _text(seen) == backend.answer_to(submission)
    _line("result", _check(whole, f"{counted(len(seen), 'chunk')}, each once and in order"))


def _crash(backend: Backend) -> None:
    _title("A worker is killed in mid-answer, and another takes over")
    store, submission = backend.store, backend.ask(ASK_ERRORS, _FEATURED)
    _line("question", submission.message.preview)
    with backend.crashing_worker() as process:
        first = backend.stream_of(submission)
        _line("attempt 1", (_text(store.streams.read(first)), "cyan"))
    _line(
        "crash",
        (f"process {process.pid} died of {signal.Signals(-process.returncode).name}", "red"),
    )
    backend.clock.advance(LEASE)
    requeued = counted(store.submissions.reconcile().requeued, "submission")
    _line(
        f"+{LEASE.seconds} s",
        f"the lease runs out: {requeued} requeued, its stream {store.streams.get(first).state}",
    )
    with backend.worker():
        answer = backend.answer_to(submission)
    settled = store.submissions.get(submission.id)
    _line(f"attempt {settled.attempts}", (answer, "cyan"))
    _line("step", _check(not backend.calls, "grep had finished, so its result was replayed"))
    _line("result", _check(settled.state == "completed", "completed; the log holds both attempts"))


def _approve(backend: Backend) -> None:
    _title(f"A run waits {wording.span(AWAY)} for an approval, across a restart")
    submission = backend.ask(ASK_REPORT, _REPORTED)
    _line("request", submission.message.preview)
    with backend.worker():
        waiting = backend.once_waiting(submission)
    before = backend.calls.copy()
    _line(
        "waiting",
        f"after {', '.join(before)}, for ",
        (repr(waiting.waiting_for), "yellow"),
        "; it holds no thread or lease",
    )
    with backend.stopped():
        backend.clock.advance(AWAY)
    queue = backend.store.submissions
    same = queue.get(submission.id) == waiting
    _line(f"+{wording.span(AWAY)}", _check(same, "the store is opened anew, and it still waits"))
    queue.signal(submission.id, "approval", approval := {"by": "Ada"})
    _line("signal", json.dumps(approval))
    with backend.worker():
        _line("approved", (backend.answer_to(submission), "cyan"))
    once = before + backend.calls == ["grep", "send"] and queue.get(submission.id).attempts == 1
    _line("result", _check(once, "grep and send each ran once, in one attempt"))


def _expire(backend: Backend) -> None:
    _title(f"The clock jumps {wording.span(JUMP)}, and the large outputs expire")
    backend.store.conversations.pin(_PINNED)
    before = backend.file_size()
    backend.clock.advance(JUMP)
    done = expire_due(backend.store)
    after = backend.file_size()
    _timeline(backend)
    gone = [e.ref for name in (_FEATURED, *_OTHERS) for e in _outputs(backend, name) if e.expired]
    _line(
        "expired",
        f"{counted(done.values, 'output')} ({size(sum(ref.size for ref in gone if ref))}) ",
        f"and the chunks of {counted(done.streams, 'stream')}",
    )
    held = not any(entry.expired for entry in _outputs(backend, _PINNED))
    _line("held", _check(held, f"all of the pinned conversation {_PINNED!r}"))
    for label, amount, style in (("file was", before, "dim"), ("file is", after, "green")):
        length = round(_BAR * amount / max(before, after))
        _line(label, (("#" if out.options.ascii_only else "█") * length, style), f" {size(amount)}")


def _timeline(backend: Backend) -> None:
    store = backend.store
    table = Table(box=None, pad_edge=False, header_style="dim", padding=(0, 1))
    table.add_column("timeline", no_wrap=True, min_width=10)
    table.add_column("size", justify="right", no_wrap=True, min_width=8)
    table.add_column("now", no_wrap=True, min_width=21)
    table.add_column("preview", no_wrap=True)
    entries = store.conversations.timeline(_FEATURED)
    for item in lookups.describe(store, entries, backend.clock()):
        table.add_row(
            item.who,
            size(item.entry.ref.size) if item.entry.ref else "",
            styled((item.status, status_style(item))),
            item.excerpt(max(10, min(out.width, 110) - 49)),
        )
    out.print(Padding(table, (1, 0, 1, 3), expand=False))


def _audit(backend: Backend) -> None:
    _title("The log still proves what happened")
    store = backend.store
    ref = next(entry.ref for entry in _outputs(backend, _FEATURED) if entry.expired and entry.ref)
    try:
        store.values.read(ref)
    except ValueExpired as error:
        _line("read", (type(error).__name__, "yellow"), "; its preview and digests remain")
    same = ref.matches(agent.read_files(_FEATURED))
    _line("matches", _check(same, "the tool, run again, gives the very value that expired"))
    found = store.audit.verify()
    checked = f"{counted(found.events, 'event')}, every view and {counted(found.values, 'value')}"
    _line("verify", _check(found.ok, f"{checked} are sound"))
    _line("seal", found.seal)


def _suggest(path: Path | None) -> None:
    say()
    if path is None:
        say("To try the other commands on this store: ", ("ebbstore demo --keep demo.db", "bold"))
        return
    say("The store is kept. Try:")
    kept = shlex.quote(str(path))
    for command in (
        f"ls {kept}",
        f"show {kept} {_FEATURED}",
        f"submissions {kept}",
        f"report {kept} {_FEATURED} -o report.html",
    ):
        say((f"   ebbstore {command}", "bold"))
