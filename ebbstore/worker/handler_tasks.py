"""Runs an async handler so that `sys.exit()` in it, or in a task it starts, spares the loop.

asyncio stops its loop when SystemExit ends any task, before whoever awaits that task can catch it.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class Exited(BaseException):
    """Carries its cause out of a task. Like SystemExit, it passes by `except Exception`."""


def start(coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    loop = asyncio.get_running_loop()
    return _Factory(loop.get_task_factory())(loop, coroutine)


class _Factory:
    """Makes the tasks of a handler, through the host's own factory if it has one."""

    def __init__(self, hosts: Any) -> None:
        self.hosts = hosts

    def __call__(self, loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        if not asyncio.iscoroutine(coroutine):
            raise TypeError(f"A task needs a coroutine, not {coroutine!r}.")
        guarded = _Guarded(coroutine, loop, self, not options.get("eager_start"))
        if self.hosts:
            task: asyncio.Task[Any] = self.hosts(loop, guarded, **options)
        else:
            task = asyncio.Task(guarded, loop=loop, **options)
        guarded.is_early = False
        return task


class _Guarded(Coroutine[Any, Any, Any]):
    """The loop has our task factory only while this runs, so the host never meets it.

    It is one small object, since a framework may start fifty tasks in a turn.
    """

    __slots__ = ("_factory", "_inner", "_loop", "is_early")

    def __init__(self, inner: Any, loop: Any, factory: _Factory, is_early: bool) -> None:
        self._inner, self._loop, self._factory, self.is_early = inner, loop, factory, is_early

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # such as `cr_frame`, for a task's repr

    def __await__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        # AnyIO breaks under an eager factory that it cannot see, so the first step only gives way.
        return None if self.is_early else self._step(self._inner.send, value)

    def throw(self, error: Any, *_: Any) -> Any:
        return self._step(self._inner.throw, error)

    def close(self) -> None:
        self._inner.close()

    def _step(self, resume: Callable[[Any], Any], given: Any) -> Any:
        loop, ours = self._loop, self._factory
        if (hosts := loop.get_task_factory()) is not ours.hosts:
            ours = self._factory = _Factory(hosts)
        loop.set_task_factory(ours)
        try:
            return resume(given)
        except (SystemExit, GeneratorExit) as error:
            raise Exited(*error.args) from error
        finally:
            if loop.get_task_factory() is ours:
                loop.set_task_factory(hosts)
