"""Give a Kubernetes Deployment of Dask workers its replicas while the scheduler is in use, and none between.

It reads the scheduler's metrics, so it needs no certificate with which it could run code on the cluster.
Dask's own adaptive scaling counts tasks, and would retire workers that hold a run's blocks between two tasks.
"""

import argparse
import json
import logging
import os
import re
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from micefleet import logs

_POLL_SECONDS = 3
_DEMAND = re.compile(
    r'^dask_scheduler_(?:clients|tasks\{state="(?:waiting|queued|no-worker|processing)"\}) (\S+)$', re.M
)
log = logging.getLogger("micefleet")


def _fetch(request: Request, trust: ssl.SSLContext | None = None) -> str:
    # Both peers are inside the cluster, where a proxy cannot reach.
    with build_opener(ProxyHandler({}), HTTPSHandler(context=trust)).open(request, timeout=30) as answer:
        return answer.read().decode()


def in_use(metrics_url: str) -> bool:
    """Whether a client is connected or a task is unfinished. A run is a client from start to end."""
    counts = _DEMAND.findall(_fetch(Request(metrics_url)))
    if not counts:
        raise OSError(f"{metrics_url} does not give a Dask scheduler's metrics")
    return any(map(float, counts))


@dataclass
class Deployment:
    api: str
    #: The folder in which Kubernetes gives a pod its token, its namespace and the API's certificate.
    account: Path
    name: str

    def replicas(self, new: int | None = None) -> int:
        namespace = (self.account / "namespace").read_text()
        request = Request(
            f"{self.api}/apis/apps/v1/namespaces/{namespace}/deployments/{self.name}/scale",
            None if new is None else json.dumps({"spec": {"replicas": new}}).encode(),
            {
                # Read each time, since Kubernetes renews it.
                "Authorization": f"Bearer {(self.account / 'token').read_text()}",
                "Content-Type": "application/merge-patch+json",
                "User-Agent": "micefleet-autoscaler",
            },
            method="GET" if new is None else "PATCH",
        )
        try:
            scale = _fetch(request, ssl.create_default_context(cafile=self.account / "ca.crt"))
        except HTTPError as error:
            if error.code in (401, 403, 404):
                raise SystemExit(
                    f"Kubernetes answered {error.code} for the scale of the Deployment {self.name}; "
                    "check that it exists, and the autoscaler's Role and RoleBinding."
                ) from None
            raise
        return json.loads(scale)["spec"].get("replicas", 0)


@dataclass
class Autoscaler:
    in_use: Callable[[], bool]
    workers: Deployment
    replicas: int
    idle_seconds: float
    _idle_since: float | None = None

    def step(self, now: float) -> None:
        try:
            current = wanted = self.workers.replicas()
            if self.in_use():
                self._idle_since, wanted = None, max(current, self.replicas)
            elif not current:
                # Workers that someone else starts get the full time, as when Helm is removing this process.
                self._idle_since = None
            elif self._idle_since is None:
                self._idle_since = now
            elif now - self._idle_since >= self.idle_seconds:
                wanted = 0
            if wanted != current:
                log.info("Scaled the workers from %d to %d", current, self.workers.replicas(wanted))
        except (OSError, HTTPException) as error:
            # A scheduler that does not answer may be a busy one.
            self._idle_since = None
            log.warning("Leaving the workers as they are, with no answer from Dask or Kubernetes: %s", error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {
        "metrics": str,
        "account": Path,
        "deployment": str,
        "replicas": int,
        "idle-minutes": float,
    }.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    options = parser.parse_args()
    logs.configure()
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    api = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    workers = Deployment(api, options.account, options.deployment)
    scaler = Autoscaler(lambda: in_use(options.metrics), workers, options.replicas, 60 * options.idle_minutes)
    log.info("Scaling %s between 0 and %d", options.deployment, options.replicas)
    while True:
        scaler.step(time.monotonic())
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main()
