from tests.aio.fixtures import astore  # noqa: F401
