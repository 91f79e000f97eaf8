"""What the direct path for the chunks of completed tables saves over zarr-python, in whole commands.

The parts are the headline's, and `small`. The path is kept only while it saves over 5% of `impute` with
`norm`, where writing weighs most, against Zarr's quickest codec pipeline. zarrs runs if it is installed,
and the fused pipeline if this Zarr has it. All get their best case: arrays that are open already, on Zarr's
own local store, with no lease to check. "late import" is the direct path with Zarr imported only once the
chains have ended.
"""

import os
import re
import resource
import statistics
import sys
import threading
import time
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
WRITING = "CPU seconds of writing: "


def command_through(route):
    """The command line, in this process, with chunks written and read by a route."""
    import numpy as np

    from micefleet.cli import main
    from micefleet.pipeline import publication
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

    def timed_publish(*arguments):
        began = time.process_time()
        publish(*arguments)
        print(f"{WRITING}{time.process_time() - began}")

    lock, publish = threading.Lock(), publication.publish
    publication.publish = timed_publish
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
    """The wall and CPU seconds of a command, and the CPU seconds in which it wrote tables."""
    from benchmarks import measure

    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    usage = measure.watch([sys.executable, "-m", "benchmarks.chunks", *arguments], **{ROUTE: route})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return usage.seconds, cpu, sum(map(float, re.findall(f"{WRITING}(.*)", usage.output)))


def compare(race, options):
    from benchmarks import measure, tables
    from benchmarks.report import WORK, Figure

    table = tables.prepared(race.shape, race.rows * options.scale, options.generator)
    flags = ["-m", 4, "--sweeps", 10, "--method", f"continuous={race.method}"]
    commands = {
        "impute": lambda: ["impute", table, measure.emptied(measure.STORE), *flags],
        "export": lambda: ["export", measure.STORE, measure.emptied(WORK / "exported")],
    }
    measure.impute(tables.prepared(race.shape, 70_000), 1, 2, *flags[-2:])  # fills the compilation cache
    for name, arguments in commands.items():
        runs = {route: [] for route in routes() if name == "impute" or route != "late import"}
        for _ in range(options.repeats):
            for route, times in runs.items():
                times.append(timed(route, *arguments()))
        medians = {
            route: list(map(statistics.median, zip(*times, strict=True))) for route, times in runs.items()
        }
        for route, (wall, cpu, writing) in medians.items():
            row = {"command": name, "route": route, "wall s": wall, "CPU s": cpu, "CPU s writing": writing}
            if route != "direct":
                target = 5 if name == "impute" and route in PIPELINES and race.method == "norm" else None
                row["direct saves, wall"] = Figure(100 * (1 - medians["direct"][0] / wall), "%", target)
                row["direct saves, CPU"] = Figure(100 * (1 - medians["direct"][1] / cpu), "%")
            yield row


def small(options):
    """Warm calls in memory, where a chunk's cost is all overhead."""
    import numpy as np

    import micefleet
    from benchmarks import measure
    from benchmarks.report import Figure
    from micefleet.demo import clinic_table
    from micefleet.store.arrays import Array

    def write(array, store, room, *index):
        array.write(store, np.frombuffer(room, array.dtype, array.chunk), *index)

    table = clinic_table(500)
    run, row = micefleet.impute(table, sweeps=5), table[table.bmi.isna()][:1]
    calls = {
        "impute 500 rows": lambda: micefleet.impute(table, sweeps=5).complete(0),
        "apply to one row": lambda: run.apply(row).complete(0),
    }
    for name, call in calls.items():
        direct = measure.seconds(call, 5 * options.repeats)
        with patch.object(Array, "write_buffer", write), patch.object(Array, "read_buffer", Array.read):
            library = measure.seconds(call, 5 * options.repeats)
        saved = Figure(100 * (1 - direct / library), "%", at_least=5)
        yield {"call": name, "direct ms": 1e3 * direct, "zarr ms": 1e3 * library, "direct saves": saved}


if __name__ == "__main__":
    if ROUTE in os.environ:
        command_through(os.environ[ROUTE])
    from benchmarks.headline import RACES
    from benchmarks.report import parser_for, run_parts

    parts = {name: partial(compare, race) for name, race in RACES.items()} | {"small": small}
    run_parts("chunks", parts, parser_for(__doc__, parts))
