"""One whole turn of an agent, as a worker's handler."""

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
from ebbstore.integrations.openai_agents.model_steps import Responses
from ebbstore.integrations.openai_agents.reading import output_tools
from ebbstore.integrations.openai_agents.replayable import Replayable
from ebbstore.integrations.openai_agents.streaming import EventStreamer
from ebbstore.integrations.openai_agents.tool_steps import ToolSteps
from ebbstore.integrations.openai_agents.turn_session import TurnSession
from ebbstore.toolkit import Turn, wrong_type
from ebbstore.toolkit.approvals import Amended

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
    _check(agent, config, runner_options)
    if wrap_session is not None and not callable(wrap_session):
        raise wrong_type("wrap_session", "a function", wrap_session)
    again = False
    while True:
        turn = Turn(attempt, keep=keep, approval_timeout=approval_timeout)
        await turn.begin(again=again)
        with suppress(Amended):
            return await _run(turn, agent, config, preview_over, wrap_session, dict(runner_options))
        again = True


async def _run(
    turn: Turn,
    agent: Agent[Any],
    config: RunConfig,
    preview_over: int | None,
    wrap_session: Callable[[Session], Session] | None,
    runner_options: dict[str, Any],
) -> RunResultStreaming:
    attempt = turn.attempt
    guardrails, streamer = Guardrails(config, turn.answer), EventStreamer(turn.answer)
    session = TurnSession(turn, guardrails, preview_over)
    responses = Responses(turn, guardrails, session)
    tools = ToolSteps(turn, session, responses)
    approvals = Approvals(turn, responses, tools)
    await approvals.begin()
    readers = [] if preview_over is None else output_tools(attempt.store, session.session_id)
    replayable = Replayable(responses, tools, approvals, guardrails, readers, turn.is_replay)
    agent, config = replayable.agent(agent), replayable.config(config)
    _filter_first(config, session)
    wrapped = wrap_session(session) if wrap_session else session
    await session.begin()
    answered = await _follow_ups(turn, 0, responses)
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
            await turn.settle()
            with suppress(EbbstoreError):  # as for a lost lease, which must not hide the cause
                await session.flush()
                if guardrails.blames_response(error):
                    await responses.discard(approvals.has_begun)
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
            await turn.answer.release()
        if (joined := await _follow_ups(turn, answered, responses)) > answered:
            input, answered = await session.ask(attempt.joined[answered:joined]), joined
            agent, runner_options["context"] = run.last_agent, run.context_wrapper.context
        else:
            await session.finish()
            await turn.answer.end()
            return run


async def _follow_ups(turn: Turn, answered: int, responses: Responses) -> int:
    is_recorded = bool(turn.attempt.joined and (await responses.next_recorded())[1])
    return await turn.follow_ups(answered, responses.count, is_recorded)


def _check(agent: object, config: object, options: dict[str, Any]) -> None:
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
