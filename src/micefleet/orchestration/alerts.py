"""Tell someone why a night was not published, without a row's value or a secret."""

import html
import json
import logging
import os
import re
import time
import urllib.request
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from micefleet.errors import InputError, QualityError, StoreError
from micefleet.locations import without_secrets
from micefleet.orchestration.checks import ContractBroken
from micefleet.orchestration.night import InputLate
from micefleet.settings.job import Alerts

_PAUSES = (0, 1, 4)
_QUOTED = r"""(?<!\w)b?(?:'(?:\\.|[^'\\])*(?:'|$)|"(?:\\.|[^"\\])*(?:"|$))"""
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


def explain(error: BaseException, paths: Sequence[str] = ()) -> tuple[str, str]:
    """An error's kind of alert, and as much of its message as is safe to send."""
    for kind, name in (
        (InputLate, "input-late"),
        (ContractBroken, "contract-broken"),
        (QualityError, "gate-failed"),
    ):
        if isinstance(error, kind):
            return name, without_secrets(str(error))
    if isinstance(error, InputError):
        return "input-refused", f"{_without_values(str(error), paths)} The run's log has the values."
    if isinstance(error, StoreError):
        return "run-failed", without_secrets(str(error))
    return "run-failed", f"The run met an unexpected {type(error).__name__}; its log has the details."


def _without_values(message: str, paths: Sequence[str]) -> str:
    """Messages quote a cell as text in quotes, as a number, or inside a library's words in brackets."""
    kept = [rf"(?<=[Cc]olumn ){_QUOTED}", *(re.escape(path.rstrip("/")) for path in paths)]
    pattern = rf"(?P<kept>{'|'.join(kept)})|{_QUOTED}|\(.*\)|[-+]?\d[\w.,:+-]*(?<![.,:])"
    return re.sub(pattern, lambda found: found["kept"] or "...", without_secrets(message), flags=re.DOTALL)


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


def _post(url: str, alert: Alert) -> None:
    if not url.startswith(("https://", "http://")):
        raise ValueError
    body = json.dumps({**asdict(alert), "text": alert.text}).encode()
    request = urllib.request.Request(
        url, body, {"Content-Type": "application/json", "User-Agent": "micefleet"}
    )
    urllib.request.urlopen(request, timeout=10).close()


def _notify(name: str, alert: Alert) -> None:
    from prefect.blocks.core import Block

    block: Any = Block.load(name)
    with block.raise_on_failure():
        block.notify(alert.text, subject=alert.subject)
