"""One whole turn of an agent, as a worker's handler.

No run state is saved. After a wait or a retry the run starts again, and its recorded responses,
results and decisions bring it back to where it was.
"""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from agents import Agent, RunConfig, Runner, RunResultStreaming, Session
from agents.run_config import CallModelData, ModelInputData

from ebbstore import AsyncAttempt, EbbstoreError, InvalidInput
from ebbstore.integrations.openai_agents.approvals import Approvals
from ebbstore.integrations.openai_agents.guardrails import Guardrails
from ebbstore.integrations.openai_agents.history import History
from ebbstore.integrations.openai_agents.model_steps import Responses
from ebbstore.integrations.openai_agents.reading import output_tools
from ebbstore.integrations.openai_agents.rebuilding import ANSWERED, ASKED
from ebbstore.integrations.openai_agents.replayable import Replayable
from ebbstore.integrations.openai_agents.steps import Steps
from ebbstore.integrations.openai_agents.streaming import EventStreamer
from ebbstore.integrations.openai_agents.tool_steps import ToolSteps
from ebbstore.integrations.openai_agents.turn_session import TurnSession
from ebbstore.toolkit import check_duration, wrong_type

_OTHER_HISTORY = ("session", "conversation_id", "previous_response_id", "auto_previous_response_id")


async def run_turn(
    attempt: AsyncAttempt,
    agent: Agent[Any],
    *,
    preview_over: int | None = 32 * 1024,
    keep: timedelta | None = None,
    approval_timeout: timedelta | None = None,
    wrap_session: Callable[[Session], Session] | None = None,
    run_config: RunConfig | dict[str, Any] | None = None,
    **runner_options: Any,
) -> RunResultStreaming:
    """Answer the attempt's submission, and return the run's result.

    `wrap_session` is for the SDK's compaction. Other options go to `Runner.run_streamed`.

    Attachments follow the message as images, text or files, by their media type. Follow-ups that
    join once the model has answered get a further run, and the last run's result is returned.

    A result enters the history when its tool ends, or with output guardrails once the response's
    other tools have ended too. A replayed result is its JSON if that is exact and under 4 KiB, and
    otherwise what the model read. A tool may call one of the attempt's waits, and then runs again
    from its start. A retry undoes its earlier attempts' compaction.
    """
    config = RunConfig(**run_config) if isinstance(run_config, dict) else run_config or RunConfig()
    _check(attempt, agent, config, runner_options)
    if wrap_session is not None and not callable(wrap_session):
        raise wrong_type("wrap_session", "a function", wrap_session)
    if approval_timeout is not None:
        check_duration(approval_timeout, "approval_timeout")
    steps, guardrails = Steps(attempt, keep), Guardrails(config)
    session = TurnSession(attempt, guardrails, keep, preview_over)
    responses = Responses(steps, guardrails, session.next_response)
    streamer = EventStreamer(attempt, steps, guardrails)
    tools = ToolSteps(steps, session, responses, guardrails, streamer.failed.add)
    approvals = Approvals(attempt, steps, responses, tools, streamer, approval_timeout)
    await approvals.begin()
    readers = [] if preview_over is None else output_tools(attempt.store, session.session_id)
    replayable = Replayable(responses, tools, approvals, guardrails, readers)
    agent, config = replayable.agent(agent), replayable.config(config)
    _filter_first(config, session)
    wrapped = wrap_session(session) if wrap_session else session
    await session.begin()
    await _hide_earlier_tries(attempt, await streamer.begin())
    answered = await _follow_ups(attempt, 0, responses)
    input: Any = await session.ask([attempt.submission, *attempt.joined[:answered]])
    while True:
        run = guardrails.run = Runner.run_streamed(
            agent, input, session=wrapped, run_config=config, **runner_options
        )
        try:
            async for event in run.stream_events():
                await streamer.add(event)
        except BaseException as error:
            run.cancel()
            await tools.settle()
            with suppress(EbbstoreError):  # as for a lost lease, which must not hide the cause
                if guardrails.blames_response(error):
                    await responses.discard(approvals.has_begun)
                elif not guardrails.holds_text and (
                    responses.last or isinstance(error, asyncio.CancelledError)
                ):
                    await session.keep_text(responses.said())
            if (censored := guardrails.censored(error)) is not error:
                raise censored from None
            raise
        if run.interruptions:
            input = run.to_state()
            runner_options.pop("context", None)  # the state has it, with the approvals
            await approvals.decide(input)
            continue
        if guardrails.has_passed_output:
            await session.release()
            await streamer.release()
        if (joined := await _follow_ups(attempt, answered, responses)) > answered:
            input, answered = await session.ask(attempt.joined[answered:joined]), joined
            agent, runner_options["context"] = run.last_agent, run.context_wrapper.context
        else:
            await session.finish()
            await streamer.end()
            return run


async def _follow_ups(attempt: AsyncAttempt, answered: int, responses: Responses) -> int:
    """How many joined follow-ups the next run has read. A recorded response read no later one."""
    if len(attempt.joined) <= answered:
        return answered
    count = answered if (await responses.next_recorded())[1] else len(attempt.joined)
    return int(await attempt.step(f"joined:{responses.count}", lambda: count, hidden=True))


def _check(attempt: object, agent: object, config: object, options: dict[str, Any]) -> None:
    if not isinstance(attempt, AsyncAttempt):
        raise wrong_type("attempt", "an attempt of an AsyncStore", attempt)
    if not isinstance(agent, Agent):
        raise wrong_type("agent", "an Agent", agent)
    if not isinstance(config, RunConfig):
        raise wrong_type("run_config", "a RunConfig or a dict", config)
    for name in _OTHER_HISTORY:
        if options.pop(name, None):
            raise InvalidInput(f"run_turn keeps the history in the store, so it takes no {name}.")
    if config.input_queue is not None:
        raise InvalidInput(
            "run_turn cannot replay an input_queue. Admit the message, and call attempt.join()."
        )


def _filter_first(config: RunConfig, session: TurnSession) -> None:
    """The host's own filter gets what the model would."""
    then = config.call_model_input_filter

    async def both(data: CallModelData[Any]) -> ModelInputData:
        previewed = await session.preview_results(data)
        filtered = then(replace(data, model_data=previewed)) if then else previewed
        return await filtered if inspect.isawaitable(filtered) else filtered

    config.call_model_input_filter = both


async def _hide_earlier_tries(attempt: AsyncAttempt, kept: set[str]) -> None:
    """This attempt says it all again. It is not the author, or a rewind would show them."""
    store, own = attempt.store, attempt.submission
    if attempt.number == 1 and not own.retry_of:
        return
    history = History(store, own.conversation)
    tries = await history.tries(own)
    ids, stale = {each.id for each in tries}, []
    async for entry in history.newest_first(after=tries[-1].position):
        is_old_approval = entry.role in (ASKED, ANSWERED) and entry.submission != own.id
        is_dropped = entry.kind == "stream" and entry.id not in kept
        if entry.submission in ids and (is_old_approval or is_dropped):
            stale.append(entry.id)
    if stale:
        async with store.batch():
            await attempt.retract()  # fences the batch
            await store.conversations.retract(own.conversation, *stale)
