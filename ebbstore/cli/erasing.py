"""erase, redact, retain and compact."""

import json as jsonlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import chain, islice
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated

import typer

from ebbstore import Conflict, Conversation, Erased, Pinned, Receipt, StorageError, Store
from ebbstore.cli import options
from ebbstore.cli.options import IdleSince, Json, Names, Owner, Url, Values, Yes
from ebbstore.cli.terminal import complain, emit, note, progress, say
from ebbstore.report import lookups, wording
from ebbstore.report.wording import counted, size

_LISTED = 10
_BATCH = 100


def erase(
    url: Url,
    names: Names = None,
    idle: IdleSince = None,
    owner: Owner = None,
    yes: Yes = False,
    compact: Annotated[bool, typer.Option(help="Rewrite the whole store afterwards.")] = False,
    values: Values = None,
    json: Json = False,
) -> None:
    """Erase conversations for good: those named, an owner's, or all that are idle.

    If a name is unknown or pinned, nothing is erased. --idle keeps those that
    are pinned, have live work or are written to meanwhile. If some bytes
    remain, it says why and exits with 1: give the names again, or after --owner
    run tick.
    """
    if bool(names) + bool(idle) + (owner is not None) != 1:
        raise typer.BadParameter("Give either conversations or --idle or --owner.")
    with options.changing(url, values) as store, SpooledTemporaryFile(2**20, "w+") as plan:
        repeated = [name for name in dict.fromkeys(names or ()) if _was_erased(store, name)]
        new = [name for name in names or () if name not in repeated]
        if owner is not None:
            chosen = _unpinned(options.conversations(store, owner=owner))
        else:
            # Erasing a mistyped name would bar it from use, and remove nothing.
            named = [lookups.existing(store, name) for name in dict.fromkeys(new)]
            chosen = _idle(store, idle) if idle else _unpinned(named)
        count = _plan(chosen if yes else _listed(chosen), plan)
        if not (count or repeated):
            note("No conversation to erase.")
            return
        if not yes:
            if owner is not None:
                note("Their forks and sub-agents' conversations that have no owner go too.")
            then = ", then compact the store while its other users wait" if compact else ""
            what = counted(count + len(repeated), "conversation")
            _confirm(f"Erase {what} for good{then}?", "erased")
        pending: dict[str, None] = {}
        try:
            for name, receipt in (
                _erase_each(store, chain(_planned(plan), repeated), count + len(repeated), idle)
                if owner is None
                else _erase_owner(store, owner)
            ):
                _print(name, receipt, json)
                pending |= dict.fromkeys(receipt.pending)
        finally:
            unfinished = _compact(store) if compact else None
    if unfinished and json:
        emit({"pending": [unfinished]})
    if unfinished or pending:
        raise StorageError(f"Some erased bytes remain. {unfinished or ' '.join(pending)}")


def _erase_each(
    store: Store, names: Iterable[str], count: int, idle: datetime | None
) -> Iterator[tuple[str | None, Receipt]]:
    for done, name in enumerate(names):
        with progress(f"Erasing {done + 1:,} of {count:,}") as advance:
            try:
                receipt = store.conversations.erase(name, idle_since=idle, progress=advance)
            except Conflict as error:
                if not idle:
                    raise
                complain(error, "warning")  # pinned or written to since it was listed
                continue
        yield name, receipt


def _erase_owner(store: Store, owner: str) -> Iterator[tuple[str | None, Receipt]]:
    """A receipt has only a token, and afterwards the store no longer knows the name."""
    names = {found.token: found.id for found in options.conversations(store, owner=owner)}
    with progress("Erasing") as advance:
        receipts = store.conversations.erase_owner(owner, progress=advance)
    return ((names.get(receipt.token), receipt) for receipt in receipts)


def redact(
    url: Url,
    conversation: Annotated[str, typer.Argument(metavar="CONVERSATION", help="Its name.")],
    ids: Annotated[
        list[str], typer.Argument(metavar="ID", help="Entries, as `grep --chats` prints.")
    ],
    yes: Yes = False,
    values: Values = None,
    json: Json = False,
) -> None:
    """Remove the content of some entries for good. The rest of the conversation stays."""
    with options.changing(url, values) as store:
        lookups.existing(store, conversation)
        found = store.conversations.fetch(conversation, ids, load=lambda _: False)
        if not yes:
            _confirm(f"Redact {counted(len(found), 'entry', 'entries')} for good?", "redacted")
        receipt = store.conversations.redact(conversation, *ids)
    if json:
        emit(receipt, conversation=conversation)
    else:
        what = counted(receipt.entries, "entry", "entries")
        say(f"Redacted {what} of ", (conversation, "bold"), ", counting the turns' own copies.")
        for fork in receipt.forks:
            say("  Its fork ", (fork, "bold"), " may still have a copy.")
    if receipt.pending:
        raise StorageError(f"Some redacted bytes remain. {' '.join(receipt.pending)}")


def retain(
    url: Url,
    duration: Annotated[
        str, typer.Argument(metavar="DURATION", help="Such as 90d, or `forever` to lift it.")
    ],
    names: Names = None,
    owner: Owner = None,
    yes: Yes = False,
    values: Values = None,
    json: Json = False,
) -> None:
    """Have the tick erase conversations once idle this long: those named, an owner's, or all."""
    keep = None if duration == "forever" else options.duration(duration)
    if keep == timedelta(0):
        raise typer.BadParameter("DURATION must be more than 0.")
    with options.changing(url, values) as store, SpooledTemporaryFile(2**20, "w+") as plan:
        count = _plan(options.chosen(store, names or (), owner), plan)
        if not count:
            note("No conversation to change.")
            return
        idle = options.conversations(store, datetime.now(UTC) - keep, owner) if keep else ()
        going = (each for each in idle if not each.pinned and (not names or each.id in names))
        due = sum(1 for _ in (going if yes else _listed(going)))
        what = counted(count, "conversation")
        rule = f"erased after {duration} idle" if keep else "kept with no deadline"
        note(f"Up to {due:,} of {what} would be erased for good at the next tick.")
        if not yes:
            _confirm(f"Have {what} {rule}, in place of any earlier retention?", "changed")
        with progress("Retaining") as advance:
            planned, done = _planned(plan), 0
            while some := list(islice(planned, _BATCH)):
                _retain(store, some, keep)
                advance("conversations", done := done + len(some), count)
    if json:
        emit({"conversations": count, "due": due})
    else:
        say(f"{what} will be {rule}.")


def _retain(store: Store, names: list[str], keep: timedelta | None) -> None:
    try:
        with store.batch():
            for name in names:
                store.conversations.retain(name, keep)
    except Erased:  # one has gone since it was listed, which refuses the whole batch
        for name in names:
            with suppress(Erased):
                store.conversations.retain(name, keep)


def compact(url: Url, values: Values = None, json: Json = False) -> None:
    """Rewrite the whole store. Writers wait until it is done."""
    with options.changing(url, values) as store:
        before = store.stats().file_bytes
        if unfinished := _compact(store):
            if json:
                emit({"pending": [unfinished]})
            raise StorageError(unfinished)
        after = store.stats().file_bytes
    if json:
        emit({"bytes_before": before, "bytes_after": after})
    else:
        say(f"Compacted the store from {size(before)} to {size(after)}.")


def _compact(store: Store) -> str | None:
    """Returns why old bytes may remain, if they may."""
    with progress("Compacting") as advance:
        try:
            store.compact(progress=advance)
        except StorageError as error:
            return str(error)
    return None


def _was_erased(store: Store, name: str) -> bool:
    """Erasing it again finishes what is pending, or says why it cannot."""
    return store.conversations.get(name) is None and any(store.audit.replay(name))


def _unpinned(found: Iterable[Conversation]) -> Iterator[Conversation]:
    for conversation in found:
        if conversation.pinned:
            raise Pinned(f"Conversation {conversation.id!r} is pinned. Nothing was erased.")
        yield conversation


def _idle(store: Store, since: datetime) -> Iterator[Conversation]:
    for conversation in options.conversations(store, since):
        if conversation.pinned:
            note(f"Keeping {conversation.id}, which is pinned.")
        else:
            yield conversation


def _plan(chosen: Iterable[Conversation], plan: IO[str]) -> int:
    """Written down, so that what goes is what was agreed to, however long the answer takes."""
    count = 0
    for found in chosen:
        plan.write(jsonlib.dumps(found.id) + "\n")
        count += 1
    return count


def _planned(plan: IO[str]) -> Iterator[str]:
    plan.seek(0)
    return map(jsonlib.loads, plan)


def _listed(chosen: Iterable[Conversation]) -> Iterator[Conversation]:
    count = 0
    for count, found in enumerate(chosen, 1):
        yield found
        if count <= _LISTED:
            note(
                (f"  {found.id}", "bold"),
                f"  {counted(found.entries, 'entry', 'entries')}",
                (f", {found.unsettled:,} unsettled" if found.unsettled else "", "red"),
                f", last active {wording.minute(found.active_at)} UTC",
            )
    if count > _LISTED:
        note(f"  and {count - _LISTED:,} more")


def _confirm(question: str, verb: str) -> None:
    note((question, "bold"), " [y/N] ", end="")
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        note()
    if answer.strip().lower() not in ("y", "yes"):
        note(f"Nothing was {verb}. Answer y, or give --yes.")
        raise typer.Exit(1)


def _print(name: str | None, receipt: Receipt, json: bool) -> None:
    if json:
        emit({"conversation": name, **vars(receipt)})
        return
    say(
        "Erased ",
        (name or f"(token {receipt.token})", "bold"),
        f" at position {receipt.position}: {counted(receipt.events, 'event')}, ",
        f"{counted(receipt.entries, 'entry', 'entries')}, {counted(receipt.chunks, 'chunk')}, ",
        f"{counted(receipt.values, 'sidecar')} ({size(receipt.value_bytes)}).",
        f" Other conversations still own {counted(receipt.shared, 'equal value')}."
        if receipt.shared
        else "",
    )
    if receipt.calls_kept:
        say(f"  Its owner's usage keeps {counted(receipt.calls_kept, 'call')}, until --owner.")
    for fork in receipt.forks:
        say(("  A fork still holds a copy: ", "yellow"), fork)
    for reason in receipt.pending:
        say(("  Pending: ", "yellow"), reason)
