"""Whether job files can be run, as far as can be told without their input."""

import datetime
from collections.abc import Iterator, Sequence

from micefleet.errors import InputError, suggestion
from micefleet.grammar import Formula, Node, parse_expression, parse_formula
from micefleet.locations import Location
from micefleet.methods import method_named
from micefleet.orchestration.arrival import is_full_path
from micefleet.settings.job import Job, for_date, load_job
from micefleet.tables.exports import destination_of
from micefleet.tables.readers import check_input


def require_runnable(job: Job) -> None:
    for key in ("input", "output"):
        if getattr(job, key) is None:
            raise InputError(f"Job {job.name!r} has no {key}; add `{key}: PATH` to its file.")
    location = check_input(for_date(str(job.input), datetime.date.today()), job.read)
    if job.wait and not location and not is_full_path(job.wait.marker):
        raise InputError(f"Job {job.name!r} reads a database, which has no folder; give wait.marker in full.")
    Location.parse(str(job.output))
    for export in job.exports:
        destination_of(for_date(export.to, datetime.date.today()), export.format)
    if job.pool and job.m < 2:
        raise InputError(f"Job {job.name!r} pools analyses, which needs at least 2 imputations; raise m.")
    for method in (*job.methods.values(), *(given.method for given in job.columns.values() if given.method)):
        method_named(method)


def require_known_columns(job: Job) -> None:
    """Against the contract, if that lists every column."""
    known = job.contract.columns.keys() - job.dropped
    for key, name in _columns_named(job):
        if name in job.dropped:
            raise InputError(f"Column {name!r} has the kind drop, but {key} uses it; change one of the two.")
        if known and not job.contract.allow_new_columns and name not in known:
            raise InputError(
                f"The contract has no column {name!r}, which {key} uses; {suggestion(name, sorted(known))}"
            )


def _columns_named(job: Job) -> Iterator[tuple[str, str]]:
    yield from (("columns", name) for name in job.columns if name not in job.dropped)
    yield from (("groups", name) for name in job.groups or ())
    yield from ((key, name) for key in ("time", "by") if (name := getattr(job, key)))
    yield from (("survey", name) for name in (job.survey.columns.values() if job.survey else ()))
    yield from (("checks.unique_key", name) for name in job.checks.unique_key.columns)
    for key, analysis in job.pool.items():
        texts = (*(analysis.means or ()), *(analysis.by or ()), *filter(None, [analysis.where]))
        trees: list[Formula | Node] = [parse_formula(analysis.formula)] if analysis.formula else []
        # An odd name needs no backticks here, so only a contract can tell it from an expression.
        trees += [
            parse_expression(t) for t in texts if job.contract.columns and t not in job.contract.columns
        ]
        yield from ((f"pool.{key}", name) for tree in trees for name in tree.columns)


def load_jobs(paths: Sequence[str]) -> dict[str, Job | InputError]:
    """By path, each job or else its fault. Of two that clash, the later is at fault."""
    loaded: dict[str, Job | InputError] = {}
    for path in paths:
        try:
            require_runnable(job := load_job(path))
            for other in loaded.values():
                if isinstance(other, Job) and (job.name == other.name or job.output == other.output):
                    shared = (
                        f"the name {job.name!r}" if job.name == other.name else f"the output {job.output}"
                    )
                    raise InputError(f"Two jobs have {shared}; give each its own.")
        except InputError as error:
            loaded[path + " (again)" * (path in loaded)] = error
        else:
            loaded[path] = job
    return loaded
