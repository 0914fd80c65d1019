"""Turns the SQL that both databases share into PostgreSQL's, for one schema."""

import re
from functools import lru_cache
from itertools import count

from ebbstore.infrastructure.database.schema import MIGRATIONS
from ebbstore.projections import VIEWS
from ebbstore.projections.view import Params

_TYPES = {"INTEGER": "BIGINT", "BLOB": "BYTEA", "TEXT": 'TEXT COLLATE "C"', "WITHOUT ROWID": ""}
OWN_TABLES = "|".join(
    [
        *("format", "commits", "place"),
        *re.findall(r"(?:CREATE TABLE|RENAME TO) (\w+)", "".join(MIGRATIONS)),
        *(table for view in VIEWS for table in view.tables),
    ]
)
_LIST = re.compile(r"(?<! NOT) IN \(\?(,\?)*\)")
_TABLE_NAME = re.compile(
    rf"\b(FROM|JOIN|INTO|UPDATE|TABLE|VIEW|EXISTS|LOCK|CLUSTER|ON)\s+(?=(?:{OWN_TABLES})(?![\w.]))"
)


def label(schema: str) -> str:
    """Leads every statement, so that pg_stat_activity tells this store's sessions from others."""
    return f"/* ebbstore {schema} */ "


@lru_cache(maxsize=4096)
def translate(statement: str, schema: str) -> bytes:
    numbers = count(1)
    numbered = re.sub(r"\?", lambda _: f"${next(numbers)}", statement)
    return (label(schema) + _TABLE_NAME.sub(rf'\1 "{schema}".', numbered)).encode()


def with_arrays(statement: str, params: Params) -> tuple[str, Params]:
    """Make each IN list one array, so that a statement is planned once for all of its lengths."""
    statement, lists = _lists(statement) if "IN (?" in statement else (statement, [])
    if lists:
        params = list(params)
        for span in reversed(lists):
            params[span] = ["{" + ",".join(map(_element, params[span])) + "}"]
    return statement, params


@lru_cache(maxsize=4096)
def _lists(statement: str) -> tuple[str, list[slice]]:
    spans = [
        slice(statement.count("?", 0, found.start()), statement.count("?", 0, found.end()))
        for found in _LIST.finditer(statement)
    ]
    return _LIST.sub(" = ANY(?)", statement), spans


def _element(value: object) -> str:
    if type(value) is int or value is None:
        return "NULL" if value is None else str(value)
    text = f"\\x{value.hex()}" if isinstance(value, bytes) else str(value)
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def definitions(script: str) -> list[str]:
    """The statements of a DDL script that is written in SQLite's dialect."""
    script = re.sub("|".join(_TYPES), lambda m: _TYPES[m[0]], re.sub(r"--.*", "", script))
    return list(filter(str.strip, script.split(";")))
