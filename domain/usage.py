"""The calls that models have answered, and their tokens."""

from dataclasses import dataclass
from typing import NamedTuple

from ebbstore.domain import checks
from ebbstore.domain.conversation_events import ConversationReserved
from ebbstore.domain.errors import LimitExceeded
from ebbstore.domain.event import Event

MAX_TOKENS = 10**9  # in one call, so that no sum overflows


@dataclass(frozen=True)
class Usage:
    """One model's sums. `cached_tokens` are a part of `input_tokens`."""

    model: str
    calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int


class Call(NamedTuple):
    model: str
    input_tokens: int
    output_tokens: int
    cached_tokens: int

    @classmethod
    def checked(cls, model: object, *tokens: object) -> "Call":
        counts = list(map(checks.count, tokens, cls._fields[1:]))
        if max(counts) > MAX_TOKENS:
            raise LimitExceeded(f"One call may count at most {MAX_TOKENS:,} tokens of each kind.")
        return cls(checks.name(model, "model"), *counts)


class ModelCalled(Event):
    TOPIC = "ebb.usage.counted"

    submission: str
    model: str
    input_tokens: int
    output_tokens: int
    cached_tokens: int


class LedgerOpened(ConversationReserved):
    """It is no chat. It keeps the usage of its owner's erased ones, and goes with the owner."""

    TOPIC = "ebb.usage.ledger_opened"


class UsageKept(Event):
    """Calls of an erased conversation. Each is its time in microseconds, and its three counts."""

    TOPIC = "ebb.usage.kept"

    model: str
    calls: tuple[list[int], ...]
