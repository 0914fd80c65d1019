"""The interface between the views and a database, and the shape of a view."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from ebbstore.domain.conversation_events import ConversationErased
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.domain.event import Event

T = TypeVar("T")
PER_QUERY = 1024
Row: TypeAlias = tuple[Any, ...]
Params: TypeAlias = Sequence[object]
Answer: TypeAlias = Callable[[], T]


class Deferred(Generic[T]):
    """A write that waits in memory, so that one statement serves all the events of a commit.

    They are written in the order of their definition, but with all inserts first.
    """

    _defined = count()
    IS_INSERT = False

    def __init__(self, write: "Callable[[Sql, dict[Any, T]], None]") -> None:
        self.write, self.rank = write, (not self.IS_INSERT, next(self._defined))


class Sql(Protocol):
    """An open transaction. Statements use `?`, and the SQL that SQLite and PostgreSQL share.

    `run` and `many` return nothing, so that a server may be sent them late, with the next read.
    """

    @property
    def salt(self) -> bytes:
        """The store's secret, with which a view hashes users' text."""

    def run(self, statement: str, params: Params = (), /) -> None: ...
    def many(self, statement: str, rows: Iterable[Params], /) -> None: ...
    def pending(self, write: "Deferred[T]", /) -> dict[Any, T]:
        """What `write` will be given, before the next statement or the commit. Add to it now."""

    def ask(self, query: str, params: Params = (), /) -> "Answer[list[Row]]":
        """Like `all`, but queries that are asked before any is answered share a round trip."""

    def one(self, query: str, params: Params = (), /) -> Row | None: ...
    def all(self, query: str, params: Params = (), /) -> list[Row]: ...
    def map(self, convert: Callable[[Row], T], query: str, params: Params, /) -> list[T]:
        """Like `all`, but each row is converted and dropped in turn, so its memory is reused."""

    def has_table(self, table: str, /) -> bool: ...
    def define(self, script: str, /) -> None:
        """Run DDL that is written in SQLite's dialect."""


class Query(NamedTuple):
    """Rows of a view that point at events. The log joins those in, in the same statement."""

    columns: str
    tables: str
    token: str  # the column that holds their conversation
    pointers: tuple[str, ...]  # the columns that hold the events' positions
    where: str
    params: Params


E = TypeVar("E", bound=Event)
Handler: TypeAlias = Callable[[Sql, int, E], None]


class View:
    def __init__(
        self,
        tables: dict[str, tuple[str, ...]],
        schema: str,
        compared: dict[str, str] | None = None,
    ) -> None:
        """`tables` gives each table's primary key, whose columns come first in the table.

        A table that remembers erased events cannot be rebuilt exactly. For such a one, `compared`
        has a query for the part that can.
        """
        self.tables, self.schema, self.compared = tables, schema, compared or {}
        self.handlers: list[tuple[type[Event], Handler[Any]]] = []

    def on(self, event_type: type[E]) -> Callable[[Handler[E]], Handler[E]]:
        def register(handler: Handler[E]) -> Handler[E]:
            self.handlers.append((event_type, handler))
            return handler

        return register

    def erases(self, table: str, rows: str = "token = ?") -> None:
        """An erasure deletes these rows of a table. The parameter is its conversation's token."""
        statement = f"DELETE FROM {table} WHERE {rows}"
        self.on(ConversationErased)(lambda sql, _, event: sql.run(statement, (event.token,)))


def scalar(sql: Sql, query: str, params: Params = ()) -> Any:
    row = sql.one(query, params)
    return None if row is None else row[0]


def marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))


def numbers(rows: int, width: int = 1) -> str:
    """A table `w` of parameters that are whole numbers, with the columns column1 and so on."""
    row = f"({', '.join(['CAST(? AS BIGINT)'] * width)})"
    return f"(VALUES {','.join([row] * rows)}) w"


def slices(items: Sequence[T], size: int = PER_QUERY) -> Iterator[list[T]]:
    """In order, and at most `size` at a time, as one statement takes only so many values."""
    return (list(items[start : start + size]) for start in range(0, len(items), size))


def salted(sql: Sql, text: str) -> bytes:
    return hashlib.sha256(sql.salt + text.encode()).digest()


_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def micros(moment: datetime | None) -> int | None:
    return None if moment is None else (moment - _EPOCH) // _MICROSECOND


def moment(stored: int) -> datetime:
    try:
        return _EPOCH + _MICROSECOND * stored
    except (OverflowError, TypeError) as error:
        raise StoreCorrupt("A stored time is damaged. Run `ebbstore verify`.") from error


def optional_moment(stored: int | None) -> datetime | None:
    return None if stored is None else moment(stored)
