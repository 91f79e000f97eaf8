"""Delta and Iceberg input against the same rows in Parquet, and the size of each export."""

import functools

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import Field, Schema, convert_to_deltalake
from pyiceberg.catalog.sql import SqlCatalog

import micefleet
from benchmarks import measure, tables
from benchmarks.report import WORK, Figure, parser_for, run_parts
from benchmarks.scaling import WORKER_MB
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.settings import Settings
from micefleet.tables import open_source, profile, read_stripe
from micefleet.tables.cache import CACHE
from micefleet.tables.layouts import LAYOUTS

FORMATS = ("parquet", "delta", "iceberg")
ROWS_PER_FILE = 500_000
NIGHT = "2027-01-01"


def partition(options, shape, rows, format):
    """One night's partition. Every format has the very same Parquet, so only the table's own cost differs."""
    plain = tables.prepared(shape, rows * options.scale, options.generator)
    root = plain.with_name(f"{plain.stem}-{format}")
    folder = root / ("data" if format == "iceberg" else "") / f"date={NIGHT}"
    if (done := root.with_name(f"{root.name}.done")).exists():
        return folder
    measure.emptied(root)
    folder.mkdir(parents=True)
    for number, batch in enumerate(pq.ParquetFile(plain).iter_batches(ROWS_PER_FILE)):
        table = pa.table(batch.columns, batch.schema.names)
        if format == "iceberg":
            table = table.append_column("date", pa.repeat(NIGHT, len(table)))
        text = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
        pq.write_table(table, folder / f"part-{number:05}.parquet", use_dictionary=text)
    if format == "delta":
        convert_to_deltalake(root, partition_by=Schema([Field("date", "string")]), partition_strategy="hive")
    if format == "iceberg":
        with SqlCatalog("benchmark", uri="sqlite:///:memory:") as catalog:
            catalog.create_namespace("db")
            made = catalog.create_table("db.night", table.schema, str(root))
            made.update_spec().add_identity("date").commit()
            made.add_files([str(path) for path in sorted(folder.iterdir())])
    done.touch()
    return folder


def read(path):
    """Both passes that a run makes over its input."""
    CACHE.clear()
    settings, mapper = Settings(), ThreadWorkers().map
    source = open_source(path, settings, mapper)
    schema = profile(source, settings, mapper)
    for _ in mapper(functools.partial(read_stripe, schema=schema, settings=settings), source.parts()):
        pass


def reading(options):
    for shape in ("continuous", "strings"):
        first = None
        for format in FORMATS:
            read(path := partition(options, shape, 2e6, format))
            alone = measure.seconds(functools.partial(read, path), options.repeats)
            whole = measure.impute(path, options.m, options.sweeps, repeats=options.repeats).seconds
            first = first or (alone, whole)
            yield {
                "table": shape,
                "format": format,
                "reading": Figure(alone, " s"),
                "against Parquet": Figure(alone / first[0], "x", at_most=1.3),
                "whole command": Figure(whole, " s"),
                "against Parquet's": Figure(whole / first[1], "x", at_most=1.3),
            }


def memory(options):
    for format in FORMATS[1:]:
        path = partition(options, "continuous", 20e6, format)
        usage = measure.impute(path, 2, 2, "--workers", 2, "--memory-limit", "1GB")
        measure.emptied(measure.STORE)
        workers = [mb for mb in usage.children_mb if mb > WORKER_MB]
        yield {
            "format": format,
            "seconds": usage.seconds,
            "client": Figure(usage.main_mb, " MB", at_most=500),
            "largest worker": Figure(max(workers), " MB", at_most=1000),
            "workers replaced": Figure(len(workers) - 2, at_most=0),
        }


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def exports(options):
    source = partition(options, "strings", 500_000, "parquet")
    measure.impute(source, 5, options.sweeps)
    run, given = micefleet.open(measure.STORE), megabytes(source)

    def row(what, size, seconds=None):
        return {
            "at m = 5": what,
            "MB": size,
            "against the source": Figure(size / given, "x"),
            "seconds": seconds,
        }

    yield row("source", given)
    yield row("store", megabytes(measure.STORE))
    for format, layout in [
        *(("parquet", each) for each in LAYOUTS),
        ("delta", "cells"),
        ("iceberg", "cells"),
    ]:
        folder = measure.emptied(WORK / "export")
        seconds = measure.seconds(functools.partial(run.export, folder, format, layout=layout))
        yield row(f"{layout}, {format}", megabytes(folder), seconds)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (reading, memory, exports)}
    parser = parser_for(__doc__, parts)
    parser.add_argument("-m", type=int, default=4)
    parser.add_argument("--sweeps", type=int, default=10)
    run_parts("lakehouse", parts, parser)
