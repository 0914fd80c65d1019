"""Real servers for the tests, on loopback, in temporary folders."""

import contextlib
import glob
import http.client
import json
import os
import pwd
import random
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit


def is_postgres(url):
    return str(url).startswith("postgresql://")


def free_port():
    return _lasting_ports(1)[0]


def _lasting_ports(count):
    """Below the ports that the kernel gives out, so that none is taken during a restart."""
    ports = []
    for port in random.SystemRandom().sample(range(15000, 32000), 1000):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError("no free ports")


def eventually(condition, timeout=30, what="the condition"):
    """Wait for another thread or process. Returns the condition's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)
    return result


class Postgres:
    """PostgreSQL, run as an unprivileged user: the one on PATH, or else Debian's."""

    PASSWORD = "dummy-secret"

    @staticmethod
    def programs():
        found = shutil.which("pg_ctl") or max(
            glob.glob("/usr/lib/postgresql/*/bin/pg_ctl"), default=None
        )
        return found and Path(found).resolve().parent

    def __init__(self, programs=None, standby_of=None, port=None, syncs=False):
        """A crash of the server alone loses nothing that is unsynced, so only benchmarks sync."""
        self._fsync = "on" if syncs else "off"
        self._programs = Path(programs or self.programs())
        self.pooler = None
        self.folder = Path(tempfile.mkdtemp(prefix="ebb-postgres-"))
        self.port = port or _lasting_ports(1)[0]
        self.url = f"postgresql://ebb:{self.PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._user = {}
        (self.folder / "password").write_text(self.PASSWORD)
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        if standby_of:
            self._run("pg_basebackup", "-d", standby_of.url, "-R", "-N", "-c", "fast")
        else:
            self._run(
                "initdb", "-U", "ebb", "-A", "md5", "--pwfile=password", "-E", "UTF8", "--no-sync"
            )
        self.start()

    def _run(self, program, *args):
        command = [self._programs / program, "-D", self.folder / "data", *args]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **self._user)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder} -N 300 -c fsync={self._fsync}"
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", options)

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash: the next start recovers from the WAL."""
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    def promote(self):
        self._run("pg_ctl", "promote", "-w")

    def new_url(self, direct=False):
        """A store of its own, in a new schema."""
        server = self if direct else self.pooler or self
        return f"{server.url}?schema=test_{os.urandom(6).hex()}"

    def close(self):
        if self.pooler:
            self.pooler.close()
        with contextlib.suppress(subprocess.CalledProcessError):
            self.stop("immediate")
        shutil.rmtree(self.folder)


class PgBouncer:
    """PgBouncer in transaction mode, in front of a server."""

    _server_ports = {}  # noqa: RUF012

    @staticmethod
    def program():
        return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")

    @classmethod
    def bypass(cls, url):
        """The same URL, but straight to the server."""
        port = urlsplit(url).port
        return url.replace(f":{port}/", f":{cls._server_ports.get(port, port)}/")

    def __init__(self, server, connections=40):
        (self.port,) = _lasting_ports(1)
        self._server_ports[self.port] = server.port
        self._server = server
        self.url = self.before(server.url)
        users, settings = (server.folder / f"{self.port}.{kind}" for kind in ("users", "ini"))
        users.write_text(f'"ebb" "{server.PASSWORD}"\n')
        options = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "md5",
            "auth_file": users,
            "auth_user": "ebb",
            "pool_mode": "transaction",
            "default_pool_size": connections,
            "max_client_conn": 500,
            "server_round_robin": 1,  # so that a client seldom gets the same connection twice
        }
        settings.write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n[pgbouncer]\n"
            + "".join(f"{name} = {value}\n" for name, value in options.items())
        )
        log = server.folder / f"{self.port}.log"
        with open(log, "wb") as output:
            self._process = subprocess.Popen(
                [self.program(), settings], cwd=server.folder, stderr=output, **server._user
            )

        def listens():
            assert self._process.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        eventually(listens, what="PgBouncer")

    def before(self, url):
        """The same URL, but through this pooler."""
        return self.bypass(url).replace(f":{self._server.port}/", f":{self.port}/")

    def close(self):
        self._process.kill()
        self._process.wait()
        del self._server_ports[self.port]


class Seaweed:
    """SeaweedFS as an S3 server, with one bucket."""

    BUCKET = "ebb"
    KEY = "dummy-key"
    SECRET = "dummy-s3-secret"

    @staticmethod
    def program():
        return shutil.which("weed")

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ebb-seaweed-"))
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        self.ports = dict(zip(names, _lasting_ports(len(names)), strict=True))
        # All of them explicit, or a client would ask a cloud metadata service for the rest.
        self.environment = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self.KEY,
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
        }
        identity = {
            "name": "ebb",
            "credentials": [{"accessKey": self.KEY, "secretKey": self.SECRET}],
            "actions": ["Read", "Write", "List"],
        }
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._processes = {}
        try:
            self._start_storage()
            self.start()
        except BaseException:
            self.close()
            raise

    def _start_storage(self):
        options = {name: port for name, port in self.ports.items() if not name.startswith("s3")}
        options |= {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            "filer": "true",
            "filer.localSocket": self.folder / "filer.sock",
        }
        self._spawn("server", options)
        # The first write makes the bucket. The master holds the second until it is 15 s old.
        for name in ("first", "second"):
            self._await("filer", "PUT", f"/buckets/{self.BUCKET}/{name}", bytes(4096))

    def start(self):
        """Starts the S3 gateway, unless it is running."""
        if "s3" not in self._processes:
            options = {
                "filer": f"127.0.0.1:{self.ports['filer.port']}.{self.ports['filer.port.grpc']}",
                "port": self.ports["s3.port"],
                "port.grpc": self.ports["s3.port.grpc"],
                "port.iceberg": 0,
                "localSocket": self.folder / "s3.sock",
                "config": self.folder / "s3.json",
                "iam": "false",
            }
            self._spawn("s3", options)
            self._await("s3", "GET", "/status")

    def stop(self, command="s3"):
        """Kills the gateway, which cuts the requests in flight. The objects stay."""
        if process := self._processes.pop(command, None):
            process.kill()
            process.wait()

    def _spawn(self, command, options):
        flags = [f"-{name}={value}" for name, value in {**options, "ip.bind": "127.0.0.1"}.items()]
        with open(self.folder / "log", "ab") as log:
            self._processes[command] = subprocess.Popen(
                [self.program(), command, *flags],
                cwd=self.folder,
                env={"HOME": str(self.folder)},
                stdout=log,
                stderr=log,
            )

    def _await(self, part, *request):
        def answers():
            for process in self._processes.values():
                assert process.poll() is None, (self.folder / "log").read_text()[-2000:]
            web = http.client.HTTPConnection("127.0.0.1", self.ports[f"{part}.port"], timeout=60)
            with contextlib.suppress(OSError), contextlib.closing(web):
                web.request(*request)
                return web.getresponse().status < 300

        eventually(answers, 120, f"SeaweedFS's {part}")

    def new_url(self):
        """A prefix of its own."""
        return f"s3://{self.BUCKET}/test-{os.urandom(6).hex()}"

    def close(self):
        for command in list(self._processes):
            self.stop(command)
        shutil.rmtree(self.folder)
        for name, port in self.ports.items():  # no option moves these sockets
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(True)
