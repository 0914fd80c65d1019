"""Which conversation holds a framework's thread.

Frameworks use an id again after deleting its thread, but an erased conversation's id is barred. So
a thread has generations: `chat`, then `chat~1`, then `chat~2`. All but the last are erased.
"""

import re
from collections.abc import Callable
from itertools import count

from ebbstore.domain import checks
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.errors import Conflict, InvalidInput

MAX_THREAD_ID = checks.MAX_NAME - 16
_NUMBERED = re.compile(r"(.*)~([0-9]+)", re.DOTALL)

Load = Callable[[str], Conversation]


def check_thread_id(value: object, what: str) -> str:
    """A name that leaves room for the number of a generation."""
    return checks.name(value, what, MAX_THREAD_ID)


def thread_of(conversation: str) -> str | None:
    """The id of the thread that this conversation would hold, or None if none could."""
    id, _ = _split(checks.name(conversation, "conversation"))
    return id if 0 < len(id) <= MAX_THREAD_ID else None


def _split(name: str) -> tuple[str, int]:
    found = _NUMBERED.fullmatch(name)
    return (found[1], int(found[2])) if found else (name, 0)


def _name(thread: str, generation: int) -> str:
    """An id that ends like a generation always gets one, so that no two threads share a name."""
    return f"{thread}~{generation}" if generation or _NUMBERED.fullmatch(thread) else thread


def successor(name: str) -> str:
    thread, generation = _split(name)
    return _name(thread, generation + 1)


def current(thread: str, load: Load) -> Conversation:
    """The first generation that is not erased, or the last one if its erasure was final."""
    low = high = 0
    while load(_name(thread, high)).erased:  # doubles and then halves, for ids deleted often
        low, high = high + 1, 2 * high + 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if load(_name(thread, middle)).erased else (low, middle)
    found, before = load(_name(thread, low)), load(_name(thread, max(low - 1, 0)))
    return before if before.final and not found.active_at else found


def require_reached(name: str, load: Load) -> None:
    """Whoever took a thread's later generation ahead of it would be given what it writes there."""
    thread, _ = _split(name)
    if thread != name and not load(name).token and current(thread, load).id != name:
        raise InvalidInput(f"{name!r} is kept for the thread {thread!r}. Use another id.")


def require_no_successor(name: str, load: Load) -> None:
    """An old receipt must not pass for the erasure of what the thread has said since.

    The successor is not erased in its place, since an application may have chosen that name itself.
    """
    thread, generation = _split(name)
    later = (load(_name(thread, each)) for each in count(generation + 1))
    last = next(each for each in later if not each.erased)
    if last.token and not last.reserved:
        raise Conflict(
            f"Conversation {name!r} is erased, but its thread has gone on in "
            f"{last.id!r}, which is not. Erase that one."
        )
