"""The Prefect server that flows report to: the configured one, or a temporary one on loopback."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlsplit

from prefect.client.orchestration import get_client
from prefect.exceptions import PrefectHTTPStatusError
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_KEY, PREFECT_API_URL, temporary_settings

from micefleet.errors import InputError, StoreError
from micefleet.logs import narrated
from micefleet.orchestration.prefect_internals import send_queued_logs_and_events, server_app
from micefleet.settings.environment import with_environment
from micefleet.settings.job import Job

_START_SECONDS = 300
log = logging.getLogger("micefleet")


@contextmanager
def prefect_server(jobs: Sequence[Job], scheduling: bool = False) -> Iterator[None]:
    """A service waits for its server, which may be starting beside it. A single run does not."""
    if PREFECT_API_URL.value():
        _wait_for_api(_START_SECONDS if scheduling else 0)
        yield
        return
    for address in filter(None, (with_environment(job.cluster).scheduler for job in jobs)):
        if urlsplit("//" + address.rpartition("://")[2]).hostname not in ("127.0.0.1", "localhost", "::1"):
            raise InputError(
                f"The workers of {address} could not reach a Prefect server started on this machine; "
                "set PREFECT_API_URL to one that they can."
            )
    with (
        _temporary_server(scheduling) as (process, url),
        temporary_settings(
            {PREFECT_API_URL: f"{url}/api"}, restore_defaults=[PREFECT_API_KEY, PREFECT_API_AUTH_STRING]
        ),
    ):
        log.info("No Prefect server is set, so a temporary one is starting at %s", url)
        with narrated():
            _wait_for_api(_START_SECONDS, process)
        try:
            yield
        finally:
            send_queued_logs_and_events(5)


def _wait_for_api(seconds: float, process: subprocess.Popen[bytes] | None = None) -> None:
    deadline, host = time.monotonic() + seconds, urlsplit(PREFECT_API_URL.value()).netloc.rpartition("@")[2]
    with get_client(sync_client=True) as client:
        while client.api_healthcheck() is not None:
            if process and process.poll() is not None:
                raise StoreError("The temporary Prefect server did not start; its messages are above.")
            if time.monotonic() > deadline:
                raise StoreError(f"Cannot reach the Prefect server at {host}; check PREFECT_API_URL.")
            time.sleep(0.2)
        try:
            client.read_flows(limit=1)
        except PrefectHTTPStatusError as error:
            status = error.response.status_code
            setting = (
                "PREFECT_API_AUTH_STRING or PREFECT_API_KEY" if status in (401, 403) else "PREFECT_API_URL"
            )
            raise InputError(f"The Prefect server at {host} answered {status}; check {setting}.") from None


@contextmanager
def _temporary_server(scheduling: bool) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory(prefix="micefleet-prefect-") as home:
        # None of the user's Prefect settings, which could name a real database.
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")
        } | {
            "PREFECT_HOME": home,
            "PREFECT_LOGGING_LEVEL": "ERROR",
            "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT_SERVER_UI_API_URL": f"{url}/api",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": f"{home}/ui",
        }
        command = [sys.executable, "-m", __name__, str(port), "scheduling" if scheduling else "once"]
        # In a session of its own, it outlives Ctrl-C for long enough to record the run's last state.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, env=environment, cwd=home, start_new_session=True
        ) as process:
            try:
                yield process, url
            finally:
                process.kill()


def _serve(port: int, scheduling: bool) -> None:
    import uvicorn

    def end_with_parent() -> None:
        sys.stdin.read()
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    uvicorn.run(server_app(scheduling), host="127.0.0.1", port=port, log_level="critical")


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2] == "scheduling")
