import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

from micefleet.locations import Location
from micefleet.orchestration.ledger import Ledger, turn


def enter(ledger, day):
    ledger.record(date(2027, 1, day), {"day": day})


def test_the_pointer_follows_the_newest_night(tmp_path):
    ledger = Ledger("visits", f"{tmp_path}/date={{date}}/tables")
    for day in (2, 5, 3):
        enter(ledger, day)
    assert ledger.latest() == {"day": 5}
    assert (tmp_path / "_latest" / "visits.json").exists()
    assert ledger.before(date(2027, 1, 5), 7) == [{"day": 3}, {"day": 2}]
    assert ledger.before(date(2027, 1, 9), 1) == [{"day": 5}]
    for day, left in [(5, {"day": 3}), (2, {"day": 3}), (3, None)]:
        ledger.record(date(2027, 1, day), None)
        assert ledger.latest() == left


def test_nights_published_at_once_leave_the_newest(tmp_path):
    ledger = Ledger("visits", f"{tmp_path}/{{date}}")
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda day: enter(ledger, day), range(6, 0, -1)))
    assert ledger.latest() == {"day": 6}
    assert len(ledger.before(date.max, 9)) == 6


def test_jobs_that_share_a_folder_stay_apart(tmp_path):
    visits, labs = (Ledger(name, f"{tmp_path}/{{date}}/{name}") for name in ("visits", "visits-labs"))
    enter(visits, 1)
    enter(labs, 2)
    assert (visits.latest(), labs.latest()) == ({"day": 1}, {"day": 2})


def test_an_undated_output_has_no_ledger(tmp_path):
    ledger = Ledger("visits", f"{tmp_path}/out")
    enter(ledger, 1)
    assert (ledger.latest(), list(tmp_path.iterdir())) == (None, [])


def test_a_second_run_waits_for_its_turn(tmp_path):
    folder, waiting, order = Location.parse(tmp_path), threading.Event(), []

    def second():
        with turn(folder, waiting.set):
            order.append("second")

    with ThreadPoolExecutor(1) as threads:
        with turn(folder):
            pending = threads.submit(second)
            assert waiting.wait(60)
            order.append("first")
        pending.result()
    assert order == ["first", "second"]
