import pandas as pd
import pytest

import micefleet
from micefleet.demo import clinic_table
from micefleet.errors import InputError, QualityError, StoreError
from micefleet.orchestration import alerts
from micefleet.orchestration.alerts import Alert, explain, send
from micefleet.orchestration.checks import ContractBroken
from micefleet.orchestration.night import InputLate
from micefleet.settings.job import Alerts
from tests.services import webhook_receiver

ALERT = Alert("visits", "2027-01-01", "gate-failed", "Column '<!channel>' jumped.")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(alerts, "_PAUSES", (0, 0, 0))


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (InputLate, "input-late"),
        (ContractBroken, "contract-broken"),
        (InputError, "input-refused"),
        (QualityError, "gate-failed"),
        (StoreError, "run-failed"),
        (KeyError, "run-failed"),
    ],
)
def test_errors_have_their_kind_and_no_secret(monkeypatch, error, kind):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    found, message = explain(error("Refused with dummy-secret."))
    assert found == kind
    assert "dummy-secret" not in message


@pytest.mark.parametrize("value", ["Jane Roe", "O'Roe", 'O\'Roe "Jane"', "Roe) 4", "Roe " * 40])
def test_a_refused_cell_stays_out_of_the_alert(value):
    table = clinic_table(50).astype({"pain": object})
    table.loc[37, "pain"] = value
    with pytest.raises(InputError, match="Roe") as refusal:
        micefleet.impute(table, columns={"pain": {"levels": ["none", "mild", "moderate", "severe"]}})
    message = explain(refusal.value)[1]
    assert "Roe" not in message
    assert "Column 'pain'" in message
    assert "declared levels" in message


def test_numbers_stay_out_of_the_alert_and_paths_stay_in():
    with pytest.raises(InputError, match="98765") as refusal:
        micefleet.impute(pd.DataFrame({"x1": [1, 2, 98765, None]}), columns={"x1": {"levels": [1, 2]}})
    assert "98765" not in explain(refusal.value)[1]
    error = InputError("Cannot read s3://lake/date=2027-01-01/a.csv (line: Jane,Roe (x)); repair it.")
    assert explain(error, ["s3://lake/date=2027-01-01/"])[1].startswith(
        "Cannot read s3://lake/date=2027-01-01/a.csv ...; repair it."
    )


def test_an_unexpected_error_gives_only_its_type():
    assert "Roe" not in explain(KeyError("Jane Roe"))[1]


def test_the_webhook_is_tried_again_and_gets_inert_text(monkeypatch):
    with webhook_receiver([500]) as hook:
        monkeypatch.setenv("HOOK", hook.url)
        send(Alerts(webhook_env="HOOK"), ALERT)
    assert len(hook.received) == 2
    assert hook.received[1]["message"] == ALERT.message
    assert (
        hook.received[1]["text"]
        == "micefleet visits 2027-01-01: gate-failed. Column '&lt;!channel&gt;' jumped."
    )


def test_a_broken_webhook_is_logged_without_its_url(monkeypatch, caplog):
    with webhook_receiver([403] * 3) as hook:
        monkeypatch.setenv("HOOK", hook.url)
        send(Alerts(webhook_env="HOOK"), ALERT)
    assert "could not be sent to the webhook in HOOK (HTTPError 403)" in caplog.text
    assert "dummy-token" not in caplog.text
