from pathlib import Path
from types import SimpleNamespace

import pytest

from micefleet import InputError
from micefleet.orchestration import artifacts
from micefleet.orchestration.artifacts import as_text
from micefleet.orchestration.server import prefect_server
from micefleet.settings.job import Job
from tests.services import wait_until


def test_prefect_loads_the_entry_point_and_no_parameter_changes_the_job():
    from prefect.flows import load_flow_from_entrypoint

    flow = load_flow_from_entrypoint(f"{Path(__file__).parents[3]}/flows/nightly.py:nightly")
    assert (flow.name, list(flow.parameters.properties)) == ("micefleet", ["date", "overwrite"])


def test_remote_workers_need_a_server_that_they_can_reach():
    from prefect.settings import PREFECT_API_URL, temporary_settings

    server = prefect_server([Job(cluster={"scheduler": "tcp://dask.invalid:8786"})])
    with (
        temporary_settings({PREFECT_API_URL: None}),
        pytest.raises(InputError, match="set PREFECT_API_URL"),
        server,
    ):
        pass


def test_names_in_artifacts_make_no_markup():
    from markdown_it import MarkdownIt

    for name in ["![x](y)", "<img src=x>", "*a* _b_ `c`", "pain[T.mild]", "a &amp; b"]:
        (piece,) = MarkdownIt().parseInline(as_text(name))[0].children
        assert (piece.type, piece.content) == ("text", name)
    assert as_text("y ~ age_group + pain[T.mild]") == "y ~ age_group + pain[T.mild]"


def test_progress_is_logged_while_prefect_takes_no_artifact(monkeypatch):
    def refuse(*_):
        raise OSError

    monkeypatch.setattr(artifacts, "create_progress_artifact", refuse)
    monkeypatch.setattr(artifacts, "_UPDATE_SECONDS", 0.01)
    night, lines = SimpleNamespace(job=Job(name="visits"), date="2027-01-01"), []
    with artifacts.progress_bar(night, lambda *line: lines.append(line)) as progress:
        progress("Imputing", 1, 4)
        assert wait_until(lambda: lines, "a line", 10) == [("Imputing", 1, 4)]
