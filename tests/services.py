"""Real servers for tests: on loopback, with telemetry off and dummy credentials, and ended by their ids.

Each context manager gives an object whose `environment` tells a client how to reach the server.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "MINIO_UPDATE": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "AWS_EC2_METADATA_DISABLED": "true",
}
ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"
POSTGRES_PASSWORD = "dummy-postgres-password"
_INHERITED_SERVICES = ("AWS_", "AZURE_", "GOOGLE_", "PREFECT_", "DASK_", "MICEFLEET_", "PG")


def clean_environment(*additions):
    """This process's environment without any real service's address or credentials, plus the additions."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_INHERITED_SERVICES)
    }
    for addition in (QUIET, *additions):
        environment.update(addition or {})
    return environment


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, what, seconds=180):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(0.1)
    return value


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


class Process:
    """A command in a process group and a folder of its own. As a context manager, it is killed on exit."""

    def __init__(self, command, environment=None, user=None):
        self.command = [str(part) for part in command]
        self.environment, self.user = clean_environment(environment), user
        self.folder = Path(tempfile.mkdtemp(prefix="micefleet-test-"))
        self.start()

    def start(self):
        """Start the command, or start it again after `kill`."""
        with (self.folder / "log").open("ab") as log:
            self.popen = subprocess.Popen(
                self.command,
                env=self.environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                user=self.user,
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def wait_until(self, condition, what, seconds=180):
        """Like `wait_until`, but fails with the log, and at once if the process ends first."""

        def met():
            ended = self.popen.poll() is not None
            if not (value := condition()) and ended:
                raise RuntimeError(f"{self.command} ended before {what}:\n{self.log[-4000:]}")
            return value

        try:
            return wait_until(met, what, seconds)
        except TimeoutError as error:
            error.add_note(self.log[-4000:])
            raise

    def kill(self):
        """SIGKILL the process and its children."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()

    @contextmanager
    def paused(self):
        os.killpg(self.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.pid, signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass
class Server:
    process: Process
    port: int
    url: str
    environment: dict


@contextmanager
def s3_server(bucket="lake", minio=False):
    """An S3 server with one empty bucket. MinIO must be on the PATH; unlike moto, it survives a restart."""
    import boto3

    port = free_port()
    url = f"http://127.0.0.1:{port}"
    if minio:
        console = f"127.0.0.1:{free_port()}"
        command = ["minio", "server", "data", "--address", f"127.0.0.1:{port}", "--console-address", console]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    with Process(command, {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}) as process:
        process.wait_until(lambda: answers(url + "/minio/health/cluster" * minio), "the S3 server was up")
        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1")
        session.client("s3", endpoint_url=url).create_bucket(Bucket=bucket)
        yield Server(process, port, url, {**keys, "AWS_ENDPOINT_URL": url, "AWS_REGION": "us-east-1"})


@contextmanager
def postgres_server():
    """PostgreSQL from the PATH, with an empty database. `url` holds the password."""
    port = free_port()
    # It refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="micefleet-test-") as home:
        Path(home, "password").write_text(POSTGRES_PASSWORD)
        if user:
            for path in (home, Path(home, "password")):
                shutil.chown(path, user)
        create = ["initdb", "data", "--username=postgres", "--pwfile=password", "--auth=scram-sha-256"]
        create += ["--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run(create, cwd=home, user=user, check=True, stdout=subprocess.DEVNULL)
        command = ["postgres", "-D", f"{home}/data", "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with Process([*command, "--timezone=UTC"], user=user) as process:
            process.wait_until(lambda: "ready to accept connections" in process.log, "PostgreSQL was up")
            url = f"postgresql://postgres:{POSTGRES_PASSWORD}@127.0.0.1:{port}/postgres"
            client = {"PGHOST": "127.0.0.1", "PGPORT": str(port), "PGPASSWORD": POSTGRES_PASSWORD}
            try:
                yield Server(process, port, url, client | {"PGUSER": "postgres", "PGDATABASE": "postgres"})
            finally:
                # Its children have sessions of their own. This ends them, and frees their shared memory.
                process.popen.send_signal(signal.SIGQUIT)
                process.popen.wait(30)


@dataclass
class DaskCluster:
    scheduler: Process
    port: int
    worker_environment: dict
    stack: ExitStack
    workers: list = field(default_factory=list)

    @property
    def address(self):
        return f"tcp://127.0.0.1:{self.port}"

    @property
    def environment(self):
        return {"DASK_SCHEDULER_ADDRESS": self.address}

    def add_workers(self, count=1, memory_limit="2GB"):
        """Start workers without a nanny, so that `pid` is the worker itself and a killed one stays dead."""
        command = [sys.executable, "-m", "distributed.cli.dask_worker", self.address, "--host", "127.0.0.1"]
        command += ["--nthreads", 1, "--memory-limit", memory_limit, "--local-directory", "scratch"]
        command += ["--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        added = [self.stack.enter_context(Process(command, self.worker_environment)) for _ in range(count)]
        for worker in added:
            worker.wait_until(lambda worker=worker: "Registered to" in worker.log, "the worker had joined")
        self.workers += added
        return added


@contextmanager
def dask_cluster(workers=2, environment=None, memory_limit="2GB"):
    """A scheduler and single-threaded workers. `environment` is theirs: an S3 server's, for example."""
    port = free_port()
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", "127.0.0.1", "--port", port]
    command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    environment = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", **(environment or {})}
    with ExitStack() as stack:
        cluster = DaskCluster(stack.enter_context(Process(command, environment)), port, environment, stack)
        cluster.add_workers(workers, memory_limit)
        yield cluster


@contextmanager
def prefect_server(auth=None, environment=None):
    """A Prefect server with an empty database. `auth` is "user:password"."""
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", port]
    with tempfile.TemporaryDirectory(prefix="micefleet-test-") as home:
        client = {**QUIET, "PREFECT_HOME": home, "PREFECT_API_URL": url}
        own = {"PREFECT_SERVER_UI_ENABLED": "false", **(environment or {})}
        if auth:
            client["PREFECT_API_AUTH_STRING"] = own["PREFECT_SERVER_API_AUTH_STRING"] = auth
        with Process(command, client | own) as process:
            process.wait_until(lambda: answers(f"{url}/health"), "the Prefect server was up")
            yield Server(process, port, url, client)


class PrefectApi(httpx.Client):
    """A server on SQLite answers 503 when two writes meet, and expects to be asked again."""

    def __init__(self, url, auth):
        super().__init__(base_url=url, auth=auth, timeout=60)

    def request(self, *arguments, **options):
        ask = partial(super().request, *arguments, **options)
        answer = wait_until(lambda: (reply := ask()).status_code != 503 and reply, "Prefect's database", 60)
        return answer.raise_for_status()


@dataclass
class Webhook:
    port: int
    url: str
    #: The JSON body of every POST so far.
    received: list


@contextmanager
def webhook_receiver(statuses=()):
    """A receiver on a thread of this process. It answers with `statuses` in turn, and then with 200."""
    received, pending = [], list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(pending.pop(0) if pending else 200)
            self.send_header("Location", self.path)
            self.end_headers()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield Webhook(server.server_port, f"http://127.0.0.1:{server.server_port}/dummy-token", received)
        finally:
            server.shutdown()
