"""One whole turn of an agent, as a worker's handler."""

from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from typing import Any

from pydantic_ai import AgentRunResult
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.conversation import Conversation
from pydantic_ai.exceptions import UnexpectedModelBehavior
from pydantic_ai.messages import ModelRequest, UserPromptPart
from pydantic_core import to_jsonable_python

from ebbstore import AsyncAttempt, EbbstoreError, InvalidInput
from ebbstore.integrations.core.large_results import reach
from ebbstore.integrations.core.sources import Sources
from ebbstore.integrations.pydantic_ai import untold
from ebbstore.integrations.pydantic_ai.chat import Chat
from ebbstore.integrations.pydantic_ai.conversations import EbbConversationStore
from ebbstore.integrations.pydantic_ai.steps import Steps
from ebbstore.toolkit import Stopped, Turn, check_count, wrong_type
from ebbstore.toolkit.questions import as_text

_OTHER_HISTORY = "conversation", "message_history", "conversation_id", "run_id", "user_prompt"
_chats = lru_cache(maxsize=16)(EbbConversationStore)  # one for each store, since it caches


async def run_turn(
    attempt: AsyncAttempt,
    agent: AbstractAgent[Any, Any],
    *,
    preview_over: int | None = 32 * 1024,
    keep: timedelta | None = None,
    approval_timeout: timedelta | None = None,
    scope: str | None = None,
    **options: Any,
) -> AgentRunResult[Any]:
    """Answer the attempt's submission, and return the run's result.

    The history is EbbConversationStore's, saved under `scope`. Other options go to `agent.run`.
    Follow-ups that join once the model has answered get a further run, whose result is returned.
    """
    turn = Turn(attempt, keep=keep, approval_timeout=approval_timeout)
    if not isinstance(agent, AbstractAgent):
        raise wrong_type("agent", "an Agent", agent)
    for name in options.keys() & _OTHER_HISTORY:
        raise InvalidInput(f"run_turn keeps the history in the store, so it takes no {name}.")
    steps = Steps(turn, None if preview_over is None else check_count(preview_over, "preview_over"))
    options["capabilities"] = [steps, *(options.get("capabilities") or ())]
    chats, sources = _chats(turn.store, keep=turn.keep), Sources()
    await turn.begin()
    chat = await _history(turn, chats, sources, scope)
    token = reach.set((turn.store, attempt.submission.conversation))
    try:
        result = await _answer(turn, steps, agent, chat, sources, options)
    except BaseException as error:
        await turn.settle()
        if isinstance(error, UnexpectedModelBehavior):
            with suppress(EbbstoreError):  # as for a lost lease, which must not hide the cause
                await steps.discard()
        raise
    finally:
        reach.reset(token)
    if not isinstance(result.output, str | None) and steps.last and steps.last.tool_calls:
        # The model gave it as the arguments of a call, so no text has told it.
        await turn.answer.say(as_text(to_jsonable_python(result.output, fallback=str)), "output")
    saved = chat.messages[: chat.new_message_index]
    if result.all_messages()[: len(saved)] != saved:  # as when it has merged two requests
        await chats._use(turn.thread, sources.recall)
    with sources.current(), turn.current():
        await chats.save(
            replace(result.conversation, new_message_index=chat.new_message_index), scope=scope
        )
    await turn.answer.end()
    return result


async def _history(
    turn: Turn, chats: EbbConversationStore, sources: Sources, scope: str | None
) -> Conversation:
    """With the turns that were stopped, and without what an earlier try at this one has left."""

    async def unsaved(history: Chat) -> list[Stopped]:
        turn.require_thread(history)
        return [each for each in await turn.stopped_before(history) if not each.is_in(history)]

    stopped = await chats._use(turn.thread, unsaved)
    chat = await chats.load(turn.thread, scope=scope) or Conversation(conversation_id=turn.thread)
    own = turn.tries[-1].id
    kept = [each for each in chat.messages if not (each.run_id or "").startswith(own)]
    saved = chat.new_message_index if len(kept) == len(chat.messages) else None
    for each in stopped:
        kept += await untold.messages(turn.store, each, sources)
    return replace(chat, messages=kept, new_message_index=saved)


async def _answer(
    turn: Turn,
    steps: Steps,
    agent: AbstractAgent[Any, Any],
    chat: Conversation,
    sources: Sources,
    options: dict[str, Any],
) -> AgentRunResult[Any]:
    attempt, result, answered = turn.attempt, None, 0
    while True:
        is_recorded = bool(attempt.joined and (await steps.next_recorded())[1])
        joined = await turn.follow_ups(answered, steps.count, is_recorded)
        if result and joined == answered:
            return result
        asked = ([] if result else [attempt.submission]) + attempt.joined[answered:joined]
        *earlier, last = [await untold.prompt(turn.store, each, sources) for each in asked]
        run_id, answered = f"{turn.tries[-1].id}{f'-{answered}' if result else ''}", joined
        before = [ModelRequest([UserPromptPart(each)], run_id=f"{run_id}-") for each in earlier]
        chat = result.conversation if result else chat
        chat = replace(chat, messages=[*chat.messages, *before])
        result = await agent.run(last, conversation=chat, run_id=run_id, **options)
