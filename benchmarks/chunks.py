"""What the direct path for the chunks of completed tables saves over zarr-python, in whole commands.

It is kept only while it saves over 5% of `impute` against Zarr's quickest codec pipeline. zarrs runs if it is
installed, and the fused pipeline if this Zarr has it. All get their best case: arrays that are open already,
on Zarr's own local store, with no lease to check. "late import" is the direct path with Zarr imported only
once the chains have ended.
"""

import os
import resource
import statistics
import sys
import threading
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

PIPELINES = {
    "zarr": "zarr.core.codec_pipeline.BatchedCodecPipeline",
    "fused": "zarr.core.codec_pipeline.FusedCodecPipeline",
    "zarrs": "zarrs.ZarrsCodecPipeline",
}
#: Set for the commands that this module runs.
ROUTE = "CHUNK_ROUTE"
TABLES = {"continuous": 1_000_000, "mixed": 1_000_000, "wide": 100_000}


def command_through(route):
    """The command line, in this process, with chunks written and read by a route."""
    import numpy as np

    from micefleet.cli import main
    from micefleet.pipeline.fleet import Fleet
    from micefleet.store.arrays import Array

    @cache
    def opened(url, path, *layout):
        import zarr

        from micefleet.store.zarr_format import bare_metadata

        place = zarr.storage.StorePath(zarr.storage.LocalStore(url), path)
        with lock, zarr.config.set({"codec_pipeline.path": PIPELINES[route]}):
            return zarr.Array(zarr.AsyncArray(bare_metadata(*layout), place, {"write_empty_chunks": True}))

    def located(array, store, index):
        # Whole chunks only, as the direct path has them.
        shape = {**array.shape, "row": -(-array.shape["row"] // array.chunk) * array.chunk}
        layout = array.dtype, array.compressed, tuple(shape.items()), array.chunk
        rows = slice(index[-1] * array.chunk, (index[-1] + 1) * array.chunk)
        return opened(store.url, array.path, *layout), (*index[:-1], rows)

    def write(array, store, room, *index):
        target, cells = located(array, store, index)
        target[cells] = np.frombuffer(room, array.dtype, array.chunk)

    def read(array, store, *index):
        source, cells = located(array, store, index)
        return source[cells]

    lock = threading.Lock()
    if route in PIPELINES:
        patch.object(Array, "write_buffer", write).start()
        patch.object(Array, "read_buffer", read).start()
    elif route == "late import":
        patch.object(Fleet, "_load_zarr", lambda _: None).start()
    sys.exit(main())


def routes():
    fused = hasattr(import_module("zarr.core.codec_pipeline"), "FusedCodecPipeline")
    return ["direct", "late import", "zarr", *["fused"] * fused, *["zarrs"] * bool(find_spec("zarrs"))]


def timed(route, *arguments):
    """The wall and CPU seconds of a command."""
    from benchmarks import measure

    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    usage = measure.watch([sys.executable, "-m", "benchmarks.chunks", *arguments], **{ROUTE: route})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(shape, options):
    from benchmarks import measure, tables
    from benchmarks.report import WORK, Figure

    table = tables.prepared(shape, TABLES[shape] * options.scale, options.generator)
    commands = {
        "impute": lambda: ["impute", table, measure.emptied(measure.STORE), "-m", 4, "--sweeps", 10],
        "export": lambda: ["export", measure.STORE, measure.emptied(WORK / "exported")],
    }
    for name, arguments in commands.items():
        timed("direct", *arguments())
        runs = {route: [] for route in routes() if name == "impute" or route != "late import"}
        for _ in range(options.repeats):
            for route, times in runs.items():
                times.append(timed(route, *arguments()))
        medians = {
            route: list(map(statistics.median, zip(*times, strict=True))) for route, times in runs.items()
        }
        for route, (wall, cpu) in medians.items():
            row = {"command": name, "route": route, "wall s": wall, "CPU s": cpu}
            if route != "direct":
                target = 5 if name == "impute" and route in PIPELINES and shape == "continuous" else None
                row["direct saves, wall"] = Figure(100 * (1 - medians["direct"][0] / wall), "%", target)
                row["direct saves, CPU"] = Figure(100 * (1 - medians["direct"][1] / cpu), "%")
            yield row


if __name__ == "__main__":
    if ROUTE in os.environ:
        command_through(os.environ[ROUTE])
    from benchmarks.report import parser_for, run_parts

    parts = {shape: partial(compare, shape) for shape in TABLES}
    run_parts("chunks", parts, parser_for(__doc__, parts))
