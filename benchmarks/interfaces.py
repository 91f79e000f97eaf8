"""Beyond the headline: small tables, start-up, reading results, untuned shapes and model features."""

import functools
import itertools
import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import micefleet
from benchmarks import measure, peers, tables
from benchmarks.measure import MICEFLEET, STORE, emptied, seconds, watch
from benchmarks.report import CORES, WORK, Figure, parser_for, run_parts
from tests import services

M = 5
MILLION = 1_000_000
SMALL_TARGETS = {"chile": 5}
UNTUNED_ROWS = dict.fromkeys(["mixed", "few-gaps", "most-gaps", "strings", "dates"], 200_000) | {
    "many-levels": 50_000,
    "very-wide": 10_000,
}


def mixed(options, rows=MILLION):
    return tables.prepared("mixed", rows * options.scale, options.generator)


def read_case(folder):
    """A folder holds data.csv, and case.json with the kind of each column and the levels of categories."""
    columns = json.loads((folder / "case.json").read_text())["columns"]
    dtypes = {
        name: pd.CategoricalDtype(column["levels"], column["kind"] == "ordinal")
        if "levels" in column
        else float
        for name, column in columns.items()
        if column["kind"] != "id"
    }
    return pd.read_csv(folder / "data.csv", usecols=list(dtypes), dtype=dtypes)


def small(options):
    cases = {folder.name: read_case(folder) for folder in options.cases}
    for name, table in (cases or {"mixed": pd.read_parquet(tables.prepared("mixed", 500))}).items():
        call = functools.partial(micefleet.impute, table, m=M, sweeps=5)
        call()
        ours = seconds(call, options.repeats)
        row = {"table": name, "rows": len(table), "warm call": Figure(ours, " s")}
        if peers.available(peers.R_MICE, options):
            run = peers.run_peer(peers.R_MICE, table, options, M, 5, repeats=options.repeats)
            theirs = run.setup_seconds + run.sweep_seconds
            row |= {
                run.name: Figure(theirs, " s"),
                "faster by": Figure(theirs / ours, "x", SMALL_TARGETS.get(name, 1)),
            }
        yield row


def start(options):
    commands = {
        "import micefleet": [sys.executable, "-c", "import micefleet"],
        "--help": [MICEFLEET, "--help"],
    }
    for name, command in commands.items():
        usage = measure.median_run(functools.partial(watch, command), options.repeats)
        yield {"step": name, "time": Figure(usage.seconds, " s", at_most=0.5)}
    with tempfile.TemporaryDirectory() as cache:
        first = measure.impute(tables.prepared("mixed", 2000), M, 10, NUMBA_CACHE_DIR=cache)
    yield {"step": "a small run with nothing compiled", "time": Figure(first.seconds, " s", at_most=15)}


def results(options):
    table = mixed(options)
    measure.impute(table, M, 1)
    run, timed = micefleet.open(STORE), functools.partial(seconds, repeats=options.repeats)
    yield {"step": "complete", "time": Figure(timed(lambda: run.complete(0)), " s", at_most=1)}
    for family, outcome, limit in [("gaussian", "x0", 2), ("binomial", "b1", 5)]:
        call = functools.partial(run.pool, f"{outcome} ~ a0 + x1 + x2 + b0 + o0 + n0", family=family)
        yield {"step": f"pool, {family}", "time": Figure(timed(call), " s", at_most=limit)}

    completed = [pa.Table.from_pandas(run.complete(i)) for i in range(M)]
    alone = timed(lambda: [pq.write_table(each, WORK / "alone.parquet") for each in completed])
    yield _against_pyarrow("export", timed(lambda: run.export(emptied(WORK / "export"))), alone)

    text = WORK / "table.csv"
    pyarrow.csv.write_csv(pq.read_table(table), text)
    # Text does not say which categories are ordered, and both runs must fit the same models.
    columns = {
        column.name: {"kind": column.kind, "levels": column.levels}
        for column in run._stored.plan.schema.columns
        if column.categorical
    }
    from_text, from_parquet = (
        measure.impute(path, 1, 1, repeats=3 * options.repeats, settings={"columns": columns})
        for path in (text, table)
    )
    alone = timed(lambda: pyarrow.csv.read_csv(text))
    yield _against_pyarrow("CSV in place of Parquet", from_text.seconds - from_parquet.seconds, alone)


def _against_pyarrow(step, ours, alone):
    ratio = Figure(ours / alone, "x", at_most=1.5)
    return {"step": step, "time": Figure(ours, " s"), "pyarrow alone": Figure(alone, " s"), "ratio": ratio}


def routes(options):
    """Default runs through each interface, with a Prefect server and an S3 server (moto) on loopback."""
    m, sweeps = 4, 10
    script = f"import sys, micefleet; micefleet.impute(*sys.argv[1:], m={m}, sweeps={sweeps})"
    with services.prefect_server() as prefect, services.s3_server("lake") as s3:
        for shape, rows in itertools.product(["mixed", "curved", "grouped"], [2_000, 200_000]):
            table = tables.prepared(shape, rows * options.scale)
            job = measure.job_file(input=table, output=emptied(WORK / "nightly"), m=m, sweeps=sweeps)
            to_s3 = [MICEFLEET, "impute", table, f"s3://lake/{table.stem}", "-m", m, "--sweeps", sweeps]
            yield {
                "table": shape,
                "rows": rows,
                "command line": measure.impute(table, m, sweeps).seconds,
                "Python": watch([sys.executable, "-c", script, table, emptied(STORE)]).seconds,
                "to S3": watch(to_s3, **s3.environment).seconds,
                "flow": watch([MICEFLEET, "run", job], **prefect.environment).seconds,
            }


def answers(options):
    """`micefleet run` on a night that leaves nothing to do."""
    table, output = mixed(options, 200_000), emptied(WORK / "nightly")
    job = functools.partial(measure.job_file, input=table, output=output, m=2, sweeps=2)
    with services.prefect_server() as prefect:
        for server, environment in {"none": {}, "running": prefect.environment}.items():
            refusals = {
                "no input": {"input": WORK / "absent.parquet"},
                "too few rows": {"contract": {"min_rows": 10**9}},
            }
            for night, changes in refusals.items():
                seconds = watch([MICEFLEET, "run", job(**changes)], code=2, **environment).seconds
                yield {"night": night, "Prefect server": server, "time": Figure(seconds, " s", at_most=3)}
        _, again = (watch([MICEFLEET, "run", job()], **prefect.environment) for _ in range(2))
    yield {"night": "published", "Prefect server": "running", "time": Figure(again.seconds, " s", at_most=3)}


def shapes(options):
    for name, rows in UNTUNED_ROWS.items():
        table = tables.prepared(name, rows * options.scale)
        usage, layout = measure.impute(table, 4, 10), pq.read_metadata(table)
        yield {
            "shape": name,
            "rows": layout.num_rows,
            "columns": layout.num_columns,
            "seconds": usage.seconds,
            "ns per cell and chain-sweep": 1e9 * usage.seconds / (layout.num_rows * layout.num_columns * 40),
            "peak MB": usage.peak_mb,
        }


def tenfold(options):
    table = mixed(options, 100_000)
    pairs = {
        "m = 10, 100": [(table, m, 10) for m in (10, 100)],
        "200, 2,000 files": [(tables.in_files(table, count), 4, 10) for count in (200, 2000)],
    }
    for name, pair in pairs.items():
        fewer, more = (measure.impute(*arguments) for arguments in pair)
        yield {
            "runs": name,
            "seconds": f"{fewer.seconds:.1f}, {more.seconds:.1f}",
            "peak MB": f"{fewer.peak_mb:.0f}, {more.peak_mb:.0f}",
            "growth in time": Figure(more.seconds / fewer.seconds, "x", at_most=10),
        }


def forest(options):
    """Accuracy on a table that both can impute in full; time on a million rows, scaled as in the headline."""
    sweeps, peer_rows = 3, round(100_000 * options.scale)
    methods = dict.fromkeys(["continuous", "binary", "nominal"], "forest")
    scored = tables.prepared("curved", min(tables.SCORED_ROWS, peer_rows), scored=True)
    large, truth = tables.prepared("curved", MILLION * options.scale), tables.truth_of(scored)
    run = micefleet.impute(pd.read_parquet(scored), m=3, sweeps=sweeps, methods=methods)
    score = tables.score(truth, [run.complete(i) for i in range(run.m)])
    ours = measure.impute(large, CORES, sweeps, settings={"methods": methods}).seconds
    row = {"contestant": "micefleet", "score": score, "seconds": ours}
    if not options.peers:
        yield row
        return
    accuracy = peers.run_peer("miceforest", pd.read_parquet(scored), options, run.m, sweeps)
    their_score = tables.score(truth, accuracy.completed)
    theirs = (
        peers.run_peer("miceforest", peers.first_rows(large, peer_rows), options).sweep_seconds * sweeps * 10
    )
    yield row | {
        "score": Figure(score, at_most=their_score),
        "faster by": Figure(theirs / ours, "x", at_least=3),
    }
    yield {
        "contestant": f"{accuracy.name}, one sweep of a tenth scaled up",
        "score": their_score,
        "seconds": theirs,
    }


def apply(options):
    table = mixed(options)
    afresh = measure.impute(table, M, 10).seconds
    run, row = micefleet.open(STORE), peers.first_rows(table, 100)
    row = row[row.isna().any(axis=1)].head(1)
    yield {
        "step": "first call, which fits and loads the models",
        "time": Figure(seconds(lambda: run.apply(row)), " s"),
    }
    yield {"step": "one row", "time": Figure(1000 * seconds(lambda: run.apply(row), 21), " ms", at_most=50)}
    usage = watch([MICEFLEET, "apply", STORE, table, emptied(WORK / "applied.zarr")])
    yield {"step": "all rows, against imputing afresh", "time": Figure(usage.seconds, " s", at_most=afresh)}


def rules(options):
    """Bounds, skip logic and a derived column, against the table as it was before it was given them."""
    table, path = pd.read_parquet(mixed(options)), WORK / "ruled.parquet"
    level = table.b0.cat.categories[0]
    low, high = table.x0.quantile([0.05, 0.95])
    table.assign(x1=table.x1.where(table.b0 == level), total=table.x2 + table.x3).to_parquet(path)
    columns = {
        "x0": {"bounds": [low, high]},
        "x1": {"only_where": f"b0 == {level!r}", "otherwise": 0},
        "total": {"derive": "x2 + x3"},
    }
    plain, ruled = (
        measure.impute(each, 4, 10, repeats=options.repeats, settings=settings).seconds
        for each, settings in [(mixed(options), None), (path, {"columns": columns})]
    )
    yield {"plain seconds": plain, "with rules": ruled, "ratio": Figure(ruled / plain, "x", at_most=1.5)}


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (small, start, results, routes, answers, shapes, tenfold, forest, apply, rules)
    }
    parser = parser_for(__doc__, parts)
    parser.add_argument("--cases", type=Path, nargs="+", default=[], help=read_case.__doc__)
    run_parts("interfaces", parts, parser)
