"""The service's health and each job's metrics. Prefect's own endpoint would also take POST /shutdown."""

import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from micefleet.errors import InputError, StoreError
from micefleet.orchestration.ledger import Ledger
from micefleet.settings.job import Job

#: By the key in the ledger's record of the last run.
_GAUGES = {
    "last_success": ("last_success_timestamp_seconds", "When a night was last published."),
    "finished": ("last_run_timestamp_seconds", "When the last run ended."),
    "succeeded": ("last_run_succeeded", "1 if the last run published its night."),
    "seconds": ("last_run_duration_seconds", "How long the last run took."),
    "rows": ("rows", "The rows of the last run's input."),
}


def metrics(jobs: Sequence[Job], faulty: Sequence[str]) -> bytes:
    """They are read from each job's output, so they outlast a restart."""
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"micefleet_{name}", meaning, ["job_name", *labels], registry=registry)

    loaded, gauges = (
        gauge("job_loaded", "0 if the job's file is faulty."),
        {k: gauge(*g) for k, g in _GAUGES.items()},
    )
    passed = gauge("gate_passed", "0 if the last run breached the gate.", "gate")
    for name in faulty:
        loaded.labels(name).set(0)
    for job in jobs:
        loaded.labels(job.name).set(1)
        # One job's storage must not hide the others.
        with suppress(InputError, StoreError):
            last = Ledger(job.name, str(job.output)).last_run()
            for key in gauges.keys() & last.keys():
                gauges[key].labels(job.name).set(last[key] or 0)
            for gate, outcome in last.get("gates", {}).items():
                passed.labels(job.name, gate).set(outcome)
    return generate_latest(registry)


@contextmanager
def endpoint(
    address: tuple[str, int], is_healthy: Callable[[], bool], scrape: Callable[[], bytes]
) -> Iterator[None]:
    """With an empty host, on every address."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            body = scrape() if self.path == "/metrics" else b""
            self.send_response(
                200 if body else 404 if self.path != "/health" else 200 if is_healthy() else 503
            )
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    both = not address[0] and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address[0] else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family, dualstack_ipv6=both)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {address[0]}:{address[1]} ({error.strerror}); choose another."
        ) from None
    with ThreadingHTTPServer(address, Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
