"""Finds tool results inside objects of the host's classes, such as a state given to `Send`.

It works on the default serde's bytes. So none of the host's code runs on a hollow object, and the
serde gets back the bytes that it made.
"""

from collections.abc import Callable
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde import jsonplus

from ebbstore.integrations.core.tool_results import BULK
from ebbstore.integrations.langgraph import shapes

_HOLD_MSGPACK = {
    jsonplus.EXT_CONSTRUCTOR_SINGLE_ARG,
    jsonplus.EXT_CONSTRUCTOR_POS_ARGS,
    jsonplus.EXT_CONSTRUCTOR_KW_ARGS,
    jsonplus.EXT_PYDANTIC_V1,
    jsonplus.EXT_PYDANTIC_V2,
    jsonplus.EXT_DELTA_SNAPSHOT,
}


def take_results(data: bytes, marker: str) -> tuple[bytes, list[dict[str, Any]]]:
    """The bytes with a marker for each result's content, and those results as messages."""
    results: list[dict[str, Any]] = []

    def take(fields: dict[str, Any]) -> None:
        result = {name: fields.get(name) for name in ("content", "id", "name", "tool_call_id")}
        is_result = "tool" in (fields.get("type"), fields.get("role"))
        if is_result and type(result["content"]) in (str, list) and shapes.is_json(result):
            fields["content"] = f"{marker}r{len(results)}"
            for name in shapes.SIDE_FIELDS:
                if len(side := _pack(fields.get(name))) > BULK:
                    result[name], fields[name] = side, None
            results.append({**result, "role": "tool"})

    if b"tool_call_id" not in data:
        return data, []
    try:
        return _rewrite(data, take), results
    except (ormsgpack.MsgpackDecodeError, ormsgpack.MsgpackEncodeError):
        return data, []  # such as a dict whose keys are objects


def put_results(data: bytes, marker: str, results: list[dict[str, Any]]) -> bytes:
    marked = {f"{marker}r{index}": each for index, each in enumerate(results)}

    def put(fields: dict[str, Any]) -> None:
        if type(fields["content"]) is str and (result := marked.get(fields["content"])):
            fields["content"] = result["content"]
            for name in shapes.SIDE_FIELDS.keys() & result.keys():
                side = result[name]  # packed, unless it has expired
                fields[name] = _unpack(side, ormsgpack.Ext) if type(side) is bytes else side

    return _rewrite(data, put)


def _rewrite(data: bytes, change: Callable[[dict[str, Any]], None]) -> bytes:
    def ext(code: int, inner: bytes) -> ormsgpack.Ext:
        return ormsgpack.Ext(code, _rewrite(inner, change) if code in _HOLD_MSGPACK else inner)

    def walk(part: Any) -> Any:
        if type(part) is dict and "content" in part and "tool_call_id" in part:
            change(part)
        return shapes.mapped(part, walk)

    return _pack(walk(_unpack(data, ext)))


def _pack(value: object) -> bytes:
    return ormsgpack.packb(value, option=ormsgpack.OPT_NON_STR_KEYS)


def _unpack(data: bytes, ext: Callable[[int, bytes], ormsgpack.Ext]) -> Any:
    return ormsgpack.unpackb(data, ext_hook=ext, option=ormsgpack.OPT_NON_STR_KEYS)
