"""The `ebbstore` command."""

import logging
import os
import sys
from collections.abc import Sequence

import typer

from ebbstore import EbbstoreError
from ebbstore.cli import (
    auditing,
    erasing,
    exporting,
    reading,
    runs,
    searching,
    terminal,
    tour,
    working,
    writing,
)

app = typer.Typer(
    help="Look into, audit and maintain an ebbstore. Start with: ebbstore demo",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _panel, _commands in {
    "Try it": (tour.demo, writing.import_),
    "Read": (
        reading.ls,
        reading.show,
        reading.cat,
        searching.grep,
        exporting.export,
        reading.stats,
        reading.usage,
        reading.ui,
    ),
    "Work": (
        working.worker,
        runs.submissions,
        runs.signal,
        runs.retry,
        runs.abort,
        working.queues,
        working.schedules,
    ),
    "Audit": (auditing.log, auditing.verify, auditing.report),
    "Maintain": (
        writing.tick,
        erasing.erase,
        erasing.redact,
        erasing.retain,
        writing.backup,
        writing.copy,
        writing.adopt,
        writing.rebuild,
        writing.migrate,
        writing.rekey,
        erasing.compact,
    ),
}.items():
    for _command in _commands:
        app.command(_command.__name__.rstrip("_"), rich_help_panel=_panel)(_command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. Returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    terminal.tolerate_encoding()
    warnings = terminal.Warnings()
    logging.root.addHandler(warnings)
    try:
        try:
            return app(arguments or ["--help"], "ebbstore", standalone_mode=False) or 0
        finally:
            logging.root.removeHandler(warnings)
            _flush()
    except BrokenPipeError:
        pass  # the reader has seen enough
    except typer.TyperException as error:
        terminal.complain(f"{error.format_message()} See `ebbstore --help`.")
        return 2
    except (EbbstoreError, OSError) as error:
        terminal.complain(error)
    return 1


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Or else the interpreter tries again as it exits, and prints a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
