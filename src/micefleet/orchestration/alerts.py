"""Tell someone why a night was not published, without a row's value or a secret."""

import datetime
import html
import json
import logging
import os
import time
import urllib.error
import urllib.request
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from micefleet.errors import InputError, QualityError, StoreError
from micefleet.locations import without_secrets
from micefleet.orchestration.arrival import InputLate
from micefleet.orchestration.contract import ContractBroken
from micefleet.orchestration.history import link_to
from micefleet.settings.job import Alerts, Job

_PAUSES = (0, 1, 4)
log = logging.getLogger("micefleet.alerts")


@dataclass(frozen=True)
class Alert:
    job: str
    date: str
    alert: str
    message: str
    run_url: str | None = None

    @property
    def subject(self) -> str:
        return f"micefleet {self.job} {self.date}: {self.alert}"

    @property
    def text(self) -> str:
        """For chat services, which would take <...> in a column's name as a link or a mention."""
        return html.escape(f"{self.subject}. {self.message} {self.run_url or ''}".strip(), quote=False)


def explain(error: BaseException) -> tuple[str, str]:
    """An error's kind of alert, and as much of its message as is safe to send."""
    kinds = {
        InputLate: "input-late",
        ContractBroken: "contract-broken",
        QualityError: "gate-failed",
        InputError: "input-refused",
        StoreError: "run-failed",
    }
    for kind, name in kinds.items():
        if isinstance(error, kind):
            return name, without_secrets(getattr(error, "redacted", str(error)))
    return "run-failed", f"The run met an unexpected {type(error).__name__}; its log has the details."


def without_cells(error: InputError) -> InputError:
    """For a job's log, which is kept."""
    hint = " `micefleet check JOB.yaml --date D` shows the value." * (error.redacted != str(error))
    return type(error)(error.redacted + hint)


def send_for(job: Job, date: datetime.date, run_id: Any, kind: str, message: str) -> None:
    send(job.alerts, Alert(job.name, date.isoformat(), kind, message, link_to(run_id)))


def send(alerts: Alerts, alert: Alert) -> None:
    """Try every channel. One that fails is logged, and never changes the night's outcome."""
    channels = {f"the block {name}": partial(_notify, name) for name in alerts.blocks}
    if variable := alerts.webhook_env:
        if url := os.environ.get(variable, "").strip():
            channels[f"the webhook in {variable}"] = partial(_post, url)
        else:
            log.warning("The alert %s was not sent, since %s is not set", alert.alert, variable)
    for name, deliver in channels.items():
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                deliver(alert)
                break
            except Exception as error:
                # Not the error's text, which may repeat the URL.
                cause = f"{type(error).__name__} {getattr(error, 'code', '')}".strip()
        else:
            log.error("The alert %s could not be sent to %s (%s)", alert.alert, name, cause)


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """A redirected POST becomes a GET, which would count as sent."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


def _post(url: str, alert: Alert) -> None:
    if not url.startswith(("https://", "http://")):
        raise ValueError

    def post(fields: dict[str, Any]) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": "micefleet"}
        request = urllib.request.Request(url, json.dumps(fields).encode(), headers)
        urllib.request.build_opener(_NoRedirect).open(request, timeout=10).close()

    try:
        post({**asdict(alert), "text": alert.text})
    except urllib.error.HTTPError as error:
        if error.code != 400:
            raise
        # Google Chat refuses fields that it does not know.
        post({"text": alert.text})


def _notify(name: str, alert: Alert) -> None:
    from prefect.blocks.core import Block

    block: Any = Block.load(name)
    with block.raise_on_failure():
        block.notify(alert.text, subject=alert.subject)
