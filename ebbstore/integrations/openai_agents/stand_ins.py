"""What the history has in place of an item that an output guardrail has yet to pass."""

from hashlib import sha256

from ebbstore.integrations.core import session_items
from ebbstore.integrations.core.session_items import MARK, STANDS_FOR, Item, Packed
from ebbstore.integrations.openai_agents.guardrails import Guardrails

WITHHELD_RESULT = "This call has ended. Its result is withheld, since no guardrail has passed it."
_WITHHELD_TEXT = "[This text is withheld, since no guardrail has passed it.]"


def guarded(packed: Packed, guardrails: Guardrails) -> Packed:
    """Its stand-in, if it needs one. Providers refuse a history that has lost an item."""
    if not guardrails.holds_text or "question" in packed.meta[MARK]:
        return packed
    if item := _stand_in(session_items.unpack(packed.meta, packed.value), packed, guardrails):
        return Packed(False, "session", item, {MARK: {}, STANDS_FOR: digest(packed)})
    return packed


def _stand_in(item: Item, packed: Packed, guardrails: Guardrails) -> Item | None:
    if item.get("role") == "assistant":
        text = {"type": "output_text", "text": _WITHHELD_TEXT, "annotations": []}
        return {**item, "content": [text]}
    if item.get("type") == "reasoning":
        kept = {k: v for k, v in item.items() if k in ("id", "type", "encrypted_content")}
        return {**kept, "summary": []}
    is_result = packed.is_output and item["type"] == "function_call_output"
    # The SDK has itself replaced a result that was blocked.
    if is_result and guardrails.holds_results and not guardrails.has_blocked_output:
        return {**item, "output": WITHHELD_RESULT}
    return None


def digest(packed: Packed) -> str:
    return sha256(ascii([packed.meta[MARK], packed.value]).encode()).hexdigest()
