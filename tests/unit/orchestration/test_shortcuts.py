import datetime
import subprocess
import sys

import pytest

from micefleet.orchestration.shortcuts import is_settled
from micefleet.settings.job import load_job
from tests import services
from tests.nights import deliver, do, gappy_table, write_job

DATE = datetime.date(2027, 1, 1)
WITHOUT_PREFECT = (
    "import sys; from micefleet.cli import main; sys.modules['prefect'] = None; sys.exit(main())"
)


def run(job, environment=None):
    command = [sys.executable, "-c", WITHOUT_PREFECT, "run", job, "--date", str(DATE)]
    return subprocess.run(
        command, env=services.clean_environment(environment), capture_output=True, text=True
    )


@pytest.fixture
def published(tmp_path):
    deliver(tmp_path, DATE)
    do(tmp_path, DATE.day)
    return write_job(tmp_path)


def test_a_published_night_answers_without_prefect(published):
    answer = run(published)
    assert (answer.returncode, "already published" in answer.stderr) == (0, True), answer.stderr


@pytest.mark.parametrize("changes", [{"m": 3}, {"seed": 1}, {"pool": {}}, {"contract": {"min_rows": 10**6}}])
def test_it_is_left_to_the_flow_once_the_job_has_changed(published, tmp_path, changes):
    assert not is_settled(load_job(write_job(tmp_path, **changes)), DATE, False)


def test_and_once_the_input_has_or_it_is_to_be_overwritten(published, tmp_path):
    assert not is_settled(load_job(published), DATE, True)
    deliver(tmp_path, DATE, gappy_table()[1:])
    assert not is_settled(load_job(published), DATE, False)


@pytest.mark.parametrize(("delivered", "alert"), [(False, "input-refused"), (True, "contract-broken")])
def test_a_refusal_alerts_without_prefect(tmp_path, delivered, alert):
    job = write_job(tmp_path, contract={"min_rows": 10**6}, alerts={"webhook_env": "HOOK"})
    if delivered:
        deliver(tmp_path, DATE)
    with services.webhook_receiver() as hook:
        answer = run(job, {"HOOK": hook.url})
        assert answer.returncode == 2, answer.stderr
        assert [(each["date"], each["alert"]) for each in hook.received] == [(str(DATE), alert)]
