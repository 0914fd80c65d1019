"""What the session needs of the SDK's private parts. Each is loaded only when it is used."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ebbstore import InvalidInput
from ebbstore.toolkit import wrong_type

if TYPE_CHECKING:
    from agents import RunState, SessionSettings

T = TypeVar("T")


def settings(given: Any) -> "SessionSettings | None":
    if isinstance(given, dict):
        from agents.memory.session_settings import coerce_session_settings

        try:
            return coerce_session_settings(given)
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"session_settings is not valid: {error}") from error
    if given is not None and not hasattr(given, "limit"):
        raise wrong_type("session_settings", "a SessionSettings or a dict", given)
    chosen: SessionSettings | None = given
    return chosen


def report_window(reader: object, limit: int) -> None:
    """Tell the runner of a default limit, so that it drops a result whose call was cut off."""
    from agents.memory.session import _current_history_window

    if (window := _current_history_window.get()) and window.reader == reader:
        window.reader, window.limit = None, limit


def snapshot(
    items: list[Any], complete: bool, replace_suffix: Callable[[int, list[Any]], Awaitable[bool]]
) -> object:
    from agents.memory.session import _CompactionSnapshot

    return _CompactionSnapshot(items, complete, replace_suffix)


def last_calls(state: "RunState[Any]") -> set[str]:
    """The calls of the run's last response. A nested agent's interruptions do not name them."""
    output = [item for response in state._model_responses[-1:] for item in response.output]
    return {id for item in output if (id := getattr(item, "call_id", None))}


def copy_of(tool: T, **changes: object) -> T:
    """`copy.copy` would check and copy its schema again, which is a twentieth of a turn."""
    made = object.__new__(type(tool))
    vars(made).update(vars(tool), **changes)
    return made
