"""Lets an adapter be written once, as coroutines, for an AsyncStore and for a Store."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from contextvars import Context
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from ebbstore import AsyncStore, InvalidInput, Store
from ebbstore.toolkit import wrong_type

T = TypeVar("T")
Operation = Coroutine[Any, Any, T]


class Access:
    def __init__(self, store: AsyncStore) -> None:
        if not isinstance(store, AsyncStore):
            raise wrong_type("store", "an AsyncStore", store)
        self.store = store

    async def wait(self, future: Future[None]) -> None:
        await asyncio.wrap_future(future)

    async def outside_batch(self, write: Operation[T]) -> T:
        """In the caller's batch, a write would be missed by the adapter's next read."""
        return await asyncio.create_task(write, context=Context())

    async def run(self, start: Callable[[], Operation[T]]) -> T:
        return await start()

    def run_blocking(self, start: Callable[[], Operation[T]]) -> T:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            raise InvalidInput(
                "On an AsyncStore, a blocking call would stop the event loop that it waits for. "
                "Use its async form, such as ainvoke or aget_state, or open a Store."
            )
        return asyncio.run(start())


class BlockingAccess(Access):
    """Its coroutines block the thread, and never suspend."""

    def __init__(self, store: Store) -> None:
        @asynccontextmanager
        async def batch() -> AsyncIterator[None]:
            with store.batch():
                yield

        sections = ("conversations", "messages", "outputs", "values")
        awaitable = SimpleNamespace(
            batch=batch,
            **{name: _Awaitable(getattr(store, name)) for name in sections},
        )
        self.store = cast(AsyncStore, awaitable)

    async def wait(self, future: Future[None]) -> None:
        future.result()

    async def outside_batch(self, write: Operation[T]) -> T:
        return Context().run(self.run_blocking, lambda: write)

    async def run(self, start: Callable[[], Operation[T]]) -> T:
        return await asyncio.to_thread(self.run_blocking, start)

    def run_blocking(self, start: Callable[[], Operation[T]]) -> T:
        try:
            start().send(None)
        except StopIteration as done:
            return cast(T, done.value)
        raise AssertionError("An operation on a Store suspended.")


class _Awaitable:
    def __init__(self, section: object) -> None:
        self._section = section

    def __getattr__(self, name: str) -> Callable[..., Operation[Any]]:
        async def call(*args: Any, **options: Any) -> Any:
            return getattr(self._section, name)(*args, **options)

        return call
