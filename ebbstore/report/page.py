"""The report: one page of HTML, of bounded size, that loads nothing and runs no script."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import Any, TypeVar

from ebbstore import EbbstoreError, Progress, Store, StoreCorrupt, Verification
from ebbstore.report import backlog, figures, history, lookups, wording

T = TypeVar("T")

SIGNATURE = b"<!doctype html><!-- ebbstore report -->"
"""How each report starts."""
_ENTRIES = 200
_CONVERSATIONS = 20
_SUBMISSIONS = 10
_WORDING = (
    "block",
    "counted",
    "cut",
    "due",
    "excerpt",
    "line",
    "minute",
    "second",
    "size",
    "span",
    "held",
    "limits",
    "used",
)


class Sections:
    """A damaged store is when a report is needed most, so one part must not fail the rest."""

    def __init__(self, tolerated: type[Exception] | tuple[()]) -> None:
        self._tolerated = tolerated
        self.unreadable: dict[str, str] = {}

    def read(self, name: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except self._tolerated as error:
            self.unreadable[name] = explain(error)
            return None


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, EbbstoreError) else repr(error)


def name_of(store: Store) -> str:
    return store.name.rpartition("/")[2]


def recent(store: Store, limit: int, **chosen: Any) -> list[history.Listed]:
    found = store.conversations.list(order="recent", limit=limit, **chosen)
    return [history.listed(store, each) for each in found]


def summary(
    store: Store,
    now: datetime,
    sections: Sections,
    measure: Callable[[], figures.Figures],
    submissions: int,
) -> dict[str, object]:
    """What summary.html shows."""
    stats = sections.read("totals", store.stats)
    counts = (stats and sections.read("queue", lambda: backlog.counts(store, stats, now))) or {}
    sample = partial(backlog.sample, store, backlog.totals(counts), now, submissions)
    parts = {"figures": sections.read("charts", measure), "lines": sections.read("queue", sample)}
    return {"stats": stats, "counts": counts, **parts}


def render(
    store: Store,
    now: datetime,
    conversation: str | None,
    before: int | None,
    seal: str | None,
    progress: Progress,
) -> tuple[str, Verification]:
    if conversation is not None:
        with suppress(StoreCorrupt):
            lookups.existing(store, conversation)  # a typing mistake fails before the long part
    verification = store.audit.verify(seal, progress=progress)
    sections = Sections(() if verification.ok else Exception)  # tampered rows can hold anything
    measure = partial(figures.measure, store, 0, verification.events, now, progress)
    parts = summary(store, now, sections, measure, _SUBMISSIONS)
    if conversation is None:
        parts["listed"] = sections.read("conversations", partial(recent, store, _CONVERSATIONS))
    else:
        timeline = partial(history.read, store, conversation, now, _ENTRIES, before)
        parts["history"] = sections.read("timeline", timeline)
        parts["retracted"] = sections.read("log", partial(history.retracted, store, conversation))
    html = renderer("ebbstore.report", None)(
        "page.html",
        name=name_of(store),
        now=now,
        seal=seal,
        verification=verification,
        unreadable=sections.unreadable,
        **parts,
    )
    return SIGNATURE.decode() + html, verification


@cache
def renderer(package: str, url: Callable[..., str] | None) -> Callable[..., str]:
    """A package's templates and the report's. They have links only if there is a `url`."""
    import jinja2  # here, so that the other commands start without it

    loaders = [jinja2.PackageLoader(name, "") for name in (package, "ebbstore.report")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name in _WORDING:
        environment.filters[name] = getattr(wording, name)
    environment.filters["label"] = lookups.label
    environment.filters["totals"] = backlog.totals
    environment.filters["state"] = backlog.state_of
    environment.filters["commas"] = "{:,}".format
    environment.filters["json"] = partial(json.dumps, ensure_ascii=False)
    environment.globals["url"] = url
    return lambda template, **parts: environment.get_template(template).render(parts)
