"""Runs a function of a test module in a new interpreter, which it may limit, fork or hang."""

import subprocess

from tests.support import python

_CALL = """
    import faulthandler, importlib, sys
    faulthandler.dump_traceback_later(200, exit=True)
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*sys.argv[3:])
"""


def in_child(function, *args, **options):
    """The function gets its arguments as strings, and fails the test by raising."""
    call = (_CALL, function.__module__, function.__name__, *args)
    with python(*call, stderr=subprocess.STDOUT, **options) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return output
