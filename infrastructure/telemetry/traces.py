"""Spans for admitting, attempts and steps. A submission's first event carries the trace."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opentelemetry import trace
from opentelemetry.trace import INVALID_SPAN, Link, SpanKind, StatusCode
from opentelemetry.trace import Span as Span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ebbstore.domain.submission import Fence
from ebbstore.infrastructure.telemetry import is_set_up, messaging, meters

_tracer = trace.get_tracer("ebbstore")
_propagator = TraceContextTextMapPropagator()  # not the host's, whose baggage may hold anything
_OFF = nullcontext(INVALID_SPAN)


def _is_on() -> bool:
    return is_set_up(trace.get_tracer_provider())


def _about(queue: str, conversation: str, operation: str, kind: str) -> dict[str, str]:
    return messaging(queue, operation) | {
        "messaging.operation.type": kind,
        "messaging.message.conversation_id": conversation,
        "gen_ai.conversation.id": conversation,
    }


def _fail(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)


@contextmanager
def _current(span: Span) -> Iterator[Span]:
    """The API would record an exception's text, which may quote what users wrote."""
    with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
        try:
            yield span
        except Exception as error:
            _fail(span, type(error).__name__)
            raise


def admitting(queue: str, conversation: str) -> AbstractContextManager[Span]:
    if not _is_on():
        return _OFF
    about = _about(queue, conversation, "admit", "send")
    return _current(_tracer.start_span(f"admit {queue}", None, SpanKind.PRODUCER, about))


def parent(span: Span) -> str | None:
    if span is INVALID_SPAN:
        return None
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent")


class AttemptSpan:
    """From a claim to its end, so an attempt that waits has one more after each wait."""

    def __init__(self, fence: Fence, resumed: bool) -> None:
        admitted = fence.admitted
        self._span: Span = INVALID_SPAN
        self._queue, self._began, self.outcome = admitted.queue, time.perf_counter(), ""
        self.error_type: str | None = None
        if _is_on():
            context = _propagator.extract({"traceparent": admitted.trace or ""})
            sent = trace.get_current_span(context).get_span_context()
            about = {
                **_about(admitted.queue, admitted.conversation, "process", "process"),
                "messaging.message.id": admitted.originator_id,
            }
            links = [Link(sent)] if sent.is_valid else []
            name = f"process {admitted.queue}"
            self._span = _tracer.start_span(name, context, SpanKind.CONSUMER, about, links)
            self._span.set_attributes(
                {"ebbstore.attempt": fence.number, "ebbstore.resumed": resumed}
            )

    def current(self) -> AbstractContextManager[Span]:
        if self._span is INVALID_SPAN:
            return _OFF
        return trace.use_span(self._span, record_exception=False, set_status_on_exception=False)

    def step(self, name: str) -> AbstractContextManager[Span]:
        if self._span is INVALID_SPAN:
            return _OFF
        ours, current = self._span.get_span_context(), trace.get_current_span()
        is_inside = current.get_span_context().trace_id == ours.trace_id
        context = trace.set_span_in_context(current if is_inside else self._span)
        # Backends group spans by name, and what follows a colon is a number or a call's id.
        kind, colon, _ = str(name).partition(":")
        about = {"ebbstore.step.name": name} | ({} if colon else {"gen_ai.tool.name": name})
        return _current(_tracer.start_span(f"step {kind}", context, attributes=about))

    def end(self, outcome: str) -> None:
        """Only the first call counts."""
        if not self.outcome:
            self.outcome = outcome
            meters.processed(self._queue, time.perf_counter() - self._began, self.error_type)
            self._span.set_attribute("ebbstore.outcome", outcome)
            if self.error_type:
                _fail(self._span, self.error_type)
            self._span.end()
