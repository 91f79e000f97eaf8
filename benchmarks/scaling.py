"""How `micefleet impute` grows with rows and workers, and what it needs when the table outgrows memory."""

import functools

from benchmarks import measure, tables
from benchmarks.report import Figure, parser_for, run_parts

WORKER_MB = 100
"""A child process larger than this is a worker, not a helper of multiprocessing."""


def timed(options, rows, *flags, shape="continuous", **cluster):
    """Run once. Returns the usage, and its row for the report."""
    rows = round(rows * options.scale)
    table = tables.prepared(shape, rows, options.generator)
    settings = {"cluster": cluster} if cluster else None
    usage = measure.impute(
        table, options.m, options.sweeps, *flags, repeats=options.repeats, settings=settings
    )
    measure.emptied(measure.STORE)
    words = [shape, "-m", options.m, "--sweeps", options.sweeps, *flags, *cluster.values()]
    row = {"run": " ".join(map(str, words)), "rows": rows, "seconds": usage.seconds, "peak MB": usage.peak_mb}
    return usage, row


def memory(options, timed=timed):
    usage, row = timed(options, 20e6, "--workers", 2, "--memory-limit", "1GB")
    workers = [mb for mb in usage.children_mb if mb > WORKER_MB]
    yield row | {
        "client": Figure(usage.main_mb, " MB", at_most=500),
        "largest worker": Figure(max(workers), " MB", at_most=1000),
        "workers replaced": Figure(len(workers) - 2, at_most=0),
    }


def growth(options, timed=timed):
    (small, first), (large, second) = timed(options, 1e6), timed(options, 10e6)
    yield first
    yield second | {"time per row": Figure(large.seconds / small.seconds / 10, "x", at_most=1.3)}


def workers(options):
    run = functools.partial(timed, options, 4e6, "--workers")
    whole, row = run(2, placement="whole")
    yield row
    spread, row = run(2, placement="spread")
    yield row | {"time against the first row": Figure(spread.seconds / whole.seconds, "x", at_most=1.3)}
    alone, row = run(1, placement="whole")
    yield row | {"time against the first row": Figure(alone.seconds / whole.seconds, "x", at_least=1.7)}


def largest(options):
    yield timed(options, 50e6, shape="mixed")[1]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, growth, workers, largest)}
    parser = parser_for(__doc__, parts)
    parser.add_argument("-m", type=int, default=4)
    parser.add_argument("--sweeps", type=int, default=10)
    parser.set_defaults(repeats=1)
    run_parts("scaling", parts, parser)
