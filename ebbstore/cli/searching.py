"""grep."""

import json as jsonlib
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from ebbstore import Entry, Match, NotFound, Ref, Store, ValueCorrupt, ValueExpired
from ebbstore.cli import options, terminal
from ebbstore.cli.options import ConversationName, Json, Owner, Url, Values
from ebbstore.cli.terminal import complain, emit, note, progress, say
from ebbstore.report import lookups
from ebbstore.report.wording import counted

_GAP = re.compile(r"\n\[\.\.\. \d+ bytes left out \.\.\.\]\n")
_CONTEXT = 100


def grep(
    url: Url,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="A literal text. Case counts.")],
    conversation: ConversationName = None,
    owner: Owner = None,
    limit: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most matches in one value.")
    ] = 100,
    chats: Annotated[
        bool, typer.Option("--chats", help="Search what was said, in any case, newest first.")
    ] = False,
    values: Values = None,
    json: Json = False,
) -> None:
    """Search the values, with attachments and hidden entries, and the previews of expired ones.

    Titles, meta, errors, chunks and what a guardrail withheld are not searched.
    The last lines, on stderr, count the values of which only a preview was
    left, and those with more matches than the limit.
    """
    if not text:
        raise typer.BadParameter("TEXT must not be empty.")
    if chats:
        with options.reading(url, values) as store:
            raise typer.Exit(not _said(store, text, conversation, owner, json))
    tally: Counter[str] = Counter()
    with options.reading(url, values) as store, progress("Searching") as advance:
        with suppress(NotFound):  # checks the text, even if no value will need a read
            store.values.grep("", text)
        total = 0 if conversation or owner else store.stats().conversations
        chosen = options.chosen(store, [] if conversation is None else [conversation], owner)
        for done, found in enumerate(chosen):
            with suppress(NotFound):  # erased meanwhile
                for page in lookups.content(store, found.id):
                    advance("conversations", done, total)
                    for entry, ref, matches in _search(store, page, text, limit, tally):
                        tally["cut"] += len(matches) > limit
                        for match in matches[:limit]:
                            tally["matches"] += 1
                            _print(found.id, entry, ref, match, json)
    _summarise(tally, limit)
    raise typer.Exit(bool(tally["damaged"] or not tally["matches"]))


def _said(store: Store, text: str, name: str | None, owner: str | None, json: bool) -> int:
    if name is not None:
        lookups.existing(store, name)
    search = partial(store.conversations.search, text, owner=owner, conversation=name, outputs=True)
    count, last = 0, None
    while hits := search(after=last, limit=1000):
        count, last = count + len(hits), hits[-1]
        for hit in hits:
            if json:
                emit({"conversation": hit.conversation, "id": hit.entry.id}, excerpt=hit.excerpt)
            else:
                say((hit.conversation, "bold"), (f"  {hit.entry.id}  ", "dim"), hit.excerpt)
    note(f"Found it in {counted(count, 'entry', 'entries')}.")
    return count


def _search(
    store: Store, page: list[Entry], text: str, limit: int, tally: Counter[str]
) -> Iterator[tuple[Entry, Ref, list[Match] | list[str]]]:
    """From a preview come only excerpts, since lines cannot be counted across its gap."""
    work = lookups.work_of(store, page)
    held = [(entry, ref) for entry in page for ref in lookups.refs_of(entry, work.get(entry.id))]
    tally.update(values=len(held), unfinished=sum(not entry.ref for entry in page))
    # Most values are whole in their events, and need no read.
    chosen = [(e, r) for e, r in held if r.truncated or re.search(_pattern(r, text), r.preview)]
    results = store.values.grep_many([ref for _, ref in chosen], text, limit=limit + 1)
    for (entry, ref), found in zip(chosen, results, strict=True):
        if isinstance(found, ValueExpired):
            tally["expired"] += 1
            pattern, ends = _pattern(ref, text), _GAP.split(ref.preview)
            yield entry, ref, [_excerpt(m) for end in ends for m in re.finditer(pattern, end)]
        elif isinstance(found, ValueCorrupt):
            tally["damaged"] += 1
            complain(found)
        elif isinstance(found, NotFound):
            raise found
        else:
            yield entry, ref, found


def _pattern(ref: Ref, text: str) -> str:
    escaped = jsonlib.dumps(text, ensure_ascii=False)[1:-1] if ref.kind == "json" else text
    return f"{re.escape(escaped)}|{re.escape(text)}"


def _excerpt(match: re.Match[str]) -> str:
    before, after = match.string[: match.start()], match.string[match.end() :]
    return before[-_CONTEXT:].rpartition("\n")[2] + match[0] + after[:_CONTEXT].partition("\n")[0]


def _print(name: str, entry: Entry, ref: Ref, match: Match | str, json: bool) -> None:
    line, offset, excerpt = (None, None, match) if isinstance(match, str) else vars(match).values()
    if json:
        place = {"conversation": name, "position": entry.position, "ref": ref.id}
        about = {"retracted": entry.retracted, "expired": line is None}
        emit(place | about, line=line, offset=offset, excerpt=excerpt)
        return
    # Only the bar's own console can print above it.
    shared = terminal.out.is_terminal and terminal.err.is_terminal
    say(
        (name, "bold"),
        (f"  {ref.id}", "dim"),
        (" (retracted)" if entry.retracted else "", "dim"),
        (f"  line {line}: ", "cyan") if line else ("  preview: ", "yellow"),
        excerpt,
        console=terminal.err if shared else terminal.out,
    )


def _summarise(tally: Counter[str], limit: int) -> None:
    note(
        f"Searched {counted(tally['values'], 'value')}, of which {tally['expired']:,} had only ",
        f"a preview left. Found {counted(tally['matches'], 'match', 'matches')}.",
    )
    if tally["cut"]:
        note(f"{counted(tally['cut'], 'value')} had more than {limit:,}. Raise --limit for those.")
    if tally["unfinished"]:
        note(f"Not searched: {counted(tally['unfinished'], 'stream')} with no message yet.")
    if tally["damaged"]:
        note(f"Not searched: {counted(tally['damaged'], 'damaged value')}.")
