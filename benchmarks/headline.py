"""The whole command `micefleet impute -m 4 --sweeps 10` beside each peer's 40 chain-sweeps on all cores.

A peer is timed on one thread, net of set-up, and credited with perfect use of the cores. Slow peers are timed
on the first rows and scaled in proportion. Error is that of one draw: see `tables.score`.
"""

import functools
import tempfile
from dataclasses import dataclass

import micefleet
from benchmarks import measure, peers, tables
from benchmarks.report import CORES, Figure, parser_for, run_parts

M, SWEEPS = 4, 10
MEMORY_MB = 2000
WARM_UP_ROWS = 100_000


@dataclass(frozen=True)
class Race:
    shape: str
    method: str | None
    rows: int
    peer: str
    peer_rows: int
    r_rows: int
    at_least: int | None = None


RACES = {
    "norm": Race("continuous", "norm", 1_000_000, "scikit-learn", 1_000_000, 100_000, 50),
    "pmm": Race("continuous", "pmm", 1_000_000, "statsmodels", 1_000_000, 100_000, 75),
    "mixed": Race("mixed", "pmm", 1_000_000, "miceforest", 100_000, 20_000, 350),
    "ordinal": Race("ordinal", "pmm", 1_000_000, "miceforest", 100_000, 10_000, 450),
    "wide": Race("wide", "norm", 100_000, "scikit-learn", 100_000, 3_000, 300),
}
#: Default runs on tables in which discovery has something to find.
LIFELIKE = {
    name: Race(name, None, 1_000_000, "miceforest", 100_000, 20_000) for name in ("curved", "grouped")
}


def serial_share(usage):
    """By Amdahl's law, from how long the cores stood idle."""
    return max(CORES * usage.seconds / usage.cpu_seconds - 1, 0) / max(CORES - 1, 1)


def compile_seconds(race, flags, options):
    """What an empty compilation cache adds to a short run."""
    table = tables.prepared(race.shape, min(race.rows, WARM_UP_ROWS) * options.scale, options.generator)
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (measure.impute(table, 1, 2, *flags, NUMBA_CACHE_DIR=cache).seconds for _ in range(2))
    return cold - warm


def contest(race, options):
    rows = round(race.rows * options.scale)
    table = tables.prepared(race.shape, rows, options.generator if race.method else None, scored=True)
    truth = tables.truth_of(table)
    flags = ["--method", f"continuous={race.method}"] if race.method else []
    measure.impute(table, 1, 2, *flags)  # fills the compilation cache
    ours = measure.impute(table, M, SWEEPS, *flags, repeats=options.repeats)
    share = serial_share(ours)
    yield {
        "contestant": "micefleet",
        "seconds": ours.seconds,
        "micefleet is faster by": None,
        "error": tables.score(truth, [micefleet.open(measure.STORE).complete(0).head(len(truth))]),
        "peak memory": Figure(ours.peak_mb, " MB", at_most=MEMORY_MB),
        "serial share": Figure(100 * share, "%", at_most=3 if race.rows >= 1_000_000 else None),
        "predicted gain, 16 and 64 cores": ", ".join(
            f"{1 / (share + (1 - share) / n):.1f}x" for n in (16, 64)
        ),
        "measured on": f"{rows:,} rows, {M} chains of {SWEEPS} sweeps, median of {options.repeats}",
        "compile seconds": compile_seconds(race, flags, options) if options.compile else None,
    }
    for peer, count, target in [
        (race.peer, race.peer_rows, race.at_least),
        (peers.R_MICE, race.r_rows, None),
    ]:
        if not peers.available(peer, options):
            yield {"contestant": peer, "micefleet is faster by": Figure(float("nan"), "x", target)}
            continue
        count = round(count * options.scale)
        run = peers.run_peer(
            peer, peers.first_rows(table, count), options, 1, options.peer_sweeps, race.method or "pmm"
        )
        seconds = run.sweep_seconds / options.peer_sweeps * M * SWEEPS / CORES * rows / count
        yield {
            "contestant": run.name,
            "seconds": seconds,
            "micefleet is faster by": Figure(seconds / ours.seconds, "x", at_least=target),
            "error": tables.score(truth, run.completed),
            "peak memory": Figure(run.peak_mb, " MB"),
            "measured on": f"{count:,} rows, 1 chain, {options.peer_sweeps} sweep(s); time scaled up",
        }


if __name__ == "__main__":
    parts = {name: functools.partial(contest, race) for name, race in (RACES | LIFELIKE).items()}
    parser = parser_for(__doc__, parts)
    parser.add_argument("--peer-sweeps", type=int, default=1, help="sweeps to time each peer for")
    parser.add_argument("--compile", action="store_true", help="also time the first run's compilation")
    run_parts("headline", parts, parser)
