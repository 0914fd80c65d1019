"""One life of a job in each peer: accept it, take it, and store its outcome, each step synced."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

from tests.support import sql

STEPS = 10


def tool(message, number):
    """The work of one step, on every side."""
    return f"{message}, step {number}"


def in_threads(life, messages, threads):
    if threads == 1:
        return [life(message) for message in messages]
    with ThreadPoolExecutor(threads) as pool:
        shares = pool.map(lambda n: [life(m) for m in messages[n::threads]], range(threads))
        return [result for share in shares for result in share]


async def in_tasks(life, messages, tasks):
    async def share(n):
        return [await life(message) for message in messages[n::tasks]]

    return [result for done in await asyncio.gather(*map(share, range(tasks))) for result in done]


def new_database(server, name):
    """For peers that cannot be given a schema of their own."""
    sql(f"{server.url}?schema=public", f"CREATE DATABASE {name}")
    return server.url.removesuffix("postgres") + name


def dbos_config(url):
    quiet = {"log_level": "ERROR", "run_admin_server": False, "enable_otlp": False}
    return {"name": "bench", "system_database_url": url, **quiet}


class Huey:
    def __init__(self, path):
        from huey import SqliteHuey

        self._huey = SqliteHuey(filename=str(path), fsync=True)
        self._task = self._huey.task(name="echo")(lambda message: message)
        assert self._huey.storage.conn.execute("PRAGMA synchronous").fetchone() == (2,)

    def life(self, message):
        self._task(message)
        task = self._huey.dequeue()
        self._huey.put_result(task.id, "completed")
        return task.args[0]

    def close(self):
        self._huey.storage.close()


class Dbos:
    """A workflow called directly, which is DBOS's quickest durable path: its queues poll."""

    def __init__(self, path, **options):
        from dbos import DBOS
        from dbos._dbos import _get_dbos_instance

        DBOS(config=dbos_config(f"sqlite:///{path}") | options)

        @DBOS.workflow()
        def echo(message):
            return message

        step, self._waiting = DBOS.step()(tool), threading.Event()

        @DBOS.workflow()
        def run(message):
            return [step(message, n) for n in range(STEPS)]

        @DBOS.workflow()
        def ask(message):
            draft = step(message, 0)
            self._waiting.set()
            return step(draft, DBOS.recv("approval"))

        DBOS.launch()
        with _get_dbos_instance()._sys_db.engine.connect() as connection:
            assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2
        self.life, self.run, self._ask = echo, run, ask

    def start_waiting(self, message):
        """Returns the function that sends the signal and gives the run's result."""
        from dbos import DBOS

        self._waiting.clear()
        handle = DBOS.start_workflow(self._ask, message)
        self._waiting.wait()

        def resume(answer):
            DBOS.send(handle.workflow_id, answer, "approval")
            return handle.get_result()

        return resume

    def close(self):
        from dbos import DBOS

        DBOS.destroy(destroy_registry=True)


class Job(Aggregate):
    def __init__(self, conversation, message):
        self.conversation = conversation
        self.message = message
        self.state = "queued"

    @event("Claimed")
    def claim(self, owner):
        self.state = "running"

    @event("Completed")
    def complete(self):
        self.state = "completed"


class Stock(Application):
    """The library as it comes. It has no queue, so the claim is told which job to load."""

    def __init__(self, path):
        super().__init__({"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(path)})
        with self.recorder.datastore.transaction(commit=False) as cursor:
            cursor.execute("PRAGMA synchronous")
            assert cursor.fetchone()[0] == 2

    def life(self, message):
        job = Job("conversation", message)
        self.save(job)
        job = self.repository.get(job.id)
        job.claim("worker")
        self.save(job)
        job = self.repository.get(job.id)
        job.complete()
        self.save(job)
        return job.message


class Procrastinate:
    """Its job manager's own three calls, without a worker's loop around them."""

    def __init__(self, url, connections):
        import procrastinate

        connector = procrastinate.PsycopgConnector(conninfo=url, min_size=connections)
        self._app = procrastinate.App(connector=connector)
        self._task = self._app.task(name="echo")(lambda message: message)
        self._succeeded = procrastinate.jobs.Status.SUCCEEDED

    async def open(self, create):
        await self._app.open_async()
        if create:
            await self._app.schema_manager.apply_schema_async()
        self._worker = await self._app.job_manager.register_worker()

    async def life(self, message):
        jobs = self._app.job_manager
        await self._task.defer_async(message=message)
        while not (job := await jobs.fetch_job(queues=None, worker_id=self._worker)):
            pass
        await jobs.finish_job(job, self._succeeded, delete_job=False)
        return job.task_kwargs["message"]

    async def close(self):
        await self._app.close_async()
