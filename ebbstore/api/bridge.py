"""Gives a coroutine's operation its blocking form, with the same signature and docstring."""

from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import AbstractAsyncContextManager
from functools import wraps
from types import TracebackType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from ebbstore.application.engine import Engine
from ebbstore.application.runtime import Feed, Runtime
from ebbstore.infrastructure.threads.signal import finish as finish

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A")
C = TypeVar("C", bound=AbstractAsyncContextManager[Any])


class Section:
    """A group of operations, such as `store.outputs`."""

    def __init__(self, runtime: Runtime, engine: Engine) -> None:
        self._runtime, self._engine = runtime, engine


class Blocking(Generic[A]):
    def __init__(self, inner: A) -> None:
        self._inner = inner


class BlockingContext(Blocking[C]):
    def __enter__(self) -> Self:
        finish(self._inner.__aenter__())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        finish(self._inner.__aexit__(kind, error, traceback))


def blocking(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking[A], P], T]:
    @wraps(method)
    def run(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._inner, *args, **kwargs))

    return run


def drain(feed: Feed[T]) -> Iterator[T]:
    while (page := finish(feed.next_page())) is not None:
        yield from page


def blocking_feed(
    method: Callable[Concatenate[A, P], Feed[T]],
) -> Callable[Concatenate[Blocking[A], P], Iterator[T]]:
    @wraps(method)
    def run(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return drain(method(self._inner, *args, **kwargs))

    return run


class Opening(Coroutine[Any, Any, C]):
    """A coroutine that gives a context manager, and can stand for it: await it, or `async with`."""

    def __init__(self, operation: Coroutine[Any, Any, C]) -> None:
        self._operation = operation

    def __await__(self) -> Generator[Any, None, C]:
        return self._operation.__await__()

    def send(self, value: Any) -> Any:
        return self._operation.send(value)

    def throw(self, *args: Any) -> Any:
        return self._operation.throw(*args)

    def close(self) -> None:
        self._operation.close()

    async def __aenter__(self) -> C:
        self._opened = await self._operation
        await self._opened.__aenter__()
        return self._opened

    async def __aexit__(self, *exception: Any) -> None:
        await self._opened.__aexit__(*exception)
