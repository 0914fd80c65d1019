"""Stands between a store and the test's PostgreSQL, and reads or delays their messages."""

import asyncio
import contextlib
import re
import selectors
import socket
import threading
from urllib.parse import urlsplit

from tests.support import python

_UPKEEP = re.compile(r"SET (?!LOCAL)|SELECT \(extract\(epoch FROM clock_timestamp[^,]*$")


def _messages(stream):
    while len(head := stream.read(5)) == 5:
        yield head + stream.read(int.from_bytes(head[1:]) - 4)


class Link:
    """One connection. `batch` holds the client's messages since its last Sync."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.batch = b""
        self.trips = []

    def forward(self):
        batch, self.batch = self.batch, b""
        self.server.sendall(batch)

    def cut_client(self):
        self.client.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    def __init__(self, url):
        self._port = port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        here = f":{self._listener.getsockname()[1]}/"
        self.url = url.replace(f":{port}/", here) + "&sslmode=disable&gssencmode=disable"
        self.trips = []  # the statements of each round trip
        self.drop_notices = False
        self.refusing = False
        self.delays_lone_commits = False  # until the client's next request
        self._hooks = []
        self._links = []
        self._mute = set()
        self._answered = threading.Event()
        self.reading = threading.Event()  # clear it, and the client seems to take no answers
        self.reading.set()
        self._thread(self._accept)

    def at_commit(self, hook, skip=0):
        """`hook(link)` gets the next COMMIT of a write, before the server does."""
        self._hooks += [None] * skip + [hook]

    @property
    def fired(self):
        return not self._hooks

    def count(self):
        """Less the trips that depend on timing: a pool's new connections, and the clock's."""
        trips = [trip for trip in self.trips if not any(map(_UPKEEP.match, trip))]
        return len(trips) - 2 * sum("SELECT pg_backend_pid()" in trip for trip in trips)  # + COMMIT

    def trips_of(self, write):
        """The round trips of the transaction that logs `write`, from the lock to the commit."""

        def having(statement, trips):
            return [n for n, trip in enumerate(trips) if statement in str(trip)]

        for link in self._links:
            link.trips.clear()
        write()
        (trips,) = (link.trips for link in self._links if having("INTO events", link.trips))
        trips = trips[having("pg_advisory", trips[: having("INTO events", trips)[0]])[-1] :]
        return trips[: having("COMMIT'", trips)[0] + 1]

    def lose_request(self, link):
        link.cut()

    def lose_answer(self, link):
        self._answered.clear()
        self._mute.add(link)
        link.forward()
        assert self._answered.wait(30)
        link.cut()

    def close(self):
        self.reading.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut_all()

    def cut_all(self):
        for link in self._links:
            link.cut()

    def _thread(self, work, *args):
        def run():
            with contextlib.suppress(OSError):
                work(*args)

        threading.Thread(target=run, daemon=True).start()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self.refusing:
                client.close()
            else:
                self._thread(self._serve, client)

    def _serve(self, client):
        with client, socket.create_connection(("127.0.0.1", self._port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._links.append(link := Link(client, server))
            self._thread(self._answers, link)
            try:
                self._requests(link)
            finally:
                link.cut()

    def _requests(self, link):
        prepared, statements, unanswered = {}, [], []
        with link.client.makefile("rb") as stream:
            length = stream.read(4)
            link.server.sendall(length + stream.read(max(0, int.from_bytes(length) - 4)))
            for message in _messages(stream):
                link.batch += message
                kind, fields = message[:1], message[5:].split(b"\0", 2)
                if kind == b"P":
                    # Without the leading comment and the schema's name.
                    prepared[fields[0]] = re.sub(r'^/\*.*?\*/ |"\w+"\.', "", fields[1].decode())
                elif kind == b"B":
                    statements.append(prepared[fields[1]])
                elif kind == b"S":
                    if statements == ["COMMIT"] and self.delays_lone_commits:
                        statements = []
                        continue
                    # A client that does not wait for the answer makes no round trip.
                    if statements and not statements[-1].startswith(("INSERT", "UPDATE", "DELETE")):
                        self.trips.append(unanswered + statements)
                        link.trips.append(self.trips[-1])
                        unanswered = []
                    else:
                        unanswered += statements
                    writes = any(each.startswith("INSERT INTO commits") for each in statements)
                    statements = []
                    if writes and self._hooks and (hook := self._hooks.pop(0)):
                        hook(link)
                if kind not in b"PBDE":
                    link.forward()

    def _answers(self, link):
        with link.server.makefile("rb") as stream:
            for message in _messages(stream):
                self.reading.wait()
                if link in self._mute:
                    if message[:1] == b"Z":
                        self._answered.set()
                elif not (self.drop_notices and message[:1] == b"A"):
                    with contextlib.suppress(OSError):
                        link.client.sendall(message)
        link.cut()


@contextlib.contextmanager
def slow_link(url, seconds):
    """Gives the URL of a link whose round trip takes that long, however much is in flight.

    It runs in a process of its own, so that it takes no turns at the client's interpreter lock.
    """
    port = urlsplit(url).port
    code = f"from tests.postgres.proxy import relay; relay({port}, {seconds})"
    with python(code) as process:
        try:
            yield url.replace(f":{port}/", f":{int(process.stdout.readline())}/")
        finally:
            process.kill()


def relay(port, seconds):
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())  # epoll rounds up to 1 ms

    async def carry(reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**20):
                loop.call_later(seconds / 2, writer.write, data)
        loop.call_later(seconds / 2, writer.close)

    async def serve(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(from_client, to_server), carry(from_server, to_client))

    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0))
    print(server.sockets[0].getsockname()[1], flush=True)
    loop.run_forever()
