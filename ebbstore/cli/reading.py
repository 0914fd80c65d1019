"""ls, show, cat, stats and ui."""

import io
import shutil
import sys
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import Annotated

import typer

from ebbstore import QueueStats, Store
from ebbstore.cli import options, terminal
from ebbstore.cli.options import After, IdleSince, Json, Owner, Url, Values
from ebbstore.cli.terminal import emit, note, say
from ebbstore.report import lookups, wording
from ebbstore.report.lookups import DescribedEntry
from ebbstore.report.wording import counted, size
from ebbstore.toolkit import Bridge
from ebbstore.toolkit.entries import newest_first

_INDENT = " " * 8


def ls(
    url: Url,
    idle: IdleSince = None,
    owner: Owner = None,
    recent: Annotated[bool, typer.Option("--recent", help="The last active first.")] = False,
    values: Values = None,
    json: Json = False,
) -> None:
    """List the conversations, with their titles and owners."""
    with options.reading(url, values) as store:
        listed = options.conversations(store, idle, owner, "recent" if recent else "started")
        count = 0
        for count, found in enumerate(listed, 1):
            if json:
                emit(found)
                continue
            if count == 1:
                say(("LAST ACTIVE (UTC)  ENTRIES  UNSETTLED  HOLD    CONVERSATION", "dim"))
            say(
                f"{wording.minute(found.active_at)}  {found.entries:8}  {found.unsettled:9}  ",
                ("pinned  " if found.pinned else "-       ", "magenta" if found.pinned else "dim"),
                (found.id, "bold"),
                f"  {wording.excerpt(found.title, 80)}" if found.title else "",
                (f"  (owner {found.owner})" if found.owner and owner is None else "", "dim"),
            )
    if not count and not json:
        note("No conversations.")


def show(
    url: Url,
    conversation: Annotated[str, typer.Argument(metavar="CONVERSATION", help="Its name.")],
    after: After = None,
    last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the newest N entries.")
    ] = None,
    previews: Annotated[bool, typer.Option("--previews", help="Print whole previews.")] = False,
    values: Values = None,
    json: Json = False,
) -> None:
    """Print a conversation's timeline, with previews and what has expired."""
    with options.reading(url, values) as store:
        lookups.existing(store, conversation)
        now = datetime.now(UTC)
        start = max(after or 0, _before_newest(store, conversation, last) if last else 0)
        pages = lookups.paged(islice(lookups.entries(store, conversation, start), last))
        for item in (each for page in pages for each in lookups.describe(store, page, now)):
            entry = item.entry
            if json:
                emit(entry, turn=entry.submission, submission=item.submission, stream=item.stream)
            else:
                _print(item, previews)


def _before_newest(store: Store, conversation: str, count: int) -> int:
    async def find() -> int:
        left = count
        async for entry in newest_first(bridge.store, conversation, count):
            if not (left := left - 1):
                return entry.position - 1
        return 0

    bridge = Bridge(store, allow_blocking=True)
    return bridge.run_blocking(find)


def status_style(item: DescribedEntry) -> str:
    if item.state in ("failed", "interrupted", "aborted"):
        return "red"
    if item.state == "waiting":
        return "yellow"
    return {"expired": "yellow", "expiring": "cyan", "held": "magenta"}.get(item.expiry, "green")


def _print(item: DescribedEntry, previews: bool) -> None:
    entry, ref = item.entry, item.entry.ref
    say(
        (f"{entry.position:6}  {wording.minute(entry.at)}  ", "dim"),
        f"{entry.kind} " if item.who != entry.kind else "",
        (item.who, "bold"),
        f"  {size(ref.size)}  " if ref else "  ",
        (item.status, status_style(item)),
        (f"  {ref.id}" if ref else "", "dim"),
    )
    width = max(terminal.out.width - len(_INDENT), 40)
    if previews and ref and ref.preview:
        terminal.say_block(_INDENT, ref.preview)
    else:
        say(_INDENT, item.excerpt(width))
    for attached, expired in item.attachments:
        say(
            f"{_INDENT}attached: {lookups.label(attached)}  {size(attached.size)}  ",
            ("expired  " if expired else "", "yellow"),
            (attached.id, "dim"),
        )
    for fact in item.run_facts:
        say(_INDENT, (fact, "yellow"))
    if item.error:
        say(_INDENT, (item.error if previews else wording.excerpt(item.error, width), "red"))


def cat(
    url: Url,
    id: Annotated[str, typer.Argument(metavar="ID", help="A value's id, as `show` prints it.")],
    values: Values = None,
) -> None:
    """Print one value: its exact bytes to a pipe or a file, and as safe text to a terminal."""
    ref = id if "." in id else f"{id}.0"  # an entry's id stands for its own value
    with options.reading(url, values) as store, store.values.open(ref) as file:
        if not sys.stdout.isatty():
            shutil.copyfileobj(file, sys.stdout.buffer)
            return
        text, line = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline=""), "\n"
        for line in iter(partial(text.readline, 2**16), ""):
            sys.stdout.write(wording.block(line))
        if not line.endswith("\n"):
            sys.stdout.write("\n")


def stats(url: Url, values: Values = None, json: Json = False) -> None:
    """Print what takes the disk, and what each queue holds."""
    with options.reading(url, values) as store:
        found = store.stats()
    if json:
        terminal.emit(found)
        return
    sidecars = f"{size(found.value_bytes)} stored in {size(found.stored_bytes)}"
    terminal.fields(
        ("On disk", size(found.file_bytes)),
        *((f"  {part}", size(taken)) for part, taken in vars(found.space).items()),
        ("Events", f"{found.events:,}"),
        ("Conversations", f"{found.conversations:,}"),
        ("Sidecars", f"{counted(found.values, 'value')}, {sidecars}"),
        ("Stream chunks", size(found.chunk_bytes)),
        ("Spooled", size(found.spooled_bytes)),
        ("Pending", size(found.pending_bytes)),
        *([("Queue", _queue(queue)) for queue in found.queues] or [("Queue", "empty")]),
        ("Next due", wording.due(found.next_due, datetime.now(UTC))),
    )


def _queue(queue: QueueStats) -> str:
    counts = queue.counts | {"failed": queue.failed}
    words = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    oldest = "" if queue.oldest is None else f" (oldest unsettled: {wording.span(queue.oldest)})"
    held = f"; {wording.held(queue.held_by)}" if queue.held_by else ""
    return f"{queue.name}: {words}{oldest}{held}"


def usage(
    url: Url,
    conversation: options.ConversationName = None,
    owner: options.Owner = None,
    last: Annotated[
        timedelta | None,
        typer.Option(parser=options.duration, metavar="DURATION", help="Only the last 12h or 30d."),
    ] = None,
    values: Values = None,
    json: Json = False,
) -> None:
    """Print each model's calls and tokens."""
    with options.reading(url, values) as store:
        if conversation is not None:
            lookups.existing(store, conversation)
        since = None if last is None else datetime.now(UTC) - last
        found = store.usage(owner=owner, conversation=conversation, since=since)
    for each in found:
        terminal.emit(each) if json else terminal.say(
            (each.model, "bold"), f": {wording.used(each)}"
        )
    if not found and not json:
        terminal.note("No calls.")


def ui(
    url: Url,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. With 0, any free one.")
    ] = 0,
    values: Values = None,
) -> None:
    """Serve the report live and read-only, to a browser on this machine."""
    try:
        from ebbstore.ui.server import Server
    except ModuleNotFoundError as error:
        terminal.complain(f"The ui needs {error.name}. Install ebbstore's `ui` extra.")
        raise typer.Exit(1) from None
    with options.reading(url, values) as store:
        server = Server(store, port)
        terminal.note("Whoever has this link can read the store. Stop with Ctrl-C.")
        terminal.say((server.link, "bold"))
        sys.stdout.flush()
        server.run()
