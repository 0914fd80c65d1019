"""Says what a turn must hold back until its agents' guardrails have passed."""

import asyncio
from typing import Any

import agents
from agents import Agent, RunConfig, RunResultStreaming

from ebbstore.toolkit.answer import Answer

_MAY_QUOTE = "Its message is withheld, since it may quote text that no output guardrail has passed."


class Guardrails:
    run: RunResultStreaming  # the current one

    def __init__(self, config: RunConfig, answer: Answer) -> None:
        self._for_all, self._answer = config.output_guardrails or [], answer

    @property
    def holds_text(self) -> bool:
        return self._answer.holds_text

    @property
    def holds_results(self) -> bool:
        """They are held if one may be the answer."""
        return self._answer.holds_results

    def include(self, agent: Agent[Any]) -> None:
        """Take account of an agent that may answer."""
        if self._for_all or agent.output_guardrails:
            self._answer.holds_text = True
            self._answer.holds_results |= agent.tool_use_behavior != "run_llm_again"

    @property
    def has_blocked_output(self) -> bool:
        return any(each.output.tripwire_triggered for each in self.run.output_guardrail_results)

    @property
    def has_passed_output(self) -> bool:
        """A run may also end with no answer to judge, as when its provider pauses it."""
        due = len(self._for_all) + len(self.run.last_agent.output_guardrails)
        return not self.run.checkpoint_reason and len(self.run.output_guardrail_results) >= due

    async def pass_input(self) -> None:
        """Wait for the input guardrails that run beside the model, and raise what they do."""
        if checks := self.run._input_guardrails_task:
            await asyncio.shield(checks)
        if blocked := self.run._triggered_input_guardrail_result:
            raise agents.InputGuardrailTripwireTriggered(blocked)

    def blames_response(self, error: BaseException) -> bool:
        """Whether the run failed because the SDK refused the model's last response."""
        if isinstance(error, agents.OutputGuardrailTripwireTriggered):
            return True
        refusals = (
            agents.ModelBehaviorError,
            agents.ModelRefusalError,
            agents.ToolInputGuardrailTripwireTriggered,
        )
        # With a stage, it is the error of a guardrail's own model, or of an unfinished response.
        return isinstance(error, refusals) and self.run.failure_stage is None

    def censored(self, error: BaseException) -> BaseException:
        """The error without the text that is held. It keeps its type if it can, for a Retry."""
        may_quote = self.run.failure_stage == "output_guardrail" or self.blames_response(error)
        is_verdict = isinstance(error, agents.OutputGuardrailTripwireTriggered)
        if not (self.holds_text and may_quote) or is_verdict:
            return error
        error.args = (_MAY_QUOTE,)
        if _MAY_QUOTE not in str(error):
            error = agents.UserError(f"A guardrail raised {type(error).__name__}. {_MAY_QUOTE}")
        error.__cause__, error.__suppress_context__ = None, True
        return error
