"""Which date a run is for."""

from datetime import UTC, date, datetime, time, timedelta, timezone
from zoneinfo import ZoneInfo

from cronsim import CronSim

from micefleet.errors import InputError
from micefleet.settings.job import Job, is_dated

MAX_BACKFILL_DAYS = 3_660


def date_of(job: Job, scheduled: datetime) -> date:
    """The date for a run that was due at `scheduled`, however late it starts."""
    scheduled = datetime.fromtimestamp(scheduled.timestamp(), UTC)
    if job.schedule is None:
        return scheduled.date()
    zone = ZoneInfo(job.schedule.timezone)
    local = scheduled.astimezone(zone).replace(tzinfo=None)
    # A time that the clocks skipped fires an hour later, which in a few zones is past midnight.
    earlier_offset = (scheduled - timedelta(hours=1)).astimezone(zone).utcoffset()
    unshifted = scheduled.astimezone(timezone(earlier_offset or timedelta())).replace(tzinfo=None)
    if unshifted < local and _next_firing(job.schedule.cron, unshifted) == unshifted:
        local = unshifted
    return local.date() - timedelta(days=job.schedule.days_back)


def backfill_dates(job: Job, first: date, last: date) -> list[date]:
    """The dates from `first` to `last` that the schedule would have done, or all if there is none."""
    days = (last - first).days + 1
    if days < 1:
        raise InputError(f"The backfill ends on {last}, before it starts on {first}; swap the dates.")
    if days > MAX_BACKFILL_DAYS:
        raise InputError(f"A backfill of {days:,} days is past the limit of {MAX_BACKFILL_DAYS:,}; split it.")
    if not is_dated(job.output or ""):
        raise InputError(f"Every date of the backfill would write to {job.output}; put {{date}} in it.")
    dates = [first + timedelta(days=day) for day in range(days)]
    if schedule := job.schedule:
        starts = {day: datetime.combine(day + timedelta(days=schedule.days_back), time()) for day in dates}
        dates = [
            day for day, start in starts.items() if _next_firing(schedule.cron, start).date() == start.date()
        ]
    if not dates:
        raise InputError(f"The schedule has no run for any date from {first} to {last}; widen the range.")
    return dates


def _next_firing(cron: str, wall_time: datetime) -> datetime:
    return next(CronSim(cron, wall_time - timedelta(seconds=1)), datetime.max)
