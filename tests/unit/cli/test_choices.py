import pytest

from micefleet.cli.arguments import build_parser
from micefleet.cli.flags import settings_from
from micefleet.settings import Cluster, Settings


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.delenv("DASK_SCHEDULER_ADDRESS", raising=False)

    def settings(job, *flags):
        (tmp_path / "job.yaml").write_text(job)
        arguments = ["impute", "in", "out", "--config", str(tmp_path / "job.yaml"), *flags]
        return settings_from(build_parser().parse_args(arguments))

    return settings


def test_flags_are_laid_over_the_job(settings):
    job = "m: 3\nseed: 7\nmethods: {count: norm}\n"
    job += "columns: {bmi: {method: norm}, a.b: {bounds: [2027-01-01, null]}}"
    flags = ["-m", "4", "--seed", "0", "--sweeps", "6", "--method", "continuous=norm"]
    flags += ["--set", "columns.bmi.bounds=[10,80]", "--set", "columns={a.b: {kind: datetime}}"]
    assert settings(job, *flags) == Settings(
        m=4,
        sweeps=6,
        methods={"count": "norm", "continuous": "norm"},
        columns={
            "bmi": {"method": "norm", "bounds": [10, 80]},
            "a.b": {"kind": "datetime", "bounds": ["2027-01-01", None]},
        },
    )


@pytest.mark.parametrize(
    ("configured", "flags", "expected"),
    [
        ("{}", [], {"scheduler": "environment"}),
        ("{workers: 2, placement: spread}", [], {"scheduler": "environment", "placement": "spread"}),
        ("{scheduler: job}", [], {"scheduler": "job"}),
        ("{scheduler: job}", ["--scheduler", "flag"], {"scheduler": "flag"}),
        ("{scheduler: job, memory_limit: 1GB}", ["--workers", "3"], {"workers": 3, "memory_limit": 10**9}),
    ],
)
def test_which_cluster_wins(settings, monkeypatch, configured, flags, expected):
    monkeypatch.setenv("DASK_SCHEDULER_ADDRESS", "environment")
    assert settings(f"cluster: {configured}", *flags).cluster == Cluster(**expected)
