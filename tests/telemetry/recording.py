"""An SDK can be set up only once, so each scene runs in a process of its own: see `main`."""

import asyncio
import json
import sys
from datetime import timedelta

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from ebbstore import AsyncStore, Retry, Worker
from tests.support import Clock

SECRET = "7 Tide Lane"


async def admit(store, clock):
    with trace.get_tracer("host").start_as_current_span("request"):
        await store.conversations.update("chat", owner=SECRET, title=SECRET)
        await store.submissions.admit("chat", SECRET, key=SECRET, meta={"a": SECRET}, queue="gpu")
    clock.advance(minutes=5)


async def work(store, clock):
    async def handler(attempt):
        def call_the_model():
            with trace.get_tracer("host").start_as_current_span("model"):
                pass
            if attempt.number == 1:
                raise ConnectionError(SECRET)

        await attempt.step("read", lambda: SECRET * 10_000)
        await attempt.wait_for("approval")
        await attempt.step("answer:call_7", call_the_model)

    (submission,) = await store.submissions.list()
    async with Worker(store, handler, queues=["gpu"], retry=Retry(first=timedelta(0))):
        async for each in store.submissions.follow(submission.id):
            if each.waiting_for:
                await store.submissions.signal(each.id, "approval", SECRET)
    await store.conversations.fork("chat", "copy")
    clock.advance(days=7)
    await store.tick()
    await store.conversations.erase("copy")


async def limit(store, clock):
    limits = {
        "paused": {"paused": True},
        "concurrency": {"concurrency": 1},
        "rate": {"rate": (1, timedelta(hours=1))},
        "per_owner": {"per_owner": 1},
        "roomy": {"concurrency": 2},
    }
    for queue, settings in limits.items():
        await store.queues.set(queue, **settings)
        for name in f"{queue} 1", f"{queue} 2":
            await store.conversations.update(name, owner=SECRET)
            await store.submissions.admit(name, SECRET, queue=queue)
        await store.submissions.claim("worker", queues=[queue])


async def main(scene, url):
    spans, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    async with AsyncStore(url, clock=(clock := Clock()), scheduler=False) as store:
        trace.set_tracer_provider(provider)  # late, as hosts often do
        metrics.set_meter_provider(MeterProvider([reader]))
        await globals()[scene](store, clock)
        measured = json.loads(reader.get_metrics_data().to_json())
    found = [json.loads(span.to_json()) for span in spans.get_finished_spans()]
    (scope,) = measured["resource_metrics"][0]["scope_metrics"]
    print(json.dumps([found, {m["name"]: m["data"]["data_points"] for m in scope["metrics"]}]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
