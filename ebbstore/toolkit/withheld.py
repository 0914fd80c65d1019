"""Marks what a turn stores before its guardrails have passed it, so that readers leave it out."""

import json
from typing import Any

from ebbstore import Attachment, Entry, Meta, Stream
from ebbstore.domain.frameworks import TRIPWIRE

# In the meta of a result that is stored retracted until it has passed.
UNTIL_PASSED = "openai_until_passed"
# In the meta of a stream that gets no text until that has passed.
GUARDED = "openai_guarded"

_HELD = "application/vnd.ebbstore.withheld+json"


def held(result: object) -> Attachment:
    """A step's result as bytes, which have no preview."""
    return Attachment(json.dumps(result, ensure_ascii=False).encode(errors="surrogatepass"), _HELD)


def released(step: Entry) -> Any:
    is_held = step.ref and step.ref.media_type == _HELD
    return json.loads(step.value) if is_held and isinstance(step.value, bytes) else step.value


def is_response(purpose: str | None, name: str | None) -> bool:
    """Whether an output is the step of a model's response."""
    return purpose == "step" and (name or "").startswith("model:")


def is_tripwire(error: str | None) -> bool:
    return (error or "").startswith(TRIPWIRE)


def is_blocked(stream: Stream, error: str | None = None) -> bool:
    """Whether it may hold a blocked answer, as those of 0.2.0 do. `error` is its submission's."""
    return is_tripwire(error or stream.error) and GUARDED not in (stream.meta or {})


def is_marked(media_type: str, meta: Meta | None) -> bool:
    return media_type == _HELD or UNTIL_PASSED in (meta or {})


def is_withheld(entry: Entry) -> bool:
    return bool(entry.retracted and entry.ref and is_marked(entry.ref.media_type, entry.meta))
