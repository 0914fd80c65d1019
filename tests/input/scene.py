"""Finds the public methods by inspection, and makes a good call of each."""

import inspect
import itertools
import reprlib
from collections.abc import Iterator
from functools import cached_property

from eventsourcing.popo import POPOTrackingRecorder
from eventsourcing.projection import Projection

from ebbstore import Limits, Retention, Retry, Store, Suspended, Worker
from tests.input.arguments import BY_METHOD, BY_PARAMETER, IDS

SECTIONS = ["values", "outputs", "messages", "conversations", "submissions", "streams", "audit"]
SECTIONS += ["queues", "schedules"]
OWNERS = [*SECTIONS, "store", "attempt", "writer", "run", "classes"]
numbers = itertools.count()


class Idle(Projection):
    def process_event(self, domain_event, tracking):
        self.view.insert_tracking(tracking)


class Scene:
    """A conversation of its own, with what a call needs to succeed."""

    def __init__(self, store, url, folder):
        self.store, self.url = store, url
        self.name = f"chat {next(numbers)}"
        self.path = folder / f"{self.name}.db"
        self.opened = []

    def __getattr__(self, section):
        return getattr(self.store, section)

    @cached_property
    def attempt(self):
        while stray := self.store.submissions.claim("sweeper"):
            stray.complete()
        self.store.submissions.admit(self.name, "go")
        return self.store.submissions.claim("worker")

    @cached_property
    def writer(self):
        return self.store.streams.start(self.name)

    @cached_property
    def run(self):
        self.opened.append(run := self.store.project(Idle(POPOTrackingRecorder())))
        return run

    def methods(self, owner):
        if owner == "classes":
            return {kind.__name__: kind for kind in (Store, Retention, Retry, Limits, Worker)}
        found = inspect.getmembers(getattr(self, owner), inspect.ismethod)
        return {f"{owner}.{name}": method for name, method in found if name[0] != "_"}

    def good(self, owner, parameter, kind):
        """The arguments that must name something are made as they are needed."""
        if self.calling == "conversations.take" and parameter == "conversation":
            return self.name
        if parameter in ("conversation", "source"):
            return self.store.messages.append(self.name, "user", "hi").conversation
        if parameter in ("id", "ids") and kind is not IDS:
            return self._id(owner)
        made = {
            "submission_id": lambda: self._settled(self.store.submissions.admit("other", "go").id),
            "path": lambda: self.path,
            "projection": lambda: Idle(POPOTrackingRecorder()),
            "ref": lambda: self.store.messages.append(self.name, "user", b"x").ref,
            "store": lambda: self.store,
            "target": lambda: f"fork {next(numbers)}",
            "to": lambda: self.store.submissions.admit(self.name, "go").id,
            "url": lambda: self.path if self.calling == "store.copy" else self.url,
        }
        return made[parameter]() if parameter in made else kind.good

    def _settled(self, id):
        self.store.submissions.abort(id)
        return id

    def _id(self, owner):
        if owner == "submissions":
            id = self.store.submissions.admit(self.name, "go").id
            return id if self.calling == "submissions.signal" else self._settled(id)
        if owner == "streams":
            return self.writer.complete().id
        if owner == "outputs":
            return self.store.outputs.record(self.name, "x", tool="read").id
        return self.store.messages.append(self.name, "user", "hi").id

    def caller(self, owner, name):
        """Gives `call(**changes)`, which is a good call but for the changes."""
        method, self.calling = self.methods(owner)[name], name
        good = {each: self.good(owner, each, kind) for each, kind in kinds(name, method).items()}

        def call(**changes):
            arguments = good | changes
            if "ids" in arguments:
                return method(*arguments.values())
            result = method(**arguments)
            if isinstance(result, Store) or name in ("store.project", "store.subscribe"):
                self.opened.append(result)
            elif isinstance(result, Iterator) and name not in (
                "audit.follow",
                "conversations.follow",
            ):
                list(result)
            return result

        return call

    def close(self):
        for each in self.opened:
            each.close() if isinstance(each, Store) else each.stop()


def kinds(name, method):
    table = BY_PARAMETER | BY_METHOD.get(name, {})
    return {parameter: table[parameter] for parameter in inspect.signature(method).parameters}


def outcome(call, /, **arguments):
    try:
        call(**arguments)
    except Suspended:
        pass
    except Exception as error:
        return error
    return None


def describe(name, parameter, value, error):
    shown = type(value).__name__ if isinstance(value, dict | int) else reprlib.repr(value)
    return f"{name}({parameter}={shown}) gave {error!r:.150}"
