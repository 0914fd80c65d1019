"""Runs an async handler so that `sys.exit()` in it, or in a task it starts, spares the loop.

asyncio stops its loop when SystemExit ends any task, before whoever awaits that task can catch it.
"""

import asyncio
import types
from collections.abc import Coroutine, Generator
from functools import partial
from typing import Any


class Exited(BaseException):
    """Carries its cause out of a task. Like SystemExit, it passes by `except Exception`."""


def start(coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    loop = asyncio.get_running_loop()
    return _new_task(loop.get_task_factory(), loop, coroutine)


def _new_task(
    factory: Any, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
) -> asyncio.Task[Any]:
    task: asyncio.Task[Any] | None = None

    async def guarded() -> Any:
        if task is None and not options.get("eager_start"):
            await asyncio.sleep(0)  # AnyIO breaks under an eager factory that it cannot see
        return await _steps(loop, coroutine)

    if not asyncio.iscoroutine(coroutine):
        raise TypeError(f"A task needs a coroutine, not {coroutine!r}.")
    wrapped: Any = guarded()
    wrapped.__qualname__ = getattr(coroutine, "__qualname__", "")  # as in the task's repr
    if factory:
        task = factory(loop, wrapped, **options)
    else:
        task = asyncio.Task(wrapped, loop=loop, **options)
    assert task is not None
    task.add_done_callback(lambda _: coroutine.close())  # it may be cancelled before it starts
    return task


@types.coroutine
def _steps(loop: asyncio.AbstractEventLoop, coroutine: Any) -> Generator[Any, Any, Any]:
    """The loop has our task factory only while this coroutine runs, so the host never meets it."""
    resume = partial(coroutine.send, None)
    while True:
        hosts = loop.get_task_factory()
        loop.set_task_factory(ours := partial(_new_task, hosts))
        try:
            awaited = resume()
        except StopIteration as done:
            return done.value
        except (SystemExit, GeneratorExit) as error:
            raise Exited(*error.args) from error
        finally:
            if loop.get_task_factory() is ours:
                loop.set_task_factory(hosts)
        try:
            resume = partial(coroutine.send, (yield awaited))
        except GeneratorExit:
            coroutine.close()
            raise
        except BaseException as error:
            resume = partial(coroutine.throw, error)
