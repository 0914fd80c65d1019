import re

from tests.harness import internals
from tests.harness.faults import get_limit, real
from tests.harness.names import INTERNALS, LIMITS, STEPS
from tests.support import ROOT

# The formats' tests run older releases' code, and the layout's are about the modules themselves.
EXEMPT = {"harness", "formats", "test_layout.py", "cli"}
LAYERS = "application|infrastructure|projections"
REACH = re.compile(rf"(?<!self)\._(inner|engine)\b|ebbstore\.({LAYERS})\b")


def test_every_name_leads_to_something():
    for step in STEPS:
        real(step)
    for name in LIMITS:
        get_limit(name)
    for name in INTERNALS:
        getattr(internals, name)


def test_only_the_harness_knows_where_the_internals_are():
    files = (path.relative_to(ROOT) for path in (ROOT / "tests").rglob("*.py"))
    outside = (path for path in files if path.parts[1] not in EXEMPT)
    assert [str(path) for path in outside if REACH.search((ROOT / path).read_text())] == []
