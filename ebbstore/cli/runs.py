"""submissions, signal, retry and abort."""

import json as jsonlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any

import typer

from ebbstore import Store, Submission, SubmissionState, ValueExpired
from ebbstore.cli import options
from ebbstore.cli.options import Json, Url, Values
from ebbstore.cli.terminal import complain, emit, note, say, say_block
from ebbstore.report import lookups, wording

Id = Annotated[str, typer.Argument(metavar="ID", help="Its id, as `submissions` prints it.")]
_INDENT = " " * 4
_STYLES = {"completed": "green", "failed": "red", "aborted": "red", "waiting": "yellow"}


def submissions(
    url: Url,
    state: Annotated[SubmissionState | None, typer.Option(help="Only those in this state.")] = None,
    conversation: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only those of this conversation.")
    ] = None,
    queue: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only those of this queue.")
    ] = None,
    tracebacks: Annotated[
        bool, typer.Option("--tracebacks", help="Print each failure's traceback.")
    ] = False,
    values: Values = None,
    json: Json = False,
) -> None:
    """List the submissions, oldest first, with their errors and what they wait for."""
    with options.reading(url, values) as store:
        if conversation is not None:
            lookups.existing(store, conversation)
        page = partial(store.submissions.list, state=state, conversation=conversation, queue=queue)
        count, now = 0, datetime.now(UTC)
        for count, found in enumerate(_all(page), 1):
            trace = _traceback(store, found) if tracebacks else None
            if json:
                emit(found, **({"traceback_text": trace} if tracebacks else {}))
                continue
            if count == 1:
                say((f"{'ID':34}ADMITTED (UTC)    STATE      ATTEMPTS  CONVERSATION", "dim"))
            _print(found, now)
            if trace:
                say_block(_INDENT, trace.rstrip("\n"))
            elif found.traceback:
                say(
                    (
                        f"{_INDENT}traceback: {'expired' if tracebacks else found.traceback.id}",
                        "dim",
                    )
                )
    if not count and not json:
        note("No submissions.")


def _all(page: Callable[..., list[Submission]]) -> Iterator[Submission]:
    last = None
    while found := page(after=last):
        yield from found
        last = found[-1]


def _traceback(store: Store, found: Submission) -> str | None:
    try:
        return str(store.values.read(found.traceback)) if found.traceback else None
    except ValueExpired:
        return None


def _print(found: Submission, now: datetime) -> None:
    say(
        (f"{found.id}  {wording.minute(found.at)}  ", "dim"),
        (f"{found.state:9}", _STYLES.get(found.state, "cyan")),
        f"  {f'{found.attempts} of {found.max_attempts}':>8}  ",
        (found.conversation, "bold"),
    )
    for fact in lookups.run_facts(found, now):
        say(_INDENT, fact)
    if found.error:
        say(_INDENT, (wording.excerpt(found.error, 400), "red"))


def signal(
    url: Url,
    id: Id,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name given to `wait_for`.")],
    value: Annotated[str, typer.Argument(metavar="VALUE", help="What `wait_for` returns.")],
    parse: Annotated[bool, typer.Option("--parse", help="Read VALUE as JSON, not text.")] = False,
    values: Values = None,
    json: Json = False,
) -> None:
    """Give a submission the answer that it waits for. The first value for a name wins.

    A signal of any name is kept, with a warning if the submission waits only
    for others. No handler runs here: a worker takes the submission up.
    """
    # As text, "false" would be true to a handler, and "true" no approval to `run_turn`.
    if not parse and (word := value.strip().lower()) in ("true", "false", "null"):
        raise typer.BadParameter(
            f"Give `--parse {word}` for JSON, or `--parse '\"{word}\"'` for text."
        )
    given = _parsed(value) if parse else value
    with options.changing(url, values) as store:
        before = _run_of(store, id)
        store.submissions.signal(id, name, given)
        found = store.submissions.get(id)
    if json:
        emit(found)
    else:
        say("Submission ", (id, "bold"), f" has the signal {name!r}, and is {found.state}.")
    # The store keeps a signal of any name, so a mistyped one would look like a success.
    awaited = [wait.name for wait in before.waits if wait.kind == "signal"]
    if awaited and name not in awaited:
        complain(f"It waits for {' and '.join(map(repr, awaited))}, not {name!r}.", "warning")


def _parsed(value: str) -> Any:
    try:
        return jsonlib.loads(value)
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"With --parse, VALUE must be JSON: {error}.") from None


def _run_of(store: Store, id: str) -> Submission:
    """A joined submission shares its host's run."""
    found = store.submissions.get(id)
    return store.submissions.get(found.joined_to) if found.joined_to else found


def retry(url: Url, id: Id, values: Values = None, json: Json = False) -> None:
    """Give a failed or aborted submission a successor, which keeps its finished steps."""
    with options.changing(url, values) as store:
        found = store.submissions.retry(id)
    if json:
        emit(found)
    else:
        say("Its successor ", (found.id, "bold"), f" is {found.state}.")


def abort(url: Url, id: Id, values: Values = None, json: Json = False) -> None:
    """Abort a submission and its children. One that is running is asked to stop."""
    with options.changing(url, values) as store:
        before = store.submissions.get(id)
        store.submissions.abort(id)
        found = store.submissions.get(id)
    if json:
        emit(found)
    elif before.state.settled:
        say("Submission ", (id, "bold"), f" had already settled, as {found.state}.")
    else:
        asked = "" if found.state.settled else ", and its attempt was asked to stop"
        say("Submission ", (id, "bold"), f" is {found.state}{asked}.")
