"""One adapter for both call styles."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from functools import partial, wraps
from typing import Any, TypeAlias, TypeVar

from ebbstore.api.bridge import finish
from ebbstore.api.store import AsyncStore, Store
from ebbstore.domain.checks import flag as check_flag
from ebbstore.domain.checks import wrong_type
from ebbstore.domain.errors import InvalidInput

T = TypeVar("T")
Operation: TypeAlias = Coroutine[Any, Any, T]


class Bridge:
    """Lets an adapter be written once, as coroutines on `store`, for both call styles.

    It takes a Store only with `allow_blocking`. Those coroutines then block, and never suspend.
    """

    def __init__(self, store: Store | AsyncStore, *, allow_blocking: bool = False) -> None:
        check_flag(allow_blocking, "allow_blocking")
        if not isinstance(store, Store | AsyncStore if allow_blocking else AsyncStore):
            wanted = "a Store or an AsyncStore" if allow_blocking else "an AsyncStore"
            raise wrong_type("store", wanted, store)
        self._blocks = isinstance(store, Store)
        self.store: AsyncStore = store._inner if isinstance(store, Store) else store
        self._given = store

    @property
    def suspending(self) -> AsyncStore:
        """The store for an event loop. For a Store that is a twin, which never blocks."""
        return self._given._for_a_loop() if isinstance(self._given, Store) else self._given

    @staticmethod
    def methods(method: Callable[..., Operation[Any]]) -> tuple[Any, Any]:
        """The blocking and the async form of a method, for a class whose objects have `bridge`."""

        def blocking(self: Any, /, *args: Any, **options: Any) -> Any:
            return self.bridge.run_blocking(partial(method, self, *args, **options))

        async def awaited(self: Any, /, *args: Any, **options: Any) -> Any:
            return await self.bridge.run(partial(method, self, *args, **options))

        return wraps(method)(blocking), wraps(method)(awaited)

    async def run(self, start: Callable[[], Operation[T]]) -> T:
        """Run an operation without stopping the event loop."""
        return await (asyncio.to_thread(self.run_blocking, start) if self._blocks else start())

    def run_blocking(self, start: Callable[[], Operation[T]]) -> T:
        """Run an operation in this thread."""
        if self._blocks:
            return finish(start())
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

    async def wait(self, future: Future[T]) -> T:
        """Wait for another thread or task."""
        return future.result() if self._blocks else await asyncio.wrap_future(future)

    async def outside_batch(self, write: Operation[T]) -> T:
        """Commit apart from the caller's batch, where the adapter's next read would miss it."""
        if self._blocks:
            return Context().run(finish, write)
        return await asyncio.create_task(write, context=Context())

    async def to_the_end(self, write: Operation[T]) -> T:
        """As `outside_batch`, but a cancellation takes effect only once the outcome is final."""
        return await self.finishing(self.outside_batch(write))

    async def finishing(self, work: Operation[T]) -> T:
        """A cancellation takes effect only after this work."""
        return await self.store._runtime.to_the_end(work)
