"""Private classes and modules of the source, which `names.INTERNALS` lists."""

import pkgutil

from tests.harness.names import INTERNALS


def __getattr__(name):
    if name not in INTERNALS:
        raise AttributeError(f"Add {name} to INTERNALS in tests/harness/names.py.")
    return pkgutil.resolve_name(f"ebbstore.{INTERNALS[name]}")
