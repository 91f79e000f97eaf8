"""Tripwires that hold a Dask worker at a chosen moment, so that a kill lands exactly there.

Workers load this module as they start. They note every write and every update in a journal, and save a
checkpoint after every sweep.
"""

import http.client
import os
import re
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests import services

ROOT = Path(__file__).parents[1]
MINIO = os.environ.get("MICEFLEET_TEST_S3") == "minio"
#: MinIO is among the tools that only the slow tests have.
S3_MARKS = [pytest.mark.slow] if MINIO else []
_RELAY = """
import asyncio, sys

async def copy(reader, writer):
    try:
        while content := await reader.read(1 << 20):
            writer.write(content)
            await writer.drain()
    finally:
        writer.close()

async def connect(reader, writer):
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[2]))
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

async def main():
    await (await asyncio.start_server(connect, "127.0.0.1", int(sys.argv[1]))).serve_forever()

asyncio.run(main())
"""


def dask_setup(worker):
    from micefleet.locations import Location
    from micefleet.sampler.chain import Chain

    folder, put, update = Path(os.environ["TRIPWIRE_FOLDER"]), Location.put, Chain.update

    @contextmanager
    def noted(event):
        with suppress(FileNotFoundError):
            if re.search((folder / "armed").read_text(), event):
                sprung = (folder / "armed").rename(folder / f"sprung-{os.getpid()}")
                while sprung.exists():
                    time.sleep(0.02)
        yield
        with (folder / "journal").open("a") as journal:
            journal.write(f"{os.getpid()} {event}\n")

    def noted_put(self, key, content):
        with noted(f"put {key}"):
            put(self, key, content)

    def noted_update(self, step, sweep, repeat):
        with noted(f"update chain {self.number} sweep {sweep} {step.name}"):
            update(self, step, sweep, repeat)

    Location.put, Chain.update = noted_put, noted_update
    save_after_every_sweep(pytest.MonkeyPatch())


def save_after_every_sweep(patch):
    """Raises AttributeError if a constant has been renamed."""
    from micefleet.cluster import chains

    patch.setattr(chains, "_LEAST_SECONDS", 0)
    patch.setattr(chains, "_WORK_PER_CHECKPOINT", 0)


class Tripwire:
    def __init__(self, folder):
        # Dask only logs a failure in a worker's set-up, so it must fail here first.
        with pytest.MonkeyPatch.context() as patch:
            save_after_every_sweep(patch)
        self.folder = folder
        self.environment = {
            "TRIPWIRE_FOLDER": str(folder),
            "PYTHONPATH": str(ROOT),
            "DASK_DISTRIBUTED__WORKER__PRELOAD": "['tests.faults']",
        }

    def arm(self, pattern):
        """The first worker to reach an event that matches stops just before it."""
        (self.folder / "draft").write_text(pattern)
        (self.folder / "draft").rename(self.folder / "armed")

    def held(self):
        """The id of the process that has stopped, if one has."""
        return next((int(path.name.partition("-")[2]) for path in self.folder.glob("sprung-*")), None)

    def release(self):
        for path in self.folder.glob("sprung-*"):
            path.unlink()

    def reset(self):
        (self.folder / "armed").unlink(missing_ok=True)
        self.release()
        (self.folder / "journal").write_text("")

    def events(self, pattern="", pid=None):
        """How often each matching event has been completed."""
        lines = (line.split(" ", 1) for line in (self.folder / "journal").read_text().split("\n")[:-1])
        return Counter(event for who, event in lines if re.search(pattern, event) and pid in (None, int(who)))


@contextmanager
def ctrl_c_heard():
    """Tests that run in a shell's background ignore Ctrl-C, and so would the processes that they start."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def interruptible_s3():
    """An S3 server that this process is set up to use, and whose `process` can be killed and started again.

    moto keeps its objects in memory, so there the process is a relay in front of it.
    """
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("PATH", f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
        server = stack.enter_context(services.s3_server(minio=MINIO))
        if not MINIO:
            port = services.free_port()
            relay = stack.enter_context(services.Process([sys.executable, "-c", _RELAY, port, server.port]))
            relay.wait_until(lambda: services.listens(port), "the relay was up")
            url = f"http://127.0.0.1:{port}"
            server = services.Server(relay, port, url, server.environment | {"AWS_ENDPOINT_URL": url})
        clean = services.clean_environment(server.environment)
        for name in set(os.environ) - set(clean):
            patch.delenv(name)
        for name in (*services.QUIET, *server.environment):
            patch.setenv(name, clean[name])
        yield server


@contextmanager
def echoing_server(status):
    """Refuses every request, and quotes its headers as S3 does when it cannot check a signature."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = f"<Error><Message>{dict(self.headers)}</Message></Error>".encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Weather:
    """What a `faulty_proxy` does. Each fault is asked about a request, and gives a status or an action."""

    def __init__(self):
        self.faults, self.requests, self.struck, self.ended = [], [], [], threading.Event()

    def once(self, pattern, action, times=1):
        """`action` is a status, "stall", "stall-body", "cut", "cut-silently" or "lose-reply"."""
        left = iter(range(times))
        self.faults.append(lambda line: re.search(pattern, line) and next(left, None) is not None and action)

    def spell(self, seconds, action=503, pattern="", after=""):
        """From the first request that matches `after`."""
        began = []

        def fault(line):
            if not began and re.search(after, line):
                began.append(time.monotonic())
            return began and time.monotonic() < began[0] + seconds and re.search(pattern, line) and action

        self.faults.append(fault)


@contextmanager
def faulty_proxy(port):
    """The URL of a proxy before the server at this port of loopback, and its `Weather`."""
    weather = Weather()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
            weather.requests.append(line := f"{self.command} {self.path}")
            weather.authorization = self.headers["Authorization"]
            if action := next(filter(None, (fault(line) for fault in list(weather.faults))), None):
                weather.struck.append(line)
            if action == "stall":
                return weather.ended.wait()
            if isinstance(action, int):
                return self.reply(action, {"Content-Length": "0"}, b"")
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
                server.request(self.command, self.path, sent, dict(self.headers))
                reply = server.getresponse()
                headers, body = dict(reply.headers), reply.read()
            if action == "cut-silently":
                del headers["Content-Length"]
            if action != "lose-reply":
                self.reply(reply.status, headers, body[: len(body) // 2] if action else body)
            return action == "stall-body" and weather.ended.wait()

        def reply(self, status, headers, body):
            with suppress(OSError):
                self.send_response_only(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", weather
        finally:
            weather.ended.set()
            server.shutdown()
