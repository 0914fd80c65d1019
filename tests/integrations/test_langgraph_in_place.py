"""LangGraph saves in the background, while the next node may be changing the same objects.

Here the change comes from a hook, at the moment at which another thread would do the most harm.
"""

from dataclasses import dataclass

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from ebbstore.integrations.langgraph import EbbSaver
from tests.integrations.test_langgraph import put, values
from tests.support import noise


class OtherSerde(JsonPlusSerializer):
    pass


def around_dumps(serde, before=lambda: None, after=lambda: None):
    """Hooks the serde's next dump of something large."""
    dumps = serde.dumps_typed

    def hooked(value):
        if len(dumps(value)[1]) < 1000:
            return dumps(value)
        del serde.dumps_typed
        before()
        try:
            return dumps(value)
        finally:
            after()

    serde.dumps_typed = hooked


@dataclass
class Job:
    status: str
    rows: str


HOLDERS = {
    "value": lambda job: job,
    "object": lambda job: Job("", job),
    "message": lambda job: [AIMessage("", id="a", additional_kwargs=job)],
    "blocks": lambda job: [AIMessage([job], id="a", name=noise(2000))],
    "artifact": lambda job: [ToolMessage("ok", id="a", tool_call_id="c", artifact=Job("", job))],
    "dict": lambda job: [{"role": "user", "content": "", "job": job}],
}


@pytest.mark.parametrize("kind", [JsonPlusSerializer, OtherSerde])
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("change", ["before", "after", "during"])
def test_a_change_during_a_save_spoils_no_later_checkpoint(store, kind, holder, change):
    def set_status(status):
        return lambda: job.update(status=status)

    saver = EbbSaver(store, serde=(serde := kind(allowed_msgpack_modules=[Job])))
    state = HOLDERS[holder]({"rows": noise(5000), "status": "new"})
    job = {
        "value": lambda: state,
        "object": lambda: state.rows,
        "message": lambda: state[0].additional_kwargs,
        "blocks": lambda: state[0].content[0],
        "artifact": lambda: state[0].artifact.rows,
        "dict": lambda: state[0]["job"],
    }[holder]()
    if change == "during":
        around_dumps(serde, set_status("done"), set_status("new"))
    else:
        around_dumps(serde, **{change: set_status("done")})
    put(saver, state=state)
    for status in "done", "new":
        job["status"] = status
        config = put(saver, state=state)
        expected = serde.loads_typed(serde.dumps_typed(state))
        assert values(EbbSaver(store, serde=serde), config) == {"state": expected}


def test_a_dict_may_grow_while_it_is_saved(store):
    saver = EbbSaver(store, serde=(serde := JsonPlusSerializer()))
    job = {"said": AIMessage("", id="a", name=noise(2000)), "status": "new"}
    around_dumps(serde, lambda: job.update(result="done"))
    put(saver, job=job)
    assert values(EbbSaver(store), put(saver, job=job)) == {"job": job}
    assert "result" in job
