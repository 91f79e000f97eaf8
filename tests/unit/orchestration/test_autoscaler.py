"""The autoscaler's decisions. tests/deploy runs it against a real Kubernetes API server."""

import distributed
import pytest

from micefleet.orchestration.autoscaler import Autoscaler, in_use
from tests.services import wait_until


class Workers:
    def __init__(self, count):
        self.count = count

    def replicas(self, new=None):
        self.count = self.count if new is None else new
        return self.count


@pytest.mark.parametrize(
    ("start", "minutes", "expected"),
    [
        (0, "..#....", "0033330"),
        (3, "...#...#", "33333333"),
        (3, "...?....", "33333330"),
        (3, "?????", "33333"),
        (0, "??#", "003"),
        (5, "##....", "555550"),
        (0, "....+...", "00001110"),
    ],
    ids=[
        "a run",
        "short pauses",
        "one lost answer",
        "a silent scheduler",
        "a late scheduler",
        "raised during a run",
        "started between runs",
    ],
)
def test_workers_go_only_after_three_minutes_known_to_be_idle(start, minutes, expected):
    """Each minute the scheduler is in use (#), idle (.) or silent (?). At +, someone adds a worker."""
    signs = iter(minutes)

    def answer():
        if (sign := next(signs)) == "?":
            raise TimeoutError
        return sign == "#"

    workers, seen = Workers(start), ""
    scaler = Autoscaler(answer, workers, replicas=3, idle_seconds=180)
    for minute in range(len(minutes)):
        workers.count += minutes[minute] == "+"
        scaler.step(60 * minute)
        seen += str(workers.count)
    assert seen == expected


def test_a_scheduler_is_in_use_while_it_has_a_client_or_an_unfinished_task():
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False}
    ) as cluster:
        url = f"http://127.0.0.1:{cluster.scheduler.http_server.port}"
        assert not in_use(f"{url}/metrics")
        with distributed.Client(cluster, set_as_default=False):
            assert in_use(f"{url}/metrics")
        wait_until(lambda: not in_use(f"{url}/metrics"), "the client to have left", seconds=30)

        with distributed.Client(cluster, set_as_default=False) as client:
            distributed.fire_and_forget(client.submit(abs, -1))
        wait_until(lambda: list(cluster.scheduler.clients) == ["fire-and-forget"], "the client to have left")
        assert in_use(f"{url}/metrics")

        with pytest.raises(OSError, match="metrics"):
            in_use(f"{url}/health")
