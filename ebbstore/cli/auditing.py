"""log, verify and report."""

import os
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ebbstore import Conflict, LogEntry, Store, Verification
from ebbstore.cli import options, terminal
from ebbstore.cli.options import After, ConversationName, Json, Url, Values
from ebbstore.cli.terminal import complain, emit, progress, say
from ebbstore.events import ConversationErased, ConversationRetained
from ebbstore.report import lookups, page, wording
from ebbstore.report.wording import counted

Seal = Annotated[
    str | None,
    typer.Option("--seal", metavar="SEAL", help="An earlier seal, which the log must still hold."),
]
_DETAILS = (
    *("tool", "purpose", "role", "owner", "attempt", "chunk_count"),
    *("kind", "name", "child", "parent", "retry_of", "error"),
    *("title", "remaining", "sources"),
)


def log(
    url: Url,
    conversation: ConversationName = None,
    after: After = None,
    until: Annotated[
        int | None, typer.Option(min=0, metavar="POSITION", help="Stop with this position.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for new events.")] = False,
    values: Values = None,
    json: Json = False,
) -> None:
    """Print the events of the store, or of one conversation."""
    if follow and until is not None:
        raise typer.BadParameter("Give either --follow or --until.")
    with options.reading(url, values) as store:
        token = None if conversation is None else lookups.existing(store, conversation).token
        for event in (
            _live(store, token, after)
            if follow
            else store.audit.replay(conversation, after=after, until=until)
        ):
            if json:
                emit(event)
            else:
                _print_event(event)


def _live(store: Store, token: int | None, after: int | None) -> Iterator[LogEntry]:
    for event in store.audit.follow(after=after):
        if token in (None, event.data["token"]):
            yield event
            sys.stdout.flush()
            if token and event.topic == ConversationErased.TOPIC:
                return


def _print_event(event: LogEntry) -> None:
    data = event.data
    details = [f"{key}={wording.excerpt(str(data[key]), 80)}" for key in _DETAILS if data.get(key)]
    for wait in data.get("waits", ()):
        details.append(f"{wait['kind']}={wording.excerpt(wait['name'], 80)}")
    if event.topic == ConversationRetained.TOPIC:
        details.append(f"erase_at={data.get('due') or 'never'}")
    if "ref" in data:
        details.append(f"size={data['ref']['size']}")
    say(
        (f"{event.position:6}  {wording.second(event.at)}  ", "dim"),
        (f"{event.topic:27}  ", "cyan"),
        (event.conversation or f"(token {data['token']})", "bold"),
        (f"  {data['id'][-8:]}", "dim"),
        *(f"  {detail}" for detail in details),
    )


def verify(url: Url, seal: Seal = None, values: Values = None, json: Json = False) -> None:
    """Check the hash chain, the views and every value, and print the log's seal."""
    with options.reading(url, values) as store, progress("Verifying") as advance:
        found = store.audit.verify(seal, progress=advance)
    if json:
        emit(found)
    else:
        for problem in found.problems:
            say((f"{problem.kind}: ", "red"), problem.detail)
        if found.ok:
            say(("Verified.", "bold green"), " The earlier seal holds." if seal else "")
        terminal.fields(
            ("Events", f"{found.events:,}, of which {found.erased:,} erased"),
            ("Values", f"{found.values:,} intact in sidecars, {found.expired:,} expired"),
            *([("Seal", found.seal)] if found.ok else []),
        )
    _exit_unless_verified(found)


def _exit_unless_verified(found: Verification) -> None:
    if not found.ok:
        rebuildable = all(problem.kind == "view" for problem in found.problems)
        advice = " All are in views, so run `ebbstore rebuild`." if rebuildable else ""
        complain(f"Verification found {counted(len(found.problems), 'problem')}.{advice}")
        raise typer.Exit(1)


def report(
    url: Url,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")
    ],
    conversation: ConversationName = None,
    before: Annotated[
        int | None,
        typer.Option(min=0, metavar="POSITION", help="End the timeline before this position."),
    ] = None,
    seal: Seal = None,
    values: Values = None,
) -> None:
    """Write one self-contained HTML page for an auditor or an operator."""
    if before is not None and conversation is None:
        raise typer.BadParameter("--before needs a conversation.")
    _require_replaceable(output)
    with options.reading(url, values) as store, progress("Reporting") as advance:
        html, found = page.render(store, datetime.now(UTC), conversation, before, seal, advance)
    # The page holds previews, so it starts as private as the store.
    with open(output, "wb", opener=partial(os.open, mode=0o600)) as file:
        written = file.write(html.encode())
    terminal.note(f"Wrote {output} ({wording.size(written)}).")
    _exit_unless_verified(found)


def _require_replaceable(output: Path) -> None:
    """A typing mistake must not overwrite the store, or anything but an earlier report."""
    output.parent.stat()  # fail now, not after a long verification
    store, _, suffix = str(output).rpartition("-")
    if suffix in ("wal", "shm", "lock") and os.path.isfile(store):
        raise Conflict(f"{output} belongs to {store} and is not a report. Choose another file.")
    if output.is_file():
        with output.open("rb") as file:
            start = file.read(len(page.SIGNATURE))
        if start and start != page.SIGNATURE:
            raise Conflict(f"{output} exists and is not a report. Choose another file.")
