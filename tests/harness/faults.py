"""Replaces steps and limits of the source, in every store of this process.

`patch` is pytest's `monkeypatch` or one of its contexts. A child process passes `FOR_GOOD`.
"""

import pkgutil
from types import SimpleNamespace

from tests.harness.names import LIMITS, STEPS

FOR_GOOD = SimpleNamespace(setattr=setattr)


def _locate(path):
    module, _, attribute = path.partition(":")
    owner, _, name = attribute.rpartition(".")
    found = pkgutil.resolve_name(f"ebbstore.{module}:{owner}")
    getattr(found, name)  # or a stale name would be set, to no effect
    return found, name


def real(step):
    """The step as it now is. Take it before replacing it, to call it from the replacement."""
    return getattr(*_locate(STEPS[step]))


def inject(patch, step, replacement):
    patch.setattr(*_locate(STEPS[step]), replacement)


def get_limit(name):
    return getattr(*_locate(LIMITS[name]))


def set_limit(patch, name, value):
    patch.setattr(*_locate(LIMITS[name]), value)
