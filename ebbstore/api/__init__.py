"""The public API, written once.

Each operation is a coroutine on an `Async...` class, and reaches the engine through a Runtime. The
blocking class beside it runs the same coroutine on a runtime that never suspends.
"""
