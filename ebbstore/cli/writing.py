"""import, tick, backup, copy, adopt, rebuild, migrate and rekey."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from ebbstore import EbbstoreError, Progress, Store, TickReport
from ebbstore.cli import options
from ebbstore.cli.options import Json, Url, Values
from ebbstore.cli.terminal import complain, emit, progress, say
from ebbstore.importers import ImportReport, import_file
from ebbstore.report import wording
from ebbstore.report.wording import counted, size


def import_(
    url: Url,
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE", exists=True, dir_okay=False, help="The transcripts."),
    ],
    conversation: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Use this name, not the file's stem. For one file."),
    ] = None,
    skip_damaged: Annotated[
        bool, typer.Option("--skip-damaged", help="Pass over torn lines, and list them.")
    ] = False,
    values: Values = None,
    json: Json = False,
) -> None:
    """Import exports, Claude Code or Codex logs, OpenAI chats or sessions. May create a store."""
    if conversation is not None and len(files) > 1:
        raise typer.BadParameter("--conversation names one conversation, so give one file.")
    failed = False
    with options.writing(url, values) as store:
        for file in files:
            try:
                with progress(file.name) as advance:
                    report = import_file(
                        store,
                        file,
                        conversation=conversation,
                        skip_damaged=skip_damaged,
                        progress=advance,
                    )
            except EbbstoreError as error:
                complain(error)
                failed = True
            else:
                if json:
                    emit({"file": str(file), **vars(report)})
                else:
                    _print_import(file, report)
    raise typer.Exit(failed)


def _print_import(file: Path, report: ImportReport) -> None:
    names = report.conversations
    added = f"{counted(report.messages, 'message')} and {counted(report.outputs, 'output')} added"
    say(
        f"{file}: {added} to ",
        (names[0] if len(names) == 1 else counted(len(names), "conversation"), "bold"),
        f"; {report.already:,} already there" if report.already else "",
        f"; {report.retracted:,} retracted as rewound or hidden" if report.retracted else "",
    )
    if report.skipped:
        skipped = ", ".join(f"{what} ({count:,})" for what, count in report.skipped.items())
        say((f"  skipped: {skipped}", "dim"))
    if report.damaged_lines:
        say(f"  damaged lines: {', '.join(map(str, report.damaged_lines))}")


def tick(url: Url, values: Values = None, json: Json = False) -> None:
    """Expire all that is due, and give its space back."""
    with options.changing(url, values) as store:
        with progress("Expiring") as advance:
            done = expire_due(store, advance)
        next_due = store.next_due()
    if json:
        emit(
            {
                "values": done.values,
                "streams": done.streams,
                "conversations": done.conversations,
                "next_due": next_due,
            }
        )
    else:
        say(
            f"Expired {counted(done.values, 'value')} ",
            f"and the chunks of {counted(done.streams, 'stream')}. ",
            f"Erased {counted(done.conversations, 'conversation')}.",
        )
        say(("Next: ", "dim"), wording.due(next_due, datetime.now(UTC)))


def expire_due(store: Store, advance: Progress = lambda *_: None) -> TickReport:
    """Returns the sum of the ticks' reports."""
    values, streams, erased, more = 0, 0, 0, True
    while more:
        report = store.tick()
        values, streams, more = values + report.values, streams + report.streams, report.more
        erased += report.conversations
        advance("what is due", values + streams + erased, 0)
    return TickReport(values, streams, more, erased)


def backup(
    url: Url,
    target: Annotated[Path, typer.Argument(metavar="FILE", help="A file that does not exist yet.")],
    values: Values = None,
    json: Json = False,
) -> None:
    """Copy the live store, with its values, to one SQLite file."""
    if ":/" in str(target):
        raise typer.BadParameter("A backup goes to a file, not to a URL.")
    with options.reading(url, values) as store, progress("Copying") as advance:
        store.backup(target, progress=advance)
    written = target.stat().st_size
    if json:
        emit({"file": str(target), "file_bytes": written})
    else:
        say(f"Wrote {target} ({size(written)}). It will keep what is erased from the store later.")


def copy(
    source: Annotated[
        str, typer.Argument(metavar="FROM", help="A file path or a postgresql:// URL.")
    ],
    target: Annotated[str, typer.Argument(metavar="TO", help="A new file, or an empty schema.")],
    values: Values = None,
    to_values: Annotated[
        str | None, typer.Option(metavar="URL", help="The copy's bucket, if it is to have one.")
    ] = None,
    json: Json = False,
) -> None:
    """Copy the live store to a new one, in SQLite or PostgreSQL, with a bucket or without."""
    with options.reading(source, values) as store, progress("Copying") as advance:
        store.copy(target, values=to_values, progress=advance)
    with options.reading(target, to_values) as made:
        found = made.stats()
    if json:
        emit(found, store=made.name)
        return
    say(
        f"Copied {counted(found.conversations, 'conversation')} and ",
        f"{counted(found.events, 'event')} to {made.name}, and verified the copy.",
    )
    if found.unready or found.runnable or found.running:
        complain("Unsettled work is now in both stores. Run workers on only one.", "warning")


def adopt(url: Url, values: Values = None, json: Json = False) -> None:
    """Make a restored, moved or migrated database the one that deletes from the bucket."""
    with options.changing(url, values) as store, progress("Encrypting", if_any=True) as advance:
        store.adopt(progress=advance)
    if json:
        emit({"values": values})
    elif values:
        say(f"{store.name} is now the original. No other copy will delete from {values}.")
    else:
        say(f"{store.name} has no bucket, so there is nothing to adopt.")


def rebuild(url: Url, values: Values = None, json: Json = False) -> None:
    """Make every view anew from the log. Writers wait until it is done."""
    with options.changing(url, values) as store, progress("Rebuilding") as advance:
        store.audit.rebuild(progress=advance)
        events = store.stats().events
    if json:
        emit({"events": events})
    else:
        say(f"Rebuilt every view from {counted(events, 'event')}.")


def migrate(url: Url, values: Values = None, json: Json = False) -> None:
    """Bring a store to the present format. Stop the processes of the old release first."""
    with options.changing(url, values) as store:
        found = store.stats()
    if json:
        emit({"events": found.events, "file_bytes": found.file_bytes})
    else:
        say(f"{store.name} has the present format: {counted(found.events, 'event')}.")


def rekey(
    url: Url,
    remove: Annotated[bool, typer.Option("--remove", help="Leave the store with no key.")] = False,
    values: Values = None,
    json: Json = False,
) -> None:
    """Change the store's key from EBBSTORE_KEY, if it has one, to EBBSTORE_NEW_KEY."""
    if bool(new := options.key("EBBSTORE_NEW_KEY")) == remove:
        raise typer.BadParameter("Give either EBBSTORE_NEW_KEY in the environment, or --remove.")
    with options.changing(url, values) as store, progress("Rekeying") as advance:
        store.rekey(new, progress=advance)
    if json:
        emit({"encrypted": not remove})
    else:
        say(f"{store.name} now opens {'without a key' if remove else 'with the new key alone'}.")
