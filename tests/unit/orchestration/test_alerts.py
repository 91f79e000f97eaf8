import pickle

import pytest

import micefleet
from micefleet.demo import clinic_table
from micefleet.errors import InputError, QualityError, StoreError
from micefleet.orchestration import alerts
from micefleet.orchestration.alerts import Alert, explain, send
from micefleet.orchestration.arrival import InputLate
from micefleet.orchestration.contract import ContractBroken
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


@pytest.mark.parametrize(
    ("content", "columns", "said"),
    [
        (
            "x1,b\n1,1\n2,2\n98765,3\n,4",
            {"x1": {"levels": [1, 2]}},
            "Column 'x1' has [value withheld] in row 3",
        ),
        (
            "a,b\n" + "1,2\n" * 300 + "1,98765,3",
            {},
            "has 2 columns but 3 cells in the line [value withheld];",
        ),
        ("a,b\n" + "".join(f"{n}.5,2\n" for n in range(30)) + "r98765,2", {}, "row 31 has [value withheld];"),
        (
            "a,b\nx98765,1\ny,2\nz,3\n,4",
            {"a": {"kind": "binary"}},
            "Column 'a' has 3 levels ([value withheld])",
        ),
        (
            "a,b\nx98765,1\ny,2\ny,\n",
            {"a": {"kind": "nominal"}, "b": {"only_where": "a == 'x98764'"}},
            "no level",
        ),
    ],
)
def test_only_the_cells_are_withheld(tmp_path, content, columns, said):
    (path := tmp_path / "night.csv").write_text(content)
    with pytest.raises(InputError, match="98765") as refusal:
        micefleet.impute(path, columns=columns)
    travelled = pickle.loads(pickle.dumps(refusal.value))
    assert (str(travelled), travelled.redacted) == (str(refusal.value), refusal.value.redacted)
    assert "98765" not in explain(travelled)[1] + repr(travelled)
    assert said in explain(travelled)[1]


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


def test_a_redirect_does_not_count_as_sent(monkeypatch, caplog):
    with webhook_receiver([302] * 3) as hook:
        monkeypatch.setenv("HOOK", hook.url)
        send(Alerts(webhook_env="HOOK"), ALERT)
    assert "could not be sent to the webhook in HOOK (HTTPError 302)" in caplog.text


def test_a_chat_that_refuses_unknown_fields_gets_the_text_alone(monkeypatch):
    with webhook_receiver([400]) as hook:
        monkeypatch.setenv("HOOK", hook.url)
        send(Alerts(webhook_env="HOOK"), ALERT)
    assert hook.received[1:] == [{"text": ALERT.text}]
