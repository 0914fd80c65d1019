"""worker, queues and schedules."""

import asyncio
import inspect
import logging
import os
import pkgutil
import signal
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from ebbstore import AsyncStore, Worker
from ebbstore.cli import options, terminal
from ebbstore.cli.options import Json, Url, Values
from ebbstore.report import wording

logger = logging.getLogger("ebbstore")
_STOPS = signal.SIGTERM, signal.SIGINT


def worker(
    target: Annotated[
        str, typer.Argument(metavar="MODULE:NAME", help="A Worker, or a function that makes one.")
    ],
) -> None:
    """Run a worker, and log what it does.

    At SIGTERM or Ctrl-C it claims no more, and ends when its handlers have. A second one ends it
    at once.
    """
    # The module may set up logging of its own, and the command's handler would prevent that.
    logging.root.handlers = [h for h in logging.root.handlers if type(h) is not terminal.Warnings]
    found = _load(target)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(logging.INFO)

    def stop(*_: object) -> None:
        for each in _STOPS:
            signal.signal(each, signal.SIG_DFL)
        found.stop()

    for each in _STOPS:
        signal.signal(each, stop)
    logger.info("Working on %s in %s", ", ".join(map(repr, found.queues)), found.store.name)
    if isinstance(found.store, AsyncStore):
        asyncio.run(_serve(found))
    else:
        with found.store:
            found.run()
    logger.info("Stopped")


async def _serve(found: Worker[AsyncStore]) -> None:
    async with found.store:
        await found.run()


def _load(target: str) -> Worker[Any]:
    sys.path.insert(0, os.getcwd())
    module, _, name = target.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise typer.BadParameter("Give it as module:name, such as app:worker.")
    found: Any = None
    try:
        imported = pkgutil.resolve_name(f"{module}:")
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module's own import has failed, and its author needs the traceback
        raise typer.BadParameter(f"There is no module {module!r}.") from None
    with suppress(AttributeError):
        found = pkgutil.resolve_name(f"{imported.__name__}:{name}")
    found = found() if _takes_nothing(found) else found
    if not isinstance(found, Worker):
        raise typer.BadParameter(f"{target} is not a Worker, or a function that makes one.")
    return found


def _takes_nothing(function: Any) -> bool:
    with suppress(TypeError, ValueError):  # it is no function, or one such as the handler
        inspect.signature(function).bind()
        return not inspect.iscoroutinefunction(function)
    return False


def queues(url: Url, values: Values = None, json: Json = False) -> None:
    """List the queues that have limits, and say which limit holds work back."""
    with options.reading(url, values) as store:
        found, held = store.queues.list(), {q.name: q.held_by for q in store.stats().queues}
    for queue in found:
        if json:
            terminal.emit(queue, held_by=held.get(queue.name))
        else:
            facts = filter(None, [wording.limits(queue), wording.held(held.get(queue.name))])
            terminal.say((queue.name, "bold"), f": {'; '.join(facts)}")
    if not found and not json:
        terminal.note("No queue has a limit.")


def schedules(url: Url, values: Values = None, json: Json = False) -> None:
    """List the schedules, and when each is next due."""
    with options.reading(url, values) as store:
        found, now = store.schedules.list(), datetime.now(UTC)
    for each in found:
        if json:
            terminal.emit(each)
        else:
            times = f": {each.cron} ({each.tz}), next {wording.due(each.due, now)}, to "
            terminal.say((each.name, "bold"), times, (each.conversation, "bold"))
    if not found and not json:
        terminal.note("No schedules.")
