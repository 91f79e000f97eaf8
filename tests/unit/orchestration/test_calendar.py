import asyncio
from datetime import UTC, date, datetime, timedelta

import pytest

from micefleet import InputError
from micefleet.orchestration.calendar import backfill_dates, date_of
from micefleet.settings.job import Job


def scheduled(cron, timezone="UTC", days_back=0):
    return Job(output="out/{date}", schedule={"cron": cron, "timezone": timezone, "days_back": days_back})


def test_the_date_is_that_of_the_schedules_zone():
    moment = datetime(2027, 1, 1, 23, 30, tzinfo=UTC)
    assert date_of(Job(), moment) == date(2027, 1, 1)
    assert date_of(scheduled("30 0 * * *", "Europe/Amsterdam"), moment) == date(2027, 1, 2)
    assert date_of(scheduled("30 0 * * *", "Europe/Amsterdam", days_back=2), moment) == date(2026, 12, 31)


@pytest.mark.parametrize(
    "zone", ["Europe/Amsterdam", "America/Santiago", "America/Nuuk", "Australia/Lord_Howe"]
)
@pytest.mark.parametrize("cron", ["0 0 * * *", "30 0 * * *", "15 2 * * *", "30 23 * * *"])
def test_prefects_firings_do_every_date_of_a_year_once(zone, cron):
    from prefect.server.schemas.schedules import CronSchedule

    firings = asyncio.run(
        CronSchedule(cron=cron, timezone=zone).get_dates(365, datetime(2027, 1, 1, tzinfo=UTC))
    )
    dates = [date_of(scheduled(cron, zone, days_back=1), firing) for firing in firings]
    assert dates == [dates[0] + timedelta(days=day) for day in range(365)]


def test_a_backfill_does_the_dates_that_the_schedule_would_have():
    first, last = date(2027, 1, 1), date(2027, 1, 14)
    assert len(backfill_dates(Job(output="out/{date}"), first, last)) == 14
    assert len(backfill_dates(scheduled("0 0 * * *"), first, last)) == 14
    sundays = [date(2027, 1, 3), date(2027, 1, 10)]
    assert backfill_dates(scheduled("0 2 * * MON", days_back=1), first, last) == sundays


@pytest.mark.parametrize(
    ("job", "last", "cause"),
    [
        (Job(output="out/{date}"), date(2026, 1, 1), "swap the dates"),
        (Job(output="out/{date}"), date(2127, 1, 1), "past the limit"),
        (Job(output="out"), date(2027, 1, 3), "Every date"),
        (scheduled("0 2 20 * *"), date(2027, 1, 3), "no run for any date"),
    ],
)
def test_impossible_backfills_are_refused(job, last, cause):
    with pytest.raises(InputError, match=cause):
        backfill_dates(job, date(2027, 1, 1), last)
