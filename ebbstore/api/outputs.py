"""`store.outputs`"""

from datetime import datetime, timedelta

from ebbstore.api.bridge import Blocking, Section, blocking
from ebbstore.application.writing import drafts
from ebbstore.domain.output import ToolOutput
from ebbstore.domain.records import Output
from ebbstore.domain.refs import Meta, ValueInput
from ebbstore.infrastructure.commit.repository import Repository


class AsyncOutputs(Section):
    async def record(
        self,
        conversation: str,
        value: ValueInput,
        *,
        tool: str,
        key: str | None = None,
        at: datetime | None = None,
        meta: Meta | None = None,
        keep: timedelta | None = None,
    ) -> Output:
        """Record a tool's output. If it is large it expires, after `keep` or Retention.outputs.

        A file is read to its end and left open. If reading fails, the call raises the file's error
        and keeps nothing. In JSON, NaN, the infinities and large integers stay as they are.
        """
        header = drafts.header(conversation, key, at, meta)
        return await drafts.output(self._runtime, header, value, tool, keep)

    async def get(self, id: str) -> Output:
        """The output's record, without its value."""
        output: ToolOutput = await self._runtime.read(
            lambda sql: Repository(sql).entry(id, "output")
        )
        return output.record()


class Outputs(Blocking[AsyncOutputs]):
    record = blocking(AsyncOutputs.record)
    get = blocking(AsyncOutputs.get)
