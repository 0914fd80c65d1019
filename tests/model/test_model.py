"""The whole public API against an in-memory model.

For a long run with new choices: EBBSTORE_MODEL_EXAMPLES=200 pytest tests/model --timeout=0
"""

import os
import random
from contextlib import closing

import pytest
from hypothesis import HealthCheck, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.model.conversation_walk import ConversationWalk
from tests.model.deep import (
    CHAT_RULES,
    CHAT_STATES,
    DEEP_STATES,
    REFUSALS,
    RUN_RULES,
    RUN_STATES,
    SPOOL_RULES,
    SPOOL_STATES,
    TENANT_RULES,
    UPKEEP,
)
from tests.model.outage_walk import OutageWalk
from tests.model.run_walk import RunWalk
from tests.model.tenant_walk import TenantWalk
from tests.model.walk import Walk

LONG_RUN = int(os.environ.get("EBBSTORE_MODEL_EXAMPLES", "0"))


def mix_of(families):
    return [family for family, steps in families.items() for _ in range(sum(steps.values()))]


MIX = mix_of(TenantWalk.FAMILIES)
# Runs get far only if they have most of the steps.
MIXES = {
    Walk: mix_of(Walk.FAMILIES),
    RunWalk: mix_of(RunWalk.FAMILIES) + ["running", "running", "resuming", "steering"] * 15,
    ConversationWalk: mix_of(ConversationWalk.FAMILIES)
    + ["owning", "talking"] * 40
    + ["editing", "waiting", "reading"] * 15,
    OutageWalk: mix_of(OutageWalk.FAMILIES)
    + ["spooling"] * 70
    + ["waiting", "working", "ending", "reading"] * 10,
    TenantWalk: MIX + ["sharing"] * 200 + ["scheduling"] * 60 + ["waiting", "forgetting"] * 20,
}


class Machine(RuleBasedStateMachine):
    def __init__(self, url, bucket, awaited):
        super().__init__()
        self.random = random.Random(0)
        self.walk = TenantWalk(url, bucket, self.random.choice, awaited=awaited)

    # One rule, because Hypothesis turns rules off at random, and the deep states need them all.
    # It draws a seed for the step's choices, since its own draws mostly favour the first option.
    @rule(seed=st.integers(0, 2**32))
    def step(self, seed):
        self.random.seed(seed)
        note(self.walk.step(self.random.choice(MIX)))

    @invariant()
    def the_store_verifies_and_agrees_with_the_model(self):
        self.walk.check()

    def teardown(self):
        self.walk.close()


@pytest.fixture
def new_url(database, request):
    return request.getfixturevalue("postgres").new_url if database == "postgres" else lambda: None


@pytest.mark.parametrize(
    ("bucket", "awaited"), [(False, True), (True, False)], ids=["AsyncStore", "bucket"]
)
def test_any_steps_leave_the_store_as_they_leave_the_model(database, new_url, bucket, awaited):
    run_state_machine_as_test(
        lambda: Machine(new_url(), bucket, awaited),
        settings=settings(
            max_examples=LONG_RUN or (8 if database == "sqlite" else 2),
            stateful_step_count=30 if database == "postgres" and not LONG_RUN else 80,
            derandomize=not LONG_RUN,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )


def walk_from(seed, url=None, bucket=False, steps=100, kind=Walk, **options):
    """Returns what it reached. Unlike Hypothesis's, these choices never vary with a version."""
    pick, reached = random.Random(seed).choice, set()
    with closing(kind(url, bucket, pick, **options)) as walk:
        for _ in range(steps):
            walk.step(pick(MIXES[kind]))
            walk.check()
            states = (DEEP_STATES | RUN_STATES | CHAT_STATES | SPOOL_STATES).items()
            reached |= {name for name, holds in states if name not in reached and holds(walk.model)}
        walk.check_nothing_remains()
        return reached | set(walk.refusals) | walk.upkeep | walk.model.seen


def missed(wanted, seeds, walk):
    """These seeds reach it all. The rest are for when a change of rules leads those elsewhere."""
    for seed in (*seeds, *range(200, 300)):
        if not (wanted := wanted - walk(seed)):
            break
    return wanted


@pytest.mark.parametrize(
    ("kind", "steps", "seeds", "wanted"),
    [
        (Walk, 100, (28, 27, 12, 14, 44), {*DEEP_STATES, *REFUSALS, *UPKEEP}),
        (RunWalk, 120, (92, 135, 169, 201, 216), {*RUN_STATES, *RUN_RULES}),
        (ConversationWalk, 100, (133, 81, 203, 110, 13, 209, 211), {*CHAT_STATES, *CHAT_RULES}),
        (TenantWalk, 100, (0, 60, 3, 55), TENANT_RULES),
    ],
    ids=["without runs", "runs", "conversations", "tenants"],
)
def test_seeded_walks_agree_with_the_model_and_reach_every_deep_state(kind, steps, seeds, wanted):
    assert (
        missed(wanted, seeds, lambda n: walk_from(n, bucket=n % 2, steps=steps, kind=kind)) == set()
    )


def test_seeded_walks_through_outages_agree_with_the_model_and_reach_every_unready_state():
    def walk(seed):
        return walk_from(seed, bucket=True, steps=60, kind=OutageWalk, awaited=seed % 2)

    assert missed({*SPOOL_STATES, *SPOOL_RULES}, (10, 37, 40, 42), walk) == set()


@pytest.mark.postgres_only
def test_a_seeded_walk_agrees_with_the_model_on_postgresql(url):
    assert len(walk_from(28, url, bucket=True) & set(DEEP_STATES)) > 5


@pytest.mark.postgres_only
def test_a_seeded_walk_of_runs_agrees_with_the_model_on_postgresql(url):
    reached = walk_from(135, url, bucket=True, steps=60, kind=RunWalk)
    assert len(reached & {*RUN_STATES, *RUN_RULES}) > 5


@pytest.mark.postgres_only
def test_a_seeded_walk_of_conversations_moves_between_the_databases(url, new_url):
    reached = walk_from(37, url, steps=60, kind=ConversationWalk, new_url=new_url)
    assert {"moving to SQLite", "moving to PostgreSQL"} <= reached
    assert len(reached & {*CHAT_STATES, *CHAT_RULES}) > 5


@pytest.mark.postgres_only
@pytest.mark.parametrize("seed", [0, 60])
def test_a_seeded_walk_of_tenants_agrees_with_the_model_on_postgresql(url, new_url, seed):
    assert len(walk_from(seed, url, kind=TenantWalk, new_url=new_url) & TENANT_RULES) > 10


@pytest.mark.postgres_only
def test_a_seeded_walk_of_an_async_store_through_outages_agrees_on_postgresql(url):
    reached = walk_from(10, url, bucket=True, steps=30, kind=OutageWalk, awaited=True)
    assert reached & {*SPOOL_STATES, *SPOOL_RULES}
