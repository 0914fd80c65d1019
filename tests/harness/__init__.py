"""The tests' one way behind the public API. When source moves, mend this package.

faults      Replace a step of the source, or change a limit, by the names in `names.py`.
inside      Reach the working parts of an open store.
internals   Import a private class or module.
tampering   Read and change the tables behind the store's back.
"""
