"""Finds the messages in a graph's values, and tells whether one was seen before."""

import copy
import io
import marshal
import pickle
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.tool import tool_call
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command, Interrupt, Overwrite, Send

from ebbstore.toolkit import clean_name
from ebbstore.toolkit.questions import REMOVED

Key = tuple[tuple[object, str, bytes], str | None]
"""A message's class, text and other fields, and then its id."""

ChunkKey = tuple[tuple[type, ...], tuple[str, ...], bytes]
"""Several messages' classes, texts and other fields."""

DEPTH = 12  # messages that lie deeper in a value are stored as part of it
SIDE_FIELDS = {"artifact": False, "additional_kwargs": True, "response_metadata": True}
"""Where a result may have bulk beside its content, and whether that must be a dict."""

_SPEAKERS = {"ai": AIMessage, "assistant": AIMessage, "system": SystemMessage}
_IMMUTABLE = {str, bytes, int, float, bool, type(None)}
_WRAPPERS = {Send: "arg", Overwrite: "value", Interrupt: "value", Command: "update"}


def is_message(value: object) -> bool:
    if type(value) is dict:
        return "content" in value and ("role" in value or "tool_call_id" in value)
    return BaseMessage in type(value).__mro__  # isinstance is slow on pydantic's classes


def fields_of(message: Any) -> dict[str, Any]:
    return message if isinstance(message, dict) else vars(message)


def comes_apart(message: object) -> bool:
    """Whether it can be stored without its content. A host's own class might then not load."""
    if not is_message(message) or type(fields_of(message)["content"]) not in (str, list):
        return False
    is_plain = type(message) is dict or type(message).__module__.startswith("langchain_core.")
    return is_plain or isinstance(message, ToolMessage)


def role_of(message: Any) -> tuple[str, bool]:
    """Its role, or its tool, and whether it is a tool's result."""
    fields = fields_of(message) if is_message(message) else {}
    role = clean_name(fields.get("role") or fields.get("type"), "item")
    if isinstance(message, ToolMessage) or role == "tool":
        return clean_name(fields.get("name"), "tool"), comes_apart(message)
    return role, False


def removed(id: str | None) -> Any:
    """Stands for a message that was retracted. Nothing is left of it, not even whose it was."""
    return HumanMessage(REMOVED, id=id)


def redacted(name: str, is_result: bool, id: str | None) -> Any:
    """Stands for a message of which only the role, or the tool, is left."""
    if is_result:
        return ToolMessage(REMOVED, name=name, tool_call_id="", id=id)
    return _SPEAKERS.get(name, HumanMessage)(REMOVED, id=id)


def mended(messages: list[Any], gaps: Container[int]) -> list[Any]:
    """Providers refuse a call with no result, and a result with no call. So a gap plays that part.

    A call is made anew from its result, with no arguments. `gaps` are indexes, which all stay.
    """
    found, unanswered, caller = messages.copy(), list[str](), None
    for index, message in enumerate(messages):
        call = _answered(message)
        if call in unanswered:
            unanswered.remove(call)
        elif unanswered and index in gaps:
            later = set(map(_answered, messages[index : index + len(unanswered)]))
            call = next((each for each in unanswered if each not in later), unanswered[0])
            unanswered.remove(call)
            found[index] = ToolMessage(REMOVED, tool_call_id=call, name=message.name, id=message.id)
        elif call is not None and caller is not None:
            if not call:  # it was redacted too
                message.tool_call_id = call = f"removed_{index}"
            made = tool_call(name=fields_of(message).get("name") or "tool", args={}, id=call)
            calls = [*getattr(found[caller], "tool_calls", ()), made]
            found[caller] = AIMessage(REMOVED, tool_calls=calls, id=found[caller].id)
        elif is_message(message):
            unanswered = [each["id"] for each in fields_of(message).get("tool_calls") or ()]
            caller = index if index in gaps else None
    return found


def _answered(message: Any) -> Any:
    return fields_of(message).get("tool_call_id") if is_message(message) else None


def side_field(message: Any, name: str) -> Any:
    """As the serde would meet it. That dumps a message's nested models and dataclasses to dicts."""
    value = fields_of(message).get(name)
    if type(message) is dict or type(value) in _IMMUTABLE or is_json(value):
        return value
    return message.model_dump(include={name})[name]


def anchor(message: Any) -> object:
    """An object in a result that its copies share, but an equal result from a new call does not.

    That is its first text or number, which no copy makes anew and every read does. The content
    comes last, since a small one is cached. None if it is no result, or has no such part.
    """

    def leaves(value: Any, depth: int) -> Iterator[object]:
        if type(value) in (dict, list, tuple):
            for part in value.copy().values() if type(value) is dict else value:
                yield from leaves(part, depth - 1) if depth else ()
        elif type(value) in (str, bytes, int, float):
            size = len(value) if isinstance(value, str | bytes) else abs(value) / 256
            if size > 1 or type(value) is float:  # Python has only one of each smaller object
                yield value

    if not role_of(message)[1]:
        return None
    fields = fields_of(message)
    return next(leaves([fields.get(name) for name in (*SIDE_FIELDS, "content")], DEPTH), None)


def is_json(value: object, depth: int = 50) -> bool:
    """Whether JSON gives it back with the same types."""
    if type(value) is dict and depth:
        return all(type(k) is str and is_json(v, depth - 1) for k, v in value.items())
    if type(value) is list and depth:
        return all(is_json(item, depth - 1) for item in value)
    return value is None or type(value) in (str, int, float, bool)


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a container with each of its parts changed. Anything else is given back."""
    kind = type(value)
    if kind is dict:
        # A node may add a key at any moment, in another thread. `copy` is one step.
        return {key: change(part) for key, part in value.copy().items()}
    if kind is list or kind is tuple:
        return kind([change(part) for part in value])
    if isinstance(value, tuple) and hasattr(kind, "_make"):  # such as DeltaChannel's snapshot
        return kind._make([change(part) for part in value])
    if name := _WRAPPERS.get(kind):
        value = copy.copy(value)
        object.__setattr__(value, name, change(getattr(value, name)))
    return value


def snapshot(value: Any, depth: int = DEPTH) -> Any:
    """A copy that no node can change. It shares only what is immutable or cannot be copied."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if depth and kind in (dict, list, tuple):
        return mapped(value, lambda part: snapshot(part, depth - 1))
    if depth and is_message(value):
        value = copy.copy(value)
        for fields in vars(value), value.__pydantic_extra__ or {}:
            fields.update(snapshot(fields, depth - 1))
        return value
    try:
        return copy.deepcopy(value)
    except Exception:  # copying runs the host's code, which may raise anything
        return value


def copier(message: Any) -> tuple[Callable[[], Any], int] | None:
    """Makes copies that share only the text, far faster than a serde. Also, about its bytes."""
    kind = type(message)
    if not (comes_apart(message) and kind.__module__.startswith("langchain_core.")):
        return None
    state, fields = message.__getstate__(), vars(message)
    text = fields["content"] if type(fields["content"]) is str else None
    state["__dict__"] = fields if text is None else {**fields, "content": ""}
    if not is_json({**state, "__pydantic_fields_set__": None}):
        return None
    frozen = marshal.dumps(state)

    def make() -> Any:
        new, state = object.__new__(kind), marshal.loads(frozen)
        if text is not None:
            state["__dict__"]["content"] = text
        for name, value in state.items():
            object.__setattr__(new, name, value)
        return new

    return make, len(frozen)


class Fingerprints:
    """Equal fingerprints mean equal values of equal types.

    Ids, identity and == all miss edits, and an encrypting serde never gives the same bytes twice.
    No pickle is ever stored, and only one that was just made here is loaded.
    """

    def __init__(self, serde: SerializerProtocol) -> None:
        self._serde, self._buffer = serde, io.BytesIO()
        self._pickler = pickle.Pickler(self._buffer, pickle.HIGHEST_PROTOCOL)
        self._pickler.fast = True  # no memo, so the bytes do not depend on what is shared

    def of(self, value: object) -> bytes:
        self._buffer.seek(0)
        self._buffer.truncate()
        try:
            self._pickler.dump(value)
        except Exception:  # pickling runs the host's code, which may raise anything
            kind, data = self._serde.dumps_typed(value)
            return f"{kind}\0".encode() + data
        return self._buffer.getvalue()

    def of_dump(self, kind: str, data: bytes) -> bytes | None:
        """A digest of what the serde made, and not of a value that may have changed since."""
        if type(self._serde) is not JsonPlusSerializer:
            try:
                kind, data = "", self.of(self._serde.loads_typed((kind, data)))
            except Exception:  # only a read has to fail for that
                return None
        return sha256(data).digest() + kind.encode()

    def of_messages(self, messages: list[Any]) -> ChunkKey | None:
        """None unless all are LangChain's messages."""
        kinds = tuple(map(type, messages))
        if not all(BaseMessage in kind.__mro__ for kind in set(kinds)):
            return None
        fields = [message.__dict__.copy() for message in messages]
        texts = tuple([f.pop("content") if type(f["content"]) is str else "" for f in fields])
        extras = [(m.__pydantic_extra__, m.__pydantic_private__) for m in messages]
        return kinds, texts, self.of((fields, extras))

    def keys_in(self, chunk: ChunkKey) -> list[Key]:
        """The keys that its messages had when it was made. Empty if they cannot be told."""
        kinds, texts, pickled = chunk
        if pickled.startswith(pickle.PROTO):
            with suppress(Exception):  # the host's code again
                return list(map(self._key, kinds, texts, *pickle.loads(pickled)))
        return []

    def key(self, message: Any) -> Key:
        """Text is kept as it is: Python hashes a str once, and compares it first by identity."""
        kind = type(message)
        if kind is not dict and BaseMessage not in kind.__mro__:
            return (None, "", self.of(message)), None
        fields = (message if kind is dict else message.__dict__).copy()
        has_text = type(fields.get("content")) is str
        text = fields.pop("content") if has_text else ""
        if kind is dict:
            return (kind, text, self.of((fields, has_text))), None
        extra = message.__pydantic_extra__, message.__pydantic_private__
        return self._key(kind, text, fields, extra)

    def _key(self, kind: type, text: str, fields: dict[str, Any], extra: object) -> Key:
        id = fields.pop("id") if fields["id"] is None or type(fields["id"]) is str else None
        return (kind, text, self.of((fields, extra))), id
